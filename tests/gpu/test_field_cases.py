"""The `gpu_` field cases. test_runtimes.py puts the last one to TensorRT and ONNX Runtime."""

from pathlib import Path

import pytest

FIELD = Path(__file__).parents[1] / "field"


@pytest.fixture
def row(trial, device):
    return lambda name, *how: trial(FIELD / f"gpu_{name}.py", *how, device=device).row


def test_fp32_and_tf32_are_separate_rows(row, device, request):
    on_gpu = device != "cpu"
    if on_gpu:
        request.getfixturevalue("needs_tf32")
    exact, fast = (row("conv3d_tf32_default", "eager", name) for name in ("fp32", "tf32"))
    assert exact["status"] == fast["status"] == "ok"
    assert (exact["tf32"], fast["tf32"], fast["emulated"]) == (False, on_gpu, not on_gpu)
    assert (fast["error"] > 20 * exact["error"]) == on_gpu


def test_outputs_that_cuda_graphs_reuse_are_copied(row, device):
    found = row("cudagraph_output_reuse", "inductor:mode=reduce-overhead")
    assert found["status"] == "ok", found["message"]
    assert ("cuda_graph_replay" in found["kernels"]) == (device != "cpu")


def test_a_variance_beyond_float16_is_no_trouble_for_eager(row):
    found = row("tensorrt_instancenorm_fp16", "eager", "fp16")
    assert found["status"] == "ok", found["message"]
    assert found["max_abs_error"] < 0.02
