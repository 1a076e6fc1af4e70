"""Each op's versions against float64: on the CPU, in Triton's interpreter, and on a GPU."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.fusion.calls import CALLS, EMPTY, QUICK

ROOT = Path(__file__).parents[2]
SLOW = [name for name in CALLS if name not in QUICK]
needs_triton = pytest.mark.skipif(
    importlib.util.find_spec("triton") is None, reason="Triton is not installed"
)


def through_the_op(example, device):
    op, arguments = example.op(example.arguments(device))
    with example.flags():
        return op(*arguments)


@pytest.mark.parametrize("name", [name for name in CALLS if "mean" not in name])
def test_on_the_cpu(name):
    """Without the large means, which torch's own kernels need not survive."""
    example = CALLS[name]
    op, arguments = example.op(example.arguments())
    # Torch's 16-bit kernels round more often than these limits allow.
    wide = torch.float64 if "float64" in name else torch.float32
    example.check(op(*(a.to(wide) if isinstance(a, torch.Tensor) else a for a in arguments)))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", EMPTY)
def test_an_empty_batch_gives_an_empty_result(name, device):
    EMPTY[name].check(through_the_op(EMPTY[name], device))


def interpret(names, folder):
    command = [sys.executable, "-m", "tests.fusion.interpreter", folder / "results", *names]
    subprocess.run(command, cwd=ROOT, check=True, timeout=900)
    return torch.load(folder / "results")


@pytest.fixture(scope="module")
def quick_results(tmp_path_factory):
    return interpret(QUICK, tmp_path_factory.mktemp("triton"))


def check_every_plan(results):
    assert all(results.values())
    for name, by_plan in results.items():
        for plan, result in by_plan.items():
            CALLS[name].check(result, f"{name}, {plan}")


@needs_triton
def test_every_kind_of_plan_in_tritons_interpreter(quick_results):
    check_every_plan(quick_results)
    kinds = {plan.split()[0] for by_plan in quick_results.values() for plan in by_plan}
    assert kinds == {
        *("rows", "resident", "split"),
        *("whole", "rereading", "two", "trailing"),
        *("direct", "gemm"),
    }


@needs_triton
@pytest.mark.slow
def test_awkward_calls_in_tritons_interpreter(tmp_path):
    check_every_plan(interpret(SLOW, tmp_path))


def test_the_limits_catch_a_variance_that_a_large_mean_cancels():
    example = CALLS["norm: a large mean in chunks"]
    x, scale, _, epsilon, _ = example.arguments()
    mean = x.mean(-1, keepdim=True)
    inv_std = (x.square().mean(-1, keepdim=True) - mean.square() + epsilon).rsqrt()
    with pytest.raises(AssertionError, match="times the limit"):
        example.check(((x - mean) * inv_std * scale[:, None], mean.flatten(), inv_std.flatten()))


@pytest.mark.parametrize("name", ["fc: several k steps", "norm: small", "conv: groups"])
def test_the_schema_and_the_fake_describe_the_real_op(name):
    checks = ("test_schema", "test_faketensor")
    op, arguments = CALLS[name].op(CALLS[name].arguments())
    report = torch.library.opcheck(op, tuple(arguments), test_utils=checks)
    assert report == dict.fromkeys(checks, "SUCCESS")


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
def test_every_plan_on_a_gpu(name):
    from toolkit.fusion.kernels.choice import usable

    example = CALLS[name]
    if example.layout == "far" and torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("needs 10 GiB of free GPU memory")
    check_every_plan({name: example.by_plan(usable, "cuda")})
    example.check(through_the_op(example, "cuda"))
