"""The fused op's implementations against a float64 formula, and the kernel's sm_90 build."""

import importlib.util
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from toolkit.fusion.library import FUSED

ROOT = Path(__file__).parents[2]
needs_triton = pytest.mark.skipif(
    importlib.util.find_spec("triton") is None, reason="Triton is not installed"
)


def call(rows, k, n, dtype=torch.float32, *, sum_dtype=None, strided=False, offset=0, **options):
    generator = torch.Generator().manual_seed(0)

    def draw(*shape, dtype=dtype, factor=1.0, mean=0):
        size = (*shape[:-1], 2 * shape[-1]) if strided else shape
        t = (torch.randn(size, generator=generator, dtype=torch.float64) * factor + mean).to(dtype)
        if strided and t.dim() > 1:
            t = t.transpose(0, -2).contiguous().transpose(0, -2)
        return t[..., ::2] if strided else t

    transposed = options.get("transposed", False)
    arguments = {
        "x": draw(*rows, k),
        "weight": draw(*((n, k) if transposed else (k, n)), factor=k**-0.5),
        "bias": draw(n),
        "addend": draw(*rows, n, dtype=sum_dtype or dtype, mean=offset),
        "scale": draw(n, dtype=sum_dtype or dtype),
        "shift": draw(n, dtype=sum_dtype or dtype),
        "epsilon": 1e-5,
        "relu": False,
        "transposed": transposed,
    }
    return list((arguments | options).values())


def with_nan(arguments):
    arguments[0][1, 0] = torch.nan
    return arguments


CALLS = {
    "ones": call((1,), 1, 1, epsilon=0.5),
    "small": call((3,), 5, 7),
    "no rows": call((0,), 5, 7),
    "several programs and k steps": call((5, 7), 70, 33, transposed=True, stats_rank=2),
    "exactly one tile": call((2,), 32, 256),
    "one column more": call((2,), 8, 257, stats_rank=1),
    "three tiles": call((17,), 40, 700, relu=True, stats_rank=1),
    "exactly two tiles": call((2,), 8, 512),
    "large mean": call((3,), 8, 600, offset=300, stats_rank=1),
    "strided": call((6,), 9, 20, strided=True, transposed=True),
    "permuted": call((2, 3), 9, 20, strided=True),
    "bare": call((3,), 5, 7, bias=None, scale=None, shift=None, epsilon=0.1),
    "shift only": call((3,), 5, 7, scale=None),
    "nan through relu": with_nan(call((3,), 5, 7, relu=True)),
    "float64": call((3,), 40, 130, torch.float64, epsilon=0.1, stats_rank=1),
    "float16": call((3,), 300, 520, torch.float16, stats_rank=1),
    "bfloat16": call((3,), 300, 40, torch.bfloat16, relu=True, stats_rank=1),
    "autocast": call((3,), 40, 40, torch.bfloat16, sum_dtype=torch.float32),
    "float64 addend": call((3,), 5, 7, sum_dtype=torch.float64),
}


def formula(x, weight, bias, addend, scale, shift, epsilon, relu, transposed, stats_rank=None):
    total = x.double() @ (weight.T if transposed else weight).double()
    total = total if bias is None else total + bias
    total = (total.clamp(min=0) if relu else total) + addend
    mean = total.mean(-1, keepdim=True)
    variance = (total - mean).square().mean(-1, keepdim=True)
    y = (total - mean) / (variance + epsilon).sqrt()
    y = y if scale is None else y * scale
    y = y if shift is None else y + shift
    return [y] if stats_rank is None else [y, mean[..., 0], variance[..., 0]]


def check(name, results):
    arguments = CALLS[name]
    x, addend = arguments[0], arguments[3]
    results = results if isinstance(results, tuple) else [results]
    # Two roundings to x's dtype, and a dot product's sqrt(K) in float32 or wider. They act on a sum
    # that is as large as the addend.
    size = max(1.0, addend.abs().max().item()) if addend.numel() else 1.0
    accumulator = torch.finfo(torch.promote_types(x.dtype, torch.float32))
    limit = (2 * torch.finfo(x.dtype).eps + x.shape[-1] ** 0.5 * accumulator.eps) * size
    for result, expected in zip(results, formula(*arguments), strict=True):
        assert result.dtype == addend.dtype
        assert result.is_contiguous()
        torch.testing.assert_close(
            result.cpu().double(), expected, rtol=limit, atol=limit, equal_nan=True
        )


