"""The `opgauge::fused_instance_norm` op, for x of shape `[N, C, *spatial]`.

Scale and bias repeat along the N * C instances. The result is contiguous. The `stats` overload
adds each instance's mean and `1 / sqrt(variance + epsilon)`, flat, in the dtype that torch's own
kernel gives them: at least float32 on CUDA, and that of the parameters on a CPU.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from toolkit.fusion.registration import define, on_gpu

_ARGUMENTS = "Tensor x, Tensor? scale, Tensor? bias, float epsilon"


def _check(x: Tensor, scale: Tensor | None, bias: Tensor | None) -> None:
    """Refuse what would make a kernel read past a tensor."""
    shapes = [parameter.shape for parameter in (scale, bias) if parameter is not None]
    if shapes and (
        shapes[0] != shapes[-1] or len(shapes[0]) != 1 or x.shape[1] % max(shapes[0][0], 1)
    ):
        raise RuntimeError(f"scale and bias {shapes} do not fit the channels of x {list(x.shape)}")


def _cpu_stats(
    x: Tensor, scale: Tensor | None, bias: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    _check(x, scale, bias)
    if not x.numel():
        return _fake_stats(x, scale, bias, epsilon)
    instances = x.shape[0] * x.shape[1]
    scale, bias = (t if t is None else t.repeat(instances // len(t)) for t in (scale, bias))
    rows = x.contiguous().view(1, instances, -1)
    rest = scale, bias, None, None, True, 0.0, epsilon
    y, mean, inv_std = torch.native_batch_norm(rows, *rest)
    if rows.shape[-1] == 1:  # Torch's kernel leaves x's rounding error over sqrt(epsilon).
        y = torch.native_batch_norm(rows - rows, *rest)[0]
    return y.view(x.shape), mean, inv_std


def _cuda(stats: bool, x: Tensor, scale: Tensor | None, bias: Tensor | None, epsilon: float) -> Any:
    _check(x, scale, bias)
    return on_gpu("norm_plans", x, scale, bias, epsilon, stats)


def _fake_stats(
    x: Tensor, scale: Tensor | None, bias: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    dtype = next(t.dtype for t in (scale, bias, x) if t is not None)
    if x.is_cuda:
        dtype = torch.promote_types(x.dtype, torch.float32)
    mean, inv_std = (x.new_empty(x.shape[0] * x.shape[1], dtype=dtype) for _ in range(2))
    return x.new_empty(x.shape), mean, inv_std


define(
    f"fused_instance_norm({_ARGUMENTS}) -> Tensor",
    lambda *arguments: _cpu_stats(*arguments)[0],
    partial(_cuda, False),
    lambda x, *rest: x.new_empty(x.shape),
)
define(
    f"fused_instance_norm.stats({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    _cpu_stats,
    partial(_cuda, True),
    _fake_stats,
)
INSTANCE_NORM = torch.ops.opgauge.fused_instance_norm
