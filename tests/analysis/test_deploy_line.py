"""The deploy line runs as shown, with nothing defined, and gives the result that was measured."""

import copy

import pytest
import torch

import toolkit as tk
from toolkit.analysis.commands import deploy_line
from toolkit.analysis.groups import complete
from toolkit.analysis.selection import COLUMNS
from toolkit.analysis.wording import records
from toolkit.cases.targets import resolve

pytestmark = pytest.mark.slow

MODEL = """
import torch
import toolkit as tk


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(8, 8), torch.nn.Linear(8, 4)

    def forward(self, tokens):
        return self.second(self.first(tokens) * GAIN / GAIN)


def get_inputs():
    return [torch.randn(2, 8)]


def get_data():
    return [5 * torch.randn(size, 8) for size in (2, 2, 4, 4)]


dynamic = {"tokens": tk.ShapeRange(min=(1, 8), opt=(2, 8), max=(4, 8))}
"""


@pytest.fixture
def quickly(tmp_path):
    return {"store": tmp_path / "s.db", "timing_budget": 0.01, "device": "cpu", "progress": False}


def model_file(folder, gain=1):
    (file := folder / 'it\'s "a" m\u00f6del.py').write_text(f"GAIN = {gain}\n{MODEL}")
    return file


def assert_deploys(store, rows, case, exact=None):
    """Each row's line, given what the dashboard loads, gives a model with the row's error."""
    assert set(rows["status"]) == {"ok"}
    exact = copy.deepcopy(exact or case.model).double()
    inputs = [*case.args, *case.kwargs.values()]
    with torch.no_grad():
        wanted = exact(*(tensor.double() for tensor in inputs))
    for row in records(complete(rows[list(COLUMNS)])):
        exec(
            deploy_line(row, "; "),
            found := {} if row["target"] or row["repaired"] else {"case": case},
        )
        error = (found["model"](*case.args, **case.kwargs).double() - wanted).norm() / wanted.norm()
        shapes = tk.load(store, "shapes", trial_key=row["trial_key"], run_id=row["run_id"])
        (measured,) = shapes.loc[shapes["point"] == "given", "error"]
        assert error.item() == pytest.approx(measured, rel=0.05, abs=1e-6), deploy_line(row)


def test_a_case_file_with_its_seed_ranges_and_calibration(tmp_path, quickly):
    file = model_file(tmp_path)
    rows = tk.sweep(file, "eager", ["bf16", "int8"], seed=3, **quickly)
    assert_deploys(quickly["store"], rows, tk.load_case(file, seed=3))


@pytest.mark.parametrize(
    "target", ["softmax_linear:hidden=8:batch=2", "instance_norm/1d@uniform", "conv3d/dynamic"]
)
def test_a_built_in_case(target, quickly):
    rows = tk.sweep(target, "eager", "bf16", seed=1, **quickly)
    assert_deploys(quickly["store"], rows, *resolve(target, seed=1))


def test_a_case_object_in_int8(tmp_path, quickly):
    loaded = tk.load_case(model_file(tmp_path))
    case = tk.Case(loaded.model, loaded.args, data=loaded.data)
    assert_deploys(quickly["store"], tk.sweep(case, "eager", "int8", **quickly), case)


@pytest.mark.parametrize(("precision", "gain", "budget"), [("fp16", 1e6, 1e-2), ("int8", 1, 1e-4)])
def test_a_repaired_case_file(tmp_path, quickly, precision, gain, budget):
    file = model_file(tmp_path, gain)
    fixed = tk.repair(file, precision, budget, seed=2, **quickly)
    assert fixed.keep_fp32
    assert_deploys(quickly["store"], fixed.rows[-1:], tk.load_case(file, seed=2))


def test_an_exported_program_and_an_onnx_file(tmp_path, quickly):
    model, x = torch.nn.Linear(8, 4).eval(), torch.randn(2, 8)
    torch.export.save(torch.export.export(model, (x,)), program := tmp_path / "m.pt2")
    rows = tk.sweep(program, "eager", ["bf16", "int8"], **quickly)
    assert_deploys(quickly["store"], rows, tk.load_case(program), model)
    torch.onnx.export(model, (x,), graph := tmp_path / "m.onnx", verbose=False)
    rows = tk.sweep(graph, "onnxruntime", ["fp32", "fp16", "int8"], **quickly)
    assert_deploys(quickly["store"], rows, tk.load_case(graph), model)


def test_a_hugging_face_model(tmp_path, quickly):
    import transformers

    sizes = {"hidden_sizes": [4], "depths": [1], "embedding_size": 4}
    transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes)).save_pretrained(
        tmp_path
    )
    transformers.ConvNextImageProcessor(size={"shortest_edge": 16}).save_pretrained(tmp_path)
    (row,) = records(complete(tk.sweep(f"hf:{tmp_path}:batch=2", "eager", "int8", **quickly)))
    exec(deploy_line(row), found := {})
    case = tk.load_case(row["target"])
    wanted, got = (model(**case.kwargs)["logits"] for model in (case.model, found["model"]))
    assert ((got - wanted).norm() / wanted.norm()).item() == pytest.approx(row["error"], rel=0.05)