def overload(arguments):
    return FUSED.stats if len(arguments) == 10 else FUSED.default


@pytest.mark.parametrize("name", CALLS)
def test_on_the_cpu(name):
    check(name, overload(CALLS[name])(*CALLS[name]))


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
def test_on_a_gpu(name):
    def moved(t):
        return torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="cuda").copy_(t)

    arguments = [moved(a) if isinstance(a, torch.Tensor) else a for a in CALLS[name]]
    check(name, overload(arguments)(*arguments))


@pytest.mark.gpu
def test_on_a_gpu_past_two_billion_elements():
    if torch.cuda.mem_get_info()[0] < 6 * 2**30:
        pytest.skip("needs 6 GiB of free GPU memory")
    x, *rest = call((3,), 16, 16, torch.float16)
    rest = [a.cuda() if isinstance(a, torch.Tensor) else a for a in rest]
    spread = torch.empty_strided((3, 16), (2**30 + 16, 1), dtype=x.dtype, device="cuda").copy_(x)
    assert torch.equal(FUSED(spread, *rest), FUSED(x.cuda(), *rest))


@pytest.fixture(scope="module")
def interpreted(tmp_path_factory):
    calls, results = (tmp_path_factory.mktemp("triton") / name for name in ("calls", "results"))
    torch.save(CALLS, calls)
    command = [sys.executable, "-m", "tests.fusion.interpreter", calls, results]
    subprocess.run(command, cwd=ROOT, check=True, timeout=300)
    return torch.load(results)


@needs_triton
@pytest.mark.parametrize("name", CALLS)
def test_in_tritons_interpreter(name, interpreted):
    check(name, interpreted[name])


@pytest.mark.parametrize("name", ["permuted", "several programs and k steps", "autocast"])
def test_the_schema_and_the_fake_describe_the_real_op(name):
    checks = ("test_schema", "test_faketensor")
    report = torch.library.opcheck(overload(CALLS[name]), tuple(CALLS[name]), test_utils=checks)
    assert report == dict.fromkeys(checks, "SUCCESS")


def build_for_sm_90(arguments, monkeypatch):
    """Compile what `launch` would launch, specialised as Triton does: None and 1 are constants."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type

    from toolkit.fusion import launch

    kernel, seen = launch.fc_add_layer_norm_kernel, {}

    def record(*args, **constants):
        seen.update(zip(kernel.arg_names, args, strict=False), constants=constants)

    monkeypatch.setattr(launch, "fc_add_layer_norm_kernel", defaultdict(lambda: record))
    launch.launch(*arguments)
    constants = seen.pop("constants")
    options = {name: constants.pop(name) for name in ("num_warps", "num_stages")}
    constants |= {k: v for k, v in seen.items() if v is None or (isinstance(v, int) and v == 1)}
    signature = {
        name: "constexpr" if name in constants else mangle_type(seen[name])
        for name in kernel.arg_names
    }
    source = triton.compiler.ASTSource(kernel, signature, constants)
    return triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options)


@needs_triton
@pytest.mark.parametrize(
    ("name", "flag", "tensor_cores"),
    [
        ("ones", "ieee", set()),
        ("small", "tf32", {"tf32"}),
        ("bfloat16", "tf32", {"bf16"}),
        ("float16", "ieee", {"f16"}),
        ("three tiles", "ieee", set()),
        ("float64", "tf32", {"f64"}),
    ],
)
def test_compiles_for_sm_90_in_the_asked_precision(name, flag, tensor_cores, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(fp32_precision=flag))
    built = build_for_sm_90(CALLS[name], monkeypatch)
    assert built.asm["cubin"].startswith(b"\x7fELF")
    assert built.metadata.shared <= 99 * 1024  # what a block may have on sm_86 and sm_89
    # An mma instruction lists the types of its result, its two operands and its accumulator.
    types = set(re.findall(r"mma\.sync\S*\.(f32|f64)\.(\w+)\.\w+\.\1\s", built.asm["ptx"]))
    assert {operand for _, operand in types} == tensor_cores
    assert not re.search(r"tt\.addptr .*[ x]i32>? loc", built.asm["ttir"]), "a 32-bit offset"
