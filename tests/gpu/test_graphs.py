"""`cuda_graphs=true` on each backend. tests/backends/test_cuda_graphs.py has the finer points."""

import pytest
import torch
from torch import nn

import toolkit as tk

pytestmark = pytest.mark.gpu
GPU = "cuda:0"
GRAPHED = [f"{name}:cuda_graphs=true" for name in ("eager", "inductor", "fused")]


@pytest.mark.parametrize("backend", GRAPHED)
def test_every_shape_of_a_range_is_right(trial, backend):
    model = nn.InstanceNorm1d(4, affine=True)
    rows = tk.ShapeRange((1, 4, 32), (4, 4, 32), (9, 4, 32))
    case = tk.Case(model, torch.randn(4, 4, 32), dynamic={"input": rows})
    outcome = trial(case, backend, "fp16", device=GPU)
    assert outcome.row["status"] == "ok", outcome.row["message"]
    assert "cuda_graph_replay" in outcome.row["kernels"]
    assert len(outcome.details["shapes"]) >= 3


@pytest.mark.parametrize("backend", GRAPHED)
def test_a_deployed_models_results_outlive_later_calls(backend):
    model = nn.InstanceNorm1d(4, affine=True).to(GPU).eval()
    inputs = [torch.randn(2, 4, 32, device=GPU) for _ in range(5)]
    expected = [model(x).detach() for x in inputs]
    fast = tk.inference(model, backend=backend)
    torch.testing.assert_close([fast(x) for x in inputs], expected)


@pytest.mark.parametrize("mode", ["backward", "train"])
def test_inductor_replays_gradients_too(trial, mode):
    row = trial("conv_norm_pool", "inductor:cuda_graphs=true", "amp-fp16", mode, device=GPU).row
    assert row["status"] == "ok", row["message"]
    assert "cuda_graph_replay" in row["kernels"]


def test_inductor_is_caught_skipping_its_graphs(trial):
    case = tk.Case(lambda x: x.mul_(2).sin(), torch.randn(64))
    asked = trial(case, "inductor:cuda_graphs=true", device=GPU).row
    implied = trial(case, "inductor:mode=reduce-overhead", device=GPU).row
    assert (asked["status"], implied["status"]) == ("unsupported", "ok")
    assert all("Inductor used no CUDA graph" in row["message"] for row in (asked, implied))
