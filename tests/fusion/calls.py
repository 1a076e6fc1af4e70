"""Awkward calls of the three ops, each with its result by a float64 formula."""

import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

from toolkit.base.precisions import PRECISIONS
from toolkit.fusion.conv3d_op import CONV3D
from toolkit.fusion.fc_op import FC_ADD_LAYER_NORM
from toolkit.fusion.instance_norm_op import INSTANCE_NORM
from toolkit.precision.tf32 import tf32_flags

HALF, BF16, FLOAT, DOUBLE = torch.float16, torch.bfloat16, torch.float32, torch.float64
TF32_EPS = 2.0**-10


@dataclass
class Draw:
    """Seeded tensors in a layout: plain, strided, unaligned, or rows 2**30 elements apart."""

    dtype: torch.dtype
    layout: str
    device: str
    generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    def __call__(self, *shape, dtype=None, factor=1.0, mean=0, far=False):
        values = torch.randn(shape, generator=self.generator, dtype=DOUBLE) * factor + mean
        strides, start = list(values.stride()), int(self.layout == "unaligned")
        if self.layout == "strided":
            strides = [2 * math.prod(shape[:axis]) for axis in range(len(shape))]
        if self.layout == "far" and far:
            strides[0] = 2**30 + 16
        size = start + 1 + sum(max(n - 1, 0) * step for n, step in zip(shape, strides, strict=True))
        memory = torch.empty(size, dtype=dtype or self.dtype, device=self.device)
        if size < 2**30:  # Untouched pages cost a CPU nothing.
            memory.fill_(torch.nan)
        return memory.as_strided(shape, strides, start).copy_(values)


@dataclass(frozen=True)
class Example:
    plans: str
    draw: Callable
    formula: Callable
    """Gives the float64 results, and for each the error that rounding explains."""
    dtype: torch.dtype
    layout: str = "plain"
    tf32: bool = False

    def arguments(self, device="cpu"):
        return self.draw(Draw(self.dtype, self.layout, device))

    def flags(self):
        return tf32_flags(PRECISIONS["tf32" if self.tf32 else "fp32"])

    def op(self, arguments):
        """The registered op, and these arguments as it takes them."""
        if self.plans == "conv_plans":
            return CONV3D.default, (*arguments, False)
        if self.plans == "norm_plans":
            return INSTANCE_NORM.stats if arguments[4] else INSTANCE_NORM.default, arguments[:4]
        return FC_ADD_LAYER_NORM.stats if len(
            arguments
        ) == 10 else FC_ADD_LAYER_NORM.default, arguments

    def prepare(self, device="cpu"):
        with self.flags():
            module = importlib.import_module(f"toolkit.fusion.kernels.{self.plans}")
            return module.prepare(*self.arguments(device))

    def by_plan(self, compiled_plans, device="cpu"):
        call, found = self.prepare(device), {}
        results = call.result if isinstance(call.result, tuple) else (call.result,)
        for compiled in compiled_plans(call):
            for result in results:
                result.fill_(12345)
            compiled(call.tensors)
            found[compiled.plan.name] = tuple(result.clone() for result in results)
        return found

    def check(self, results, label=""):
        results = results if isinstance(results, tuple) else [results]
        given = [a.double() if isinstance(a, torch.Tensor) else a for a in self.arguments()]
        for result, (expected, limit) in zip(results, self.formula(*given), strict=True):
            assert result.is_contiguous()
            assert result.shape == expected.shape
            assert torch.equal(result.isnan().cpu(), expected.isnan()), label
            limit = limit + torch.finfo(result.dtype).eps * expected.abs()
            excess = ((result.cpu() - expected).abs() / limit).nan_to_num(0, math.inf)
            assert not (excess > 1).any(), f"{label}: {excess.max():.3g} times the limit"


def sum_eps(dtype):
    return torch.finfo(torch.promote_types(dtype, FLOAT)).eps


def normalised(total, scale, shift, epsilon, noise):
    """The result, mean and variance of rows that are known to within `noise`, with their limits."""
    mean = total.mean(-1, keepdim=True)
    variance = (total - mean).square().mean(-1, keepdim=True)
    y = (total - mean) / (variance + epsilon).sqrt()
    limit = noise / (variance + epsilon).sqrt() * (1 + y.abs())
    if scale is not None:
        y, limit = y * scale, limit * scale.abs()
    y = y if shift is None else y + shift
    return (y, limit), (mean, noise), (variance, 2 * noise * variance.sqrt())


