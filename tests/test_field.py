"""The field cases. Most faults belong to particular library versions, and say so.

tests/gpu/test_field_cases.py has those that need a GPU.
"""

from importlib.metadata import version
from pathlib import Path

import pytest
import torch

import toolkit as tk

FIELD = Path(__file__).parent / "field"

on_known_torch = pytest.mark.skipif(
    not torch.__version__.startswith("2.13."), reason="the fault was seen in torch 2.13"
)
on_known_cpu = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() != "AVX2", reason="seen on a CPU with only AVX2"
)


@pytest.fixture
def row(trial):
    return lambda name, *how, **more: trial(FIELD / f"{name}.py", *how, **more).row


def test_a_layer_norm_whose_squares_overflow_fails_only_eagerly(row):
    assert row("layernorm_by_hand_fp16", "eager", "fp16")["status"] == "inaccurate"
    assert row("layernorm_by_hand_fp16", "inductor", "fp16")["status"] == "ok"


def test_onnx_runtimes_pass_in_fp16_is_marked_as_computed_in_fp32(row):
    found = row("layernorm_by_hand_fp16", "onnxruntime", "fp16")
    assert (found["status"], found["emulated"]) == ("ok", True)


@pytest.mark.skipif(not version("onnxruntime").startswith("1.32."), reason="seen in 1.32")
def test_a_flat_background_defeats_onnx_runtimes_instance_norm(row):
    assert row("instancenorm_flat_background", "onnxruntime", "fp32")["status"] == "inaccurate"
    assert row("instancenorm_flat_background", "onnxruntime", "bf16")["status"] == "unsupported"


@on_known_torch
@pytest.mark.parametrize(
    ("precision", "status"), [("fp32", "ok"), ("fp16", "inaccurate"), ("bf16", "inaccurate")]
)
def test_a_flat_background_defeats_eager_only_in_16_bits(row, precision, status):
    assert row("instancenorm_flat_background", "eager", precision)["status"] == status


@on_known_torch
def test_a_compiler_failure_is_an_error_at_that_stage_with_no_timing(row):
    found = row("softmax_tensor_temperature", "inductor")
    assert (found["status"], found["stage"]) == ("error", "compile")
    assert "scale" in found["message"]
    assert "latency_ms" not in found


@on_known_torch
def test_a_side_effect_that_differs_is_no_inaccuracy(row):
    eager, compiled = (row("inplace_after_dropout", name) for name in ("eager", "inductor"))
    assert eager["status"] == compiled["status"] == "ok"
    assert (eager["mutates_inputs"], compiled["mutates_inputs"]) == (True, False)


@on_known_torch
@on_known_cpu
def test_half_precision_can_be_accurate_and_far_slower(row):
    found = row("conv3d_half_is_slower", "eager", "fp16")
    assert found["status"] == "ok"
    assert found["speedup"] < 0.5  # Some sixty times slower, so no noise comes near.


def test_using_up_the_recompile_limit_is_a_fallback_without_a_speedup(row):
    found = row("recompile_limit_fallback", "inductor", "fp16")
    assert (found["status"], found["compiles"]) == ("fallback", 8)
    assert found["error"] == 1.0
    assert "speedup" not in found
    assert "cpp_" not in found["kernels"]


@pytest.mark.parametrize("backend", ["eager", "inductor", "onnxruntime"])
def test_normalising_a_zero_vector_blames_no_backend(row, backend):
    assert row("ill_conditioned_norm_chain", backend)["status"] == "ill_conditioned"


def test_a_compiler_that_is_closer_than_eager_raises_no_alarm(row):
    eager, compiled = (row("softmax_chain_bf16", name, "bf16") for name in ("eager", "inductor"))
    assert eager["status"] == compiled["status"] == "ok"
    assert eager["error_vs_eager"] == 1.0
    assert compiled["error_vs_eager"] == pytest.approx(compiled["error"] / eager["error"])
    assert compiled["error_vs_eager"] < 1


def test_an_overflow_is_counted_and_traced_to_the_convolution(row):
    found = row("conv3d_groupnorm_autocast_nan", "eager", "amp-fp16")
    assert (found["status"], found["nonfinite_count"]) == ("nonfinite", 1296)
    case = tk.load_case(FIELD / "conv3d_groupnorm_autocast_nan.py")
    assert tk.explain(case, precision="amp-fp16")["module"].iloc[0] == "conv"
