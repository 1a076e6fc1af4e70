"""Each test runs on a stand-in for CUDA graphs, and on real ones where there is a GPU."""

import contextlib

import pytest
import torch
from torch import nn

import toolkit as tk
from tests.backends.fake_cuda import FakeCuda
from toolkit.backends import Program, cuda_graphs, eager
from toolkit.backends.eager import Eager
from toolkit.backends.registry import find_backend
from toolkit.base.precisions import FP32

GRAPHED = "eager:cuda_graphs=true"


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        FakeCuda().install(monkeypatch)
        monkeypatch.setattr(cuda_graphs, "graph_problem", lambda device: "")
    return request.param


@pytest.fixture
def graphed(device):
    def build(module, *args):
        program = Program(module.to(device), args, {}, FP32, torch.device(device))
        return Eager(cuda_graphs=True).compile(program).run

    with torch.no_grad():
        yield build


class Counted(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.python_calls = function, 0
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, *args):
        self.python_calls += 1
        self.calls += 1
        return self.function(*args)


@pytest.mark.parametrize(
    "target",
    ["conv3d:shape=1x3x4x6x6:groups=3:max_shape=3x3x4x9x9", "fc_add_layer_norm:shape=5x24:n=24"],
)
@pytest.mark.parametrize("precision", ["fp32", "amp-bf16"])
def test_a_trial_passes_and_names_the_kernels_inside_the_graph(trial, device, target, precision):
    row = trial(target, GRAPHED, precision, device=device).row
    assert row["status"] == "ok", row["message"]
    assert row["kernels"].startswith("cuda_graph_replay, ")
    assert "convolution" in row["kernels"] or "layer_norm" in row["kernels"]


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_results_outlive_later_calls_and_each_shape_is_recorded_once(graphed, device, mode):
    module = Counted(lambda x: {"y": x.sin()})
    with mode():
        inputs = [torch.randn(size, device=device) for size in (3, 3, 5, 3, 5)]
        run = graphed(module, inputs[0])
        for_one_shape = module.python_calls
        results = [run(x) for x in inputs]
    torch.testing.assert_close(results, [{"y": x.sin()} for x in inputs])
    assert (module.python_calls, module.calls) == (2 * for_one_shape, 5)


def test_shapes_beyond_the_limit_are_recorded_again(graphed, device, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "_MOST_GRAPHS", 2)
    module = Counted(torch.neg)
    run = graphed(module, torch.ones(1, device=device))
    for_one_shape = module.python_calls
    for size in (2, 1, 3, 1, 2):
        assert run(torch.ones(size, device=device)).tolist() == [-1] * size
    assert module.python_calls == 4 * for_one_shape


def test_a_write_to_an_input_reaches_the_caller_and_its_alias(graphed, device):
    x, y = torch.ones(3, device=device), torch.ones(3, device=device)
    run = graphed(Counted(lambda a, b: a.add_(1) * b), x, y)
    assert x.tolist() == [1] * 3
    assert (run(x, y).tolist(), x.tolist()) == ([2] * 3, [2] * 3)
    assert (run(y, y).tolist(), y.tolist()) == ([4] * 3, [2] * 3)


def test_a_call_on_another_stream_does_not_overtake_the_one_before(graphed, device):
    x, y = torch.ones(3, device=device), torch.zeros(3, device=device)
    run, slow, other = graphed(Counted(torch.neg), x), torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(slow):
        if device != "cpu":
            torch.cuda._sleep(10**8)
        first = run(x)
    with torch.cuda.stream(other):
        second = run(y)
    other.synchronize()
    assert other.waited_for is slow if device == "cpu" else slow.query()
    assert (first.tolist(), second.tolist()) == ([-1] * 3, [0] * 3)


def test_other_constants_get_another_graph(graphed, device):
    x = torch.ones(2, device=device)
    run = graphed(Counted(torch.mul), x, 2)
    assert [run(x, factor).tolist() for factor in (2, 3)] == [[2, 2], [3, 3]]


@pytest.mark.parametrize("precision", [None, "fp64"])
def test_inference_records_again_for_weights_at_a_new_address(device, monkeypatch, precision):
    monkeypatch.setattr(eager, "graph_problem", cuda_graphs.graph_problem)
    layer, x = nn.Linear(3, 3).to(device), torch.rand(2, 3, device=device)
    fast = tk.inference(layer.forward, backend=GRAPHED, precision=precision)
    for _ in range(2):
        torch.testing.assert_close(fast(x), layer(x))
        layer.load_state_dict(nn.Linear(3, 3).to(device).state_dict(), assign=True)


def test_a_model_that_waits_for_the_gpu_is_refused_and_the_next_trial_runs(trial, device):
    case = tk.Case(lambda x: x + 1 if x.sum() > 0 else x, torch.rand(8))
    row = trial(case, GRAPHED, device=device).row
    assert (row["status"], ".item()" in row["message"]) == ("unsupported", True), row["message"]
    assert trial(tk.Case(torch.sin, torch.rand(8)), GRAPHED, device=device).row["status"] == "ok"


def test_gradients_are_sent_to_inductor(trial, device):
    row = trial(
        tk.Case(nn.Linear(3, 3), torch.rand(3)), GRAPHED, mode="backward", device=device
    ).row
    assert (row["status"], "inductor:cuda_graphs=true" in row["message"]) == ("unsupported", True)


def test_a_capture_that_fails_is_an_error_and_gives_the_stream_back(trial, monkeypatch):
    cuda = FakeCuda().install(monkeypatch)
    monkeypatch.setattr(cuda_graphs, "graph_problem", lambda device: "")
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: None)  # It misses some.
    row = trial(tk.Case(lambda x: x * float(x[0]), torch.rand(8)), GRAPHED).row
    assert row["status"] == "error"
    assert "leave out cuda_graphs (RuntimeError: operation not permitted" in row["message"]
    assert cuda.current is cuda.default_stream


@pytest.mark.parametrize("name", ["eager", "inductor"])
def test_a_cpu_is_told_to_use_a_gpu(trial, name):
    backend = f"{name}:cuda_graphs=true"
    assert "--device cuda" in find_backend(backend).probe(torch.device("cpu")).problem
    assert "--device cuda" in trial(tk.Case(torch.sin, torch.rand(8)), backend).row["message"]