def fc(rows, k, n, dtype=FLOAT, layout="plain", tf32=False, wide=None, mean=0, nan=False, **given):
    transposed = given.get("transposed", False)

    def draw(t):
        arguments = {
            "x": t(*rows, k, far=True),
            "weight": t(*((n, k) if transposed else (k, n)), factor=max(k, 1) ** -0.5),
            "bias": t(n),
            "addend": t(*rows, n, dtype=wide, mean=mean),
            "scale": t(n, dtype=wide or given.get("norm")),
            "shift": t(n, dtype=wide or given.get("norm")),
            "epsilon": 1e-5,
            "relu": False,
            "transposed": transposed,
        }
        if nan:
            arguments["x"][1, 0] = torch.nan
        return tuple(value for name, value in (arguments | given).items() if name != "norm")

    def formula(x, weight, bias, addend, scale, shift, epsilon, relu, transposed, rank=None):
        total = x @ (weight.T if transposed else weight)
        total = total if bias is None else total + bias
        total = (total.clamp(min=0) if relu else total) + addend
        # Terms of a few units may be rounded to x's type. The mean may only be to the sum's.
        eps = TF32_EPS if tf32 else torch.finfo(dtype).eps
        noise = 4 * eps + (k**0.5 + 2 * mean) * sum_eps(dtype)
        y, *stats = normalised(total, scale, shift, epsilon, torch.full_like(total[..., :1], noise))
        return [y] if rank is None else [y, *((t[..., 0], limit[..., 0]) for t, limit in stats)]

    return Example("fc_plans", draw, formula, dtype, layout, tf32)


def norm(shape, dtype=FLOAT, layout="plain", wide=None, mean=0, factor=1, has="scale bias stats"):
    def draw(t):
        x = t(*shape, mean=mean, factor=factor)
        if "ramp" in has:  # Chunks whose means differ.
            x += torch.linspace(0, 8, shape[-1], device=x.device)
        if "nan" in has:
            x[0, 1, -1] = torch.nan
        scale, bias = (t(shape[1], dtype=wide) if n in has else None for n in ("scale", "bias"))
        return x, scale, bias, 1e-5, "stats" in has

    def formula(x, scale, bias, epsilon, stats):
        rows = x.reshape(*shape[:2], math.prod(shape[2:]))
        scale, bias = (t if t is None else t[:, None] for t in (scale, bias))
        noise = 4 * sum_eps(dtype) * rows.abs().amax(-1, keepdim=True)
        y, mean, (variance, limit) = normalised(rows, scale, bias, epsilon, noise)
        inv_std = (variance + epsilon).rsqrt()
        # A GPU's square root and division are each good to two units in the last place.
        limit = limit * inv_std**3 + 4 * sum_eps(dtype) * inv_std
        flat = [(a.flatten(), b.flatten()) for a, b in (mean, (inv_std, limit))]
        return [tuple(t.view(shape) for t in y), *(flat if stats else [])]

    return Example("norm_plans", draw, formula, dtype, layout)


def conv(shape, weight, dtype=FLOAT, layout="plain", tf32=False, bias=True, mean=0, **geometry):
    stride, dilation = (geometry.get(name, (1, 1, 1)) for name in ("stride", "dilation"))
    padding, groups = geometry.get("padding", (1,) * 6), shape[1] // weight[1]

    def draw(t):
        x, w = t(*shape, mean=mean, far=True), t(*weight, mean=mean)
        if geometry.get("nan"):
            x[0, 0, 1, 1, 1] = torch.nan
        return x, w, t(weight[0]) if bias else None, stride, padding, dilation, groups

    def by_taps(x, w):
        x = F.pad(x, (*padding[4:], *padding[2:4], *padding[:2]))
        for axis in range(3):
            span = dilation[axis] * (weight[2 + axis] - 1) + 1
            x = x.unfold(2 + axis, span, stride[axis])[..., :: dilation[axis]]
        x, w = x.unflatten(1, (groups, -1)), w.unflatten(0, (groups, -1))
        return torch.einsum("ngcdhwijk,gfcijk->ngfdhw", x, w).flatten(1, 2)

    def formula(x, w, b, *rest):
        y, terms = by_taps(x, w) + (0 if b is None else b.view(-1, 1, 1, 1)), math.prod(weight[1:])
        limit = (2 + terms**0.5) * sum_eps(dtype) * (by_taps(x.abs(), w.abs()) + 1)
        if tf32:  # Rounding errors add up as a random walk; those of cutting would not.
            limit += 2 * TF32_EPS * by_taps(x * x, w * w).sqrt()
        return [(y, limit)]

    return Example("conv_plans", draw, formula, dtype, layout, tf32)


