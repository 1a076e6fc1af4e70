"""Instance normalization, as a function and as layers.

A single spatial element gives the bias. The statistics may be float32 for a 16-bit x. The layers
need a batch axis, and keep no running statistics.
"""

import math
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.ops.arguments import (
    check_epsilon,
    check_flag,
    check_input,
    check_int,
    check_norm_parameter,
    check_tensor,
    is_certain,
    same_dtype,
)


def instance_norm(
    x: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-5,
    return_stats: bool = False,
) -> Any:
    """Normalise each (n, c) of x, `[N, C, *spatial]`, by its own mean and biased variance.

    Returns y, or with `return_stats` `(y, mean, inv_std)`. The statistics are flat `[N * C]`,
    with `inv_std = 1 / sqrt(variance + epsilon)`, and carry no gradient.
    """
    check_input("x", x)
    shape = x.shape
    if len(shape) < 2:
        raise ValueError(f"x must have shape [N, C, *spatial], got {list(shape)}")
    check_norm_parameter("scale", scale, x, shape[1])
    check_norm_parameter("bias", bias, x, shape[1])
    check_epsilon(epsilon)
    check_flag("return_stats", return_stats)
    scale, bias = same_dtype(scale, bias)

    if is_certain(math.prod(shape[2:]) == 1):
        y = _single_element(x, scale, bias)
        return (y, *_batch_norm(x, scale, bias, epsilon)[1:]) if return_stats else y
    if return_stats:
        return _batch_norm(x, scale, bias, epsilon)
    y = F.instance_norm(x, weight=scale, bias=bias, eps=epsilon)
    if y.requires_grad and not torch.compiler.is_compiling() and shape[0] == 1:
        # At batch 1, torch's CPU backward misreads a channels-last upstream gradient and returns
        # wrong numbers. The backward of these two views makes that gradient contiguous first.
        y = y.flatten().view(shape)
    return y


def _batch_norm(
    x: Tensor, scale: Tensor | None, bias: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Call the kernel behind F.instance_norm, which sees each (n, c) as a channel of one sample."""
    batch = x.shape[0]
    y, mean, inv_std = torch.native_batch_norm(
        x.contiguous().view(1, batch * x.shape[1], -1),
        None if scale is None else scale.repeat(batch),
        None if bias is None else bias.repeat(batch),
        None,
        None,
        True,
        0.0,
        epsilon,
    )
    return y.view(x.shape), mean.detach(), inv_std.detach()


def _single_element(x: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    # F.instance_norm refuses this, and its kernel would return the bias plus x's rounding error
    # times 1 / sqrt(epsilon). Subtracting keeps the zero gradients, and NaN where x has one.
    y = x - x
    per_channel = [-1] + [1] * (x.dim() - 2)
    if scale is not None:
        y = y * scale.view(per_channel)
    if bias is not None:
        y = y + bias.view(per_channel)
    return y.to(x.dtype)


class _StrictInstanceNorm(nn.modules.instancenorm._InstanceNorm):
    """This derives from torch's layer, so code that keeps norms in float32 recognises it."""

    layouts: ClassVar[dict[int, str]]

    def __init__(self, channels: int, affine: bool = True) -> None:
        check_int("channels", channels, 1)
        check_flag("affine", affine)
        super().__init__(channels, affine=affine, track_running_stats=False)

    def forward(self, x: Tensor) -> Tensor:
        check_tensor("x", x)
        if x.dim() not in self.layouts or x.shape[1] != self.num_features:
            raise ValueError(
                f"x must have shape {' or '.join(self.layouts.values())} with "
                f"{self.num_features} channels, got {list(x.shape)}"
            )
        return instance_norm(x, self.weight, self.bias, epsilon=self.eps)


class InstanceNorm1d(_StrictInstanceNorm, nn.InstanceNorm1d):
    """`instance_norm` of `[N, C]` or `[N, C, L]`, with parameters `weight` and `bias`."""

    layouts: ClassVar = {2: "[N, C]", 3: "[N, C, L]"}


class InstanceNorm2d(_StrictInstanceNorm, nn.InstanceNorm2d):
    """`instance_norm` of `[N, C, H, W]`, with parameters `weight` and `bias`."""

    layouts: ClassVar = {4: "[N, C, H, W]"}


class InstanceNorm3d(_StrictInstanceNorm, nn.InstanceNorm3d):
    """`instance_norm` of `[N, C, D, H, W]`, with parameters `weight` and `bias`."""

    layouts: ClassVar = {5: "[N, C, D, H, W]"}
