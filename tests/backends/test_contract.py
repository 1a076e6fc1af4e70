"""What every backend must do. An installed plug-in is picked up and held to it too."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import toolkit as tk
from toolkit.backends import Backend, Evidence
from toolkit.backends.registry import backend_names, find_backend
from toolkit.base.precisions import FP32
from toolkit.cases.frozen import FrozenCase
from toolkit.judge.prepared import PreparedModel


@dataclasses.dataclass
class Result:
    y: torch.Tensor
    extras: dict


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.fc, self.norm = nn.Embedding(9, 8), nn.Linear(8, 8), nn.LayerNorm(8)

    def forward(self, pair, ids, *, doubled):
        y = self.norm(self.fc(pair[0]) + pair[1]) + self.table(ids)
        return Result(y * 2 if doubled else y, {"best": y.argmax(-1), "ids": ids, "none": None})


def sample_source():
    """The sample plug-in of the manual, without the sweep that follows it."""
    pages = (page.read_text() for page in (Path(__file__).parents[2] / "docs").rglob("*.md"))
    blocks = (block for page in pages for block in re.findall(r"```python\n(.*?)```", page, re.S))
    return next(block for block in blocks if "(Backend):" in block).split("\ndf = ")[0]


def sample_backend():
    namespace = {"__name__": __name__}
    exec(sample_source(), namespace)
    return namespace["Traced"]()


def inputs(batch, device="cpu"):
    pair = [torch.randn(batch, 8, device=device), torch.randn(batch, 8, device=device)]
    return pair, torch.randint(9, (batch,), device=device)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="module", params=[*backend_names(), "sample"])
def built(request, device):
    backend = sample_backend() if request.param == "sample" else find_backend(request.param)
    if problem := backend.probe(device).problem:
        pytest.skip(problem)
    rows = tk.ShapeRange(min=(1, 8), opt=(4, 8), max=(40, 8))
    dynamic = {"pair[0]": rows, "pair[1]": rows, "ids": tk.ShapeRange((1,), (4,), (40,))}
    case = tk.Case(Block(), inputs(4), {"doubled": True}, dynamic=dynamic)
    program = PreparedModel(FrozenCase.of(case), FP32, device).program()
    with torch.no_grad():
        return backend, program, backend.compile(program)


@pytest.fixture
def running(built):
    backend, program, compiled = built
    if compiled.run is None:
        pytest.skip(backend.probe(program.device).builds_only)
    with torch.no_grad():
        yield program, compiled


def test_the_docstring_shows_the_same_sample_as_the_manual():
    assert inspect.getdoc(Backend).split("\n\n", 1)[1] in sample_source()


def test_it_runs_unless_its_probe_says_that_it_only_builds(built):
    backend, program, compiled = built
    assert (compiled.run is None) == bool(backend.probe(program.device).builds_only)
    if compiled.run is None:
        assert compiled.inspect(lambda: None).artifact.stat().st_size > 0


@pytest.mark.parametrize("batch", [4, 1, 7, 40])
def test_it_returns_what_the_module_returns_across_the_range(running, batch):
    program, compiled = running
    args = inputs(batch, program.device)
    actual, expected = compiled.run(*args, doubled=True), program.module(*args, doubled=True)
    torch.testing.assert_close(vars(actual), vars(expected))


def test_it_takes_non_contiguous_inputs(running):
    program, compiled = running
    pair, ids = inputs(4, program.device)
    pair[0] = pair[0].T.contiguous().T
    expected = program.module(pair, ids, doubled=True).y
    torch.testing.assert_close(compiled.run(pair, ids, doubled=True).y, expected)


def test_its_evidence_names_kernels_and_no_fallback(running):
    program, compiled = running
    evidence = compiled.inspect(lambda: compiled.run(*program.args, **program.kwargs))
    assert isinstance(evidence, Evidence)
    assert evidence.kernels
    assert not evidence.fallback
    assert not evidence.emulated


def test_a_plug_in_may_return_a_compiled_module_which_has_no_truth_value(trial):
    row = trial(tk.Case(nn.Linear(4, 4), torch.randn(2, 4)), sample_backend()).row
    assert row["status"] == "ok", row["message"]