QUICK = {
    "fc: ones": fc((1,), 1, 1, epsilon=0.5),
    "fc: several k steps": fc((5, 7), 70, 33, transposed=True, stats_rank=2),
    "fc: a large mean in three tiles": fc((3,), 8, 600, mean=3000, relu=True, stats_rank=1),
    "fc: many 16-bit rows": fc((330,), 24, 40, HALF, mean=500, norm=FLOAT, stats_rank=1),
    "fc: bare and strided": fc((2, 3), 9, 20, BF16, "strided", bias=None, scale=None, shift=None),
    "fc: nan through relu": fc((3,), 5, 7, nan=True, relu=True),
    "fc: tf32": fc((3,), 40, 40, tf32=True, nan=True),
    "norm: one element": norm((2, 3, 1), HALF),
    "norm: small": norm((3, 5, 7, 3), BF16, "strided", FLOAT),
    "norm: a large mean in chunks": norm((1, 2, 17001), mean=3000, has="scale stats ramp nan"),
    "conv: depthwise": conv((1, 2, 4, 3, 16), (2, 1, 3, 3, 3), HALF, nan=True),
    "conv: strided multiplier": conv(
        (2, 1, 4, 5, 8), (2, 1, 2, 3, 4), stride=(2, 1, 2), padding=(0, 1, 2, 0, 1, 2)
    ),
    "conv: groups": conv((2, 34, 3, 4, 5), (6, 17, 2, 1, 2), BF16, "strided", dilation=(2, 1, 3)),
}
CALLS = QUICK | {
    "fc: exactly one tile": fc((2,), 32, 256),
    "fc: one column more": fc((2,), 8, 257, stats_rank=1),
    "fc: exactly two tiles": fc((130,), 64, 512, HALF, mean=500, stats_rank=1),
    "fc: wider than a row tile": fc((2,), 8, 4200, BF16, mean=100, stats_rank=1),
    "fc: no depth": fc((3,), 0, 7),
    "fc: no depth in many 16-bit rows": fc((70,), 0, 16, HALF),
    "fc: strided": fc((6,), 9, 20, layout="strided", transposed=True),
    "fc: unaligned": fc((140,), 32, 32, HALF, "unaligned"),
    "fc: shift only": fc((3,), 5, 7, scale=None),
    "fc: float64": fc((3,), 40, 130, DOUBLE, epsilon=0.1, stats_rank=1),
    "fc: long float16 sums": fc((3,), 300, 520, HALF, stats_rank=1),
    "fc: autocast": fc((130,), 40, 40, BF16, wide=FLOAT, relu=True),
    "fc: a float64 addend": fc((3,), 5, 7, wide=DOUBLE),
    "fc: past 2**31 elements": fc((3,), 16, 16, HALF, "far"),
    "norm: bare": norm((2, 3, 64), has=""),
    "norm: a small variance": norm((2, 3, 300), factor=1e-3, has="bias stats"),
    "norm: float16 squares overflow": norm((2, 2, 4096), HALF, factor=5000),
    "norm: the largest tile": norm((1, 2, 128, 128), HALF, wide=FLOAT, mean=500),
    "norm: long": norm((2, 2, 40008), BF16, mean=50, has="scale bias stats ramp"),
    "norm: unaligned": norm((1, 3, 32768), HALF, "unaligned"),
    "norm: a large float64 mean": norm((1, 2, 9000), DOUBLE, mean=1e6),
    "conv: ones": conv((1, 1, 1, 1, 1), (1, 1, 1, 1, 1), padding=(0,) * 6),
    "conv: all padding": conv((1, 2, 1, 1, 1), (2, 1, 3, 3, 3), padding=(3, 2, 1, 4, 5, 3)),
    "conv: long runs": conv((2, 1, 8, 3, 8), (1, 1, 3, 3, 3), BF16, bias=False),
    "conv: 6x6x6": conv((1, 1, 6, 7, 8), (1, 1, 6, 6, 6), HALF, padding=(0, 1, 2, 3, 2, 3)),
    "conv: dilated": conv((1, 2, 5, 5, 8), (2, 1, 2, 2, 3), dilation=(2, 3, 2), padding=(2,) * 6),
    "conv: cropped": conv((1, 1, 5, 5, 16), (1, 1, 2, 2, 2), padding=(-1, 1, 1, -2, -3, 0)),
    "conv: few channels": conv(
        (1, 3, 2, 4, 6), (8, 3, 2, 1, 2), HALF, "strided", padding=(0, 0, 1, 1, 1, 0)
    ),
    "conv: stride past the kernel": conv((1, 1, 7, 7, 24), (1, 1, 1, 2, 2), stride=(3, 3, 3)),
    "conv: a long row": conv((1, 2, 1, 2, 90), (2, 1, 1, 1, 3), dilation=(1, 1, 40)),
    "conv: unaligned": conv((1, 2, 3, 3, 8), (2, 1, 3, 3, 3), HALF, "unaligned"),
    "conv: dense": conv((2, 40, 3, 5, 6), (70, 40, 2, 2, 2), HALF, stride=(1, 2, 1), nan=True),
    "conv: tf32": conv((1, 32, 3, 3, 3), (4, 32, 3, 3, 3), tf32=True, mean=3),
    "conv: float64": conv((1, 4, 3, 3, 4), (8, 4, 2, 2, 3), DOUBLE),
    "conv: past 2**31 elements": conv((3, 16, 2, 2, 2), (4, 16, 2, 2, 2), HALF, "far"),
}
EMPTY = {
    "fc": fc((0,), 5, 7),
    "norm": norm((0, 3, 4)),
    "conv": conv((0, 2, 3, 3, 3), (2, 1, 3, 3, 3)),
}
