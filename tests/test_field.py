"""The field cases. Most faults belong to particular library versions, and say so.

tests/gpu/test_field_cases.py has those that need a GPU.
"""

from importlib.metadata import version
from pathlib import Path

import pytest
import torch

import toolkit as tk
from tests.judge.backends import Spoiled

FIELD = Path(__file__).parent / "field"

on_known_torch = pytest.mark.skipif(
    not torch.__version__.startswith("2.13."), reason="the fault was seen in torch 2.13"
)
on_known_onnx_runtime = pytest.mark.skipif(
    not version("onnxruntime").startswith("1.32."), reason="the fault was seen in 1.32"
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


@on_known_onnx_runtime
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


def site_of(name, code):
    """The place that a message must name: the line of a field case that holds this code."""
    lines = (FIELD / f"{name}.py").read_text().splitlines()
    (number,) = (n for n, line in enumerate(lines, start=1) if code in line)
    return f"{name}.py, line {number})"


@pytest.mark.parametrize(
    ("name", "precision", "most"),
    [("rope_angles_kept_in_fp32", "amp-bf16", 0.02), ("log_buckets_hide_a_fault", "fp32", 1e-5)],
)
def test_float32_angles_and_buckets_leave_the_floor_tight(row, name, precision, most):
    found = row(name, "eager", precision)
    assert (found["status"], found["floor"] < most) == ("ok", True)
    assert row(name, Spoiled(lambda y, _: 1.05 * y), precision)["status"] == "inaccurate"


@pytest.mark.parametrize(
    ("name", "code"),
    [("positions_from_cumsum", ".long()"), ("white_pixels_wrap_bf16", "torch.uint8")],
)
def test_a_cast_to_integers_that_goes_grossly_wrong_is_named(row, name, code):
    found = row(name, "eager", "bf16")
    assert found["status"] == "inaccurate"
    assert "cast to integers" in found["message"]
    assert site_of(name, code) in found["message"]
    assert row(name, "eager", "fp16")["status"] == "ok"


@pytest.mark.parametrize(
    ("name", "precision", "code"),
    [
        ("rope_angles_under_autocast", "amp-bf16", "angles = "),
        ("grid_sample_half", "bf16", "F.grid_sample"),
    ],
)
def test_an_error_that_rounding_explains_is_not_ok_if_it_is_large(row, name, precision, code):
    found = row(name, "eager", precision)
    assert (found["status"], found["error"] > 0.1) == ("ill_conditioned", True)
    assert "the precision is the cause" in found["message"]
    assert site_of(name, code) in found["message"]


@on_known_torch
def test_an_export_that_loses_a_write_names_the_buffer(row):
    found = row("cache_write_lost_in_onnx", "onnxruntime")
    assert found["status"] == "inaccurate"
    assert found["message"].startswith("buffer cache ")


def test_a_running_variance_that_overflows_is_nonfinite(row):
    found = row("running_var_overflows_fp16", "eager", "fp16", "train")
    assert found["status"] == "nonfinite"
    assert "norm.running_var" in found["message"]
    assert row("running_var_overflows_fp16", "eager", "bf16", "train")["status"] == "ok"


@on_known_onnx_runtime
def test_a_maximum_that_leaves_out_nan_is_inaccurate(row):
    found = row("nan_swallowed", "onnxruntime")
    assert found["status"] == "inaccurate"
    assert "NaN" in found["message"]


@on_known_torch
def test_a_compiler_that_drops_a_cast_is_not_the_more_accurate(row):
    found = row("bf16_cast_dropped", "inductor")
    assert (found["status"], found["error"] > 1e-3) == ("inaccurate", True)
    assert "dropped the model's cast to bfloat16" in found["message"]
    assert site_of("bf16_cast_dropped", "stored = ") in found["message"]


@pytest.mark.parametrize(
    ("name", "backend", "mode"),
    [
        ("cache_write_lost_in_onnx", "eager", "forward"),
        ("nan_swallowed", "eager", "forward"),
        ("bf16_cast_dropped", "eager", "forward"),
        ("fp8_fake_quant", "eager", "forward"),
        ("bitcast_mantissa", "eager", "forward"),
        ("cdist_to_itself", "eager", "forward"),
        ("topk_ties_on_counts", "eager", "forward"),
        ("topk_ties_on_counts", "onnxruntime", "forward"),
        ("cond_early_exit", "eager", "forward"),
        ("cond_early_exit", "onnxruntime", "forward"),
        ("qat_per_channel", "eager", "forward"),
        ("checkpoint_reentrant", "eager", "backward"),
    ],
)
def test_a_right_result_passes_with_a_tight_floor(row, name, backend, mode):
    found = row(name, backend, "fp32", mode)
    assert found["status"] == "ok", found["message"]
    assert found["floor"] < 1e-4
