"""A fully connected layer, an add and a layer norm, as three separate native ops.

The bias is `[n]` or `[1, n]`, and `activation` may be "relu". Bias, scale and shift may be None.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from toolkit.ops.arguments import (
    check_epsilon,
    check_flag,
    check_input,
    check_int,
    check_norm_parameter,
    check_operand,
    is_int,
    same_dtype,
)


def fc_add_layer_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    addend: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    *,
    in_num_col_dims: int = 1,
    activation: str = "",
    axis: int = -1,
    begin_norm_axis: int = -1,
    epsilon: float = 1e-5,
    return_stats: bool = False,
) -> Any:
    """`layer_norm(activation(x @ weight + bias) + addend)`.

    The first `in_num_col_dims` axes of x are rows and the rest are flattened to K; weight is
    `[K, n]`. `axis=-1` aligns the addend with the trailing axes and `axis=0` with the leading
    ones. The norm covers all axes from `begin_norm_axis`, and scale and shift are flat.

    Returns y, or with `return_stats` `(y, mean, variance)`; the variance is the biased one.
    """
    shape = _fc_shape(x, weight, bias, in_num_col_dims)
    if not isinstance(activation, str) or activation not in ("", "relu"):
        raise ValueError(f'activation must be "" or "relu", got {activation!r}')
    addend = _aligned(addend, x, shape, axis)
    check_int("begin_norm_axis", begin_norm_axis, -len(shape), len(shape) - 1)
    normalized = shape[begin_norm_axis:]
    check_norm_parameter("scale", scale, x, math.prod(normalized))
    check_norm_parameter("shift", shift, x, math.prod(normalized))
    check_epsilon(epsilon)
    check_flag("return_stats", return_stats)

    rows = x if x.dim() == 2 else x.reshape(-1, weight.shape[0])
    fc = torch.mm(rows, weight) if bias is None else torch.addmm(bias, rows, weight)
    if activation:
        fc = torch.relu(fc)
    if len(shape) > 2:
        fc = fc.view(shape)
    total = fc + addend
    y = _layer_norm(total, normalized, *same_dtype(scale, shift), epsilon)
    if not return_stats:
        return y
    # The norm's own kernel keeps 1 / sqrt(variance + epsilon), which loses a small variance.
    variance, mean = torch.var_mean(total, list(range(-len(normalized), 0)), correction=0)
    return y, mean, variance


def _layer_norm(
    x: Tensor, shape: Sequence[int], scale: Tensor | None, shift: Tensor | None, epsilon: float
) -> Tensor:
    if len(shape) > 1:
        scale = None if scale is None else scale.reshape(shape)
        shift = None if shift is None else shift.reshape(shape)
    parameter = shift if scale is None else scale
    mixed = parameter is not None and parameter.dtype != x.dtype
    if mixed and x.is_cuda and not torch.is_autocast_enabled("cuda"):
        # Only the CPU kernel takes float32 parameters beside a 16-bit input.
        return F.layer_norm(x.float(), shape, scale, shift, epsilon).to(x.dtype)
    return F.layer_norm(x, shape, scale, shift, epsilon)


def _fc_shape(x: Tensor, weight: Tensor, bias: Tensor | None, row_axes: int) -> tuple[int, ...]:
    check_input("x", x)
    shape = tuple(x.shape)
    if len(shape) < 2:
        raise ValueError(f"x must have at least 2 axes, got shape {list(shape)}")
    check_int("in_num_col_dims", row_axes, 1, len(shape) - 1)
    check_operand("weight", weight, x)
    k = math.prod(shape[row_axes:])
    if weight.dim() != 2 or weight.shape[0] != k or weight.shape[1] == 0:
        raise ValueError(
            f"weight must have shape [{k}, n] with n > 0, for x of shape {list(shape)} and "
            f"in_num_col_dims={row_axes}, got {list(weight.shape)}"
        )
    n = weight.shape[1]
    if bias is not None:
        check_operand("bias", bias, x)
        if bias.shape != ((n,) if bias.dim() == 1 else (1, n)):
            raise ValueError(f"bias must have shape [{n}] or [1, {n}], got {list(bias.shape)}")
    return (*shape[:row_axes], n)


def _aligned(addend: Tensor, x: Tensor, shape: tuple[int, ...], axis: int) -> Tensor:
    """Reshape the addend so that torch's broadcasting aligns it as `axis` asks."""
    check_operand("addend", addend, x)
    if not is_int(axis) or (axis != -1 and axis != 0):
        raise ValueError(f"axis must be -1 (trailing axes) or 0 (leading axes), got {axis!r}")
    sizes = tuple(addend.shape)
    missing = len(shape) - len(sizes)
    target = shape[: len(sizes)] if axis == 0 else shape[missing:]
    if missing < 0 or not _broadcasts(sizes, target):
        raise ValueError(
            f"addend must match the {'leading' if axis == 0 else 'trailing'} axes (axis={axis}) "
            f"of the fc result {list(shape)} or be 1 there, got shape {list(sizes)}"
        )
    return addend.reshape(sizes + (1,) * missing) if axis == 0 and missing else addend


def _broadcasts(sizes: tuple[int, ...], target: tuple[int, ...]) -> bool:
    return sizes == target or all(sizes[i] in (1, target[i]) for i in range(len(sizes)))
