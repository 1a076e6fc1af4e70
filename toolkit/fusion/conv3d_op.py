"""The `opgauge::fused_conv3d` op: zero padding and a 3-D convolution, with no padded copy.

x is `[N, C, D, H, W]`. `padding` is six ints, before and after, depth first; a negative one crops.
The result is contiguous, or in torch's `channels_last_3d` format if `channels_last`.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from toolkit.fusion.registration import define, on_gpu
from toolkit.ops.arguments import is_certain


def output_shape(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> tuple[int, ...]:
    """Return the result's shape, and refuse arguments that would make a kernel read too far."""
    (batch, channels, *sizes), (filters, per_group, *kernel) = x.shape, weight.shape
    if len(sizes) != 3 or is_certain(channels != per_group * groups) or filters % groups:
        raise RuntimeError(
            f"weight {list(weight.shape)} does not fit x {list(x.shape)} in {groups} groups"
        )
    if bias is not None and bias.shape != (filters,):
        raise RuntimeError(f"bias must have shape [{filters}], got {list(bias.shape)}")
    for i in range(3):
        room = sizes[i] + padding[2 * i] + padding[2 * i + 1] - dilation[i] * (kernel[i] - 1) - 1
        if is_certain(room < 0):
            raise RuntimeError(f"axis {i + 2} of x {list(x.shape)} is shorter than the kernel")
        sizes[i] = room // stride[i] + 1
    return batch, filters, *sizes


def _format(channels_last: bool) -> torch.memory_format:
    return torch.channels_last_3d if channels_last else torch.contiguous_format


def _cpu(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
    channels_last: bool,
) -> Tensor:
    own = padding[::2]
    if own != padding[1::2] or min(own) < 0:
        x, own = F.pad(x, (*padding[4:], *padding[2:4], *padding[:2])), [0, 0, 0]
    y = F.conv3d(x, weight, bias, stride, own, dilation, groups)
    return y.contiguous(memory_format=_format(channels_last))


def _cuda(*arguments: Any) -> Tensor:
    y = on_gpu("conv_plans", *arguments[:-1])
    return y.contiguous(memory_format=torch.channels_last_3d) if arguments[-1] else y


def _fake(x: Tensor, *rest: Any) -> Tensor:
    shape = output_shape(x, *rest[:-1])
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=_format(rest[-1]))


define(
    "fused_conv3d(Tensor x, Tensor weight, Tensor? bias, int[3] stride, SymInt[6] padding, "
    "int[3] dilation, int groups, bool channels_last) -> Tensor",
    _cpu,
    _cuda,
    _fake,
)
CONV3D = torch.ops.opgauge.fused_conv3d
