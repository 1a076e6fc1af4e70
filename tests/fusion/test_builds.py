"""What the kernels compile to for real GPUs, and how a plan is chosen. None of it needs a GPU."""

import re
from types import SimpleNamespace

import pytest
import torch

from tests.fusion.calls import CALLS, EMPTY
from tests.fusion.driver import machine_code, pretending

pytest.importorskip("triton")

from toolkit.backends import fused
from toolkit.base.precisions import PRECISIONS
from toolkit.fusion import conv3d_op, instance_norm_op
from toolkit.fusion.kernels import choice, conv_plans, fc_plans, norm_plans


def empty(*shape):
    return torch.empty(shape, dtype=torch.float16)


def fc(m, n):
    rows = empty(n), empty(m, n), empty(n), empty(n)
    return fc_plans.prepare(empty(m, n), empty(n, n), *rows, 1e-5, False, False)


def norm(*shape):
    return norm_plans.prepare(empty(*shape), empty(shape[1]), empty(shape[1]), 1e-5)


def depthwise():
    x, weight = empty(8, 64, 32, 56, 56), empty(64, 1, 3, 3, 3)
    return conv_plans.prepare(x, weight, None, [1] * 3, [1] * 6, [1] * 3, 64)


LARGE = {
    "fc 256": lambda: fc(65536, 256),
    "fc 768": lambda: fc(16384, 768),
    "norm 128^3": lambda: norm(2, 32, 128, 128, 128),
    "norm 256^2": lambda: norm(16, 64, 256, 256),
    "depthwise": depthwise,
}


@pytest.fixture(autouse=True)
def fresh(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "triton"))
    monkeypatch.setattr(choice, "_chosen", {})
    monkeypatch.setattr(choice, "_raced", {})


def first_plan(call, capability=90):
    with pretending(capability):
        compiled = next(choice.usable(call))
        compiled(call.tensors)
    return compiled


def count(code, pattern):
    return sum(n for name, n in code.instructions.items() if re.match(pattern, name))


@pytest.mark.slow
@pytest.mark.parametrize("capability", [90, 80])
@pytest.mark.parametrize("name", LARGE)
def test_large_cases_move_128_bits_at_a_time_and_spill_nothing(name, capability):
    codes = [machine_code(binary) for binary in first_plan(LARGE[name](), capability).binaries]
    assert all(code.spilled == 0 and count(code, r"LDG.*\.128") for code in codes)
    assert count(codes[-1], "STG") == count(codes[-1], r"STG.*\.128") > 0
    assert bool(count(codes[0], "HGMMA")) == (name.startswith("fc") and capability == 90)


def test_a_depthwise_thread_makes_eight_outputs_from_three_vectors():
    code = machine_code(first_plan(depthwise()).binaries[0])
    assert count(code, "FFMA") == 8 * 27
    assert count(code, r"LDG.*\.128") == 3
    assert count(code, "LDG") == 3 + 3 * 2 + 27  # With each row's halo, and the taps.
    assert code.spilled == count(code, "STS|SHFL|BAR") == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_awkward_calls_compile_in_the_asked_precision(name):
    example = CALLS[name]
    call = example.prepare()
    compiled = first_plan(call)
    ptx = "".join(binary.asm["ptx"] for binary in compiled.binaries)
    # An mma instruction lists the types of its accumulator and its operands.
    products = set(re.findall(r"mma\S*?\.(f32|f64|f16)\.(f16|bf16|tf32|f64)\.\2", ptx))
    operands = {torch.float16: "f16", torch.bfloat16: "bf16"}.get(call.problem.dtype)
    if example.tf32:
        assert products == {("f32", "tf32")}
    elif operands and compiled.plan.name.startswith(("rows", "split", "gemm")):
        assert products == {("f32", operands)}
    else:
        assert products <= {("f64", "f64")}


@pytest.mark.slow
def test_a_plan_that_needs_too_much_shared_memory_is_passed_over():
    call = LARGE["fc 768"]()
    assert first_plan(call, 90).binaries[0].metadata.shared > 101376
    assert first_plan(call, 86).binaries[0].metadata.shared <= 101376


def test_plans_race_only_while_tuning_and_the_fastest_is_kept(monkeypatch):
    races = []

    def last_wins(calls, rounds):
        races.append(len(calls))
        return [float(len(calls) - place) for place in range(len(calls))]

    def plan_for(call):
        with choice.watching() as used:
            choice.run(call)
        return [compiled.plan.name for compiled in used]

    monkeypatch.setattr(choice, "cold_times", last_wins)
    with pretending(90) as driver:
        assert plan_for(EMPTY["norm"].prepare()) == []
        assert (plan_for(norm(64, 64, 512)), races) == (["whole 2x512 w2"], [])
        with choice.tuning() as seen:
            plan_for(norm(64, 64, 512))
            plan_for(norm(64, 64, 512))
        assert (plan_for(norm(64, 64, 512)), races) == (["whole 4x512 w2"], [2])
    assert seen == [{"whole 2x512 w2": 2.0, "whole 4x512 w2": 1.0}] * 2
    assert driver.launched == ["instance_norm_kernel"] * 4


def test_an_unaligned_tensor_never_gets_the_binary_of_an_aligned_one():
    memory = empty(1 + 4 * 512)
    with pretending(90), choice.watching() as used:
        for start in (0, 1):
            x = memory[start : start + 4 * 512].view(2, 2, 512)
            choice.run(norm_plans.prepare(x, None, None, 1e-5))
    assert ["ld.global.v4" in compiled.binaries[0].asm["ptx"] for compiled in used] == [True, False]


def test_the_evidence_names_the_launches_and_owns_up_to_float32(monkeypatch):
    def rerun():  # The ops' CUDA versions, which the dispatcher would not give CPU tensors.
        x, weight = torch.empty(1, 2, 1, 1, 2), torch.empty(2, 1, 1, 1, 1)
        y = conv3d_op._cuda(x, weight, None, [1] * 3, [0] * 6, [1] * 3, 2, False)
        for _ in range(2):
            instance_norm_op._cuda(False, y, None, None, 1e-5)

    fusion = SimpleNamespace(ops=["opgauge.fused_conv3d"], count=1, sites=[None])
    program = SimpleNamespace(device=torch.device("cuda"), precision=PRECISIONS["tf32"])
    with pretending(90), monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "current_device", lambda: None)
        evidence = fused._inspect(fusion, program, rerun)
    assert evidence.kernels == {
        "opgauge.fused_conv3d": 1,
        "triton.conv3d_direct_kernel[direct 1x2 w4]": 1,
        "triton.instance_norm_kernel[whole 2x2 w1]": 2,
    }
    assert "computed in float32" in evidence.emulated
