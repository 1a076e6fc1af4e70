"""3-D convolution with explicit, VALID and SAME padding."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value

from toolkit.ops.arguments import check_input, check_int, check_operand, is_int

# Cells before and after, for depth, height and width.
Pads = list[tuple[int, int]]


def conv3d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlate x, `[N, C, D, H, W]`, with weight, `[filters, C / groups, kD, kH, kW]`.

    `padding` is an int, three ints, six ints (before and after; depth first), "VALID" or "SAME".
    SAME gives `ceil(size / stride)` outputs at any stride, with the odd cell after.
    """
    _check_tensors(x, weight, bias, groups)
    strides, dilations = _per_axis("stride", stride), _per_axis("dilation", dilation)
    sizes, kernel = x.shape[2:], weight.shape[2:]
    spans = [dilations[i] * (kernel[i] - 1) + 1 for i in range(3)]
    if isinstance(padding, str) and padding.upper() == "SAME":
        pads = [_same_pad(sizes[i], spans[i], strides[i]) for i in range(3)]
    else:
        pads = _explicit_pads(padding)
        _check_kernel_fits(sizes, spans, pads)

    if _symmetric(pads):
        return F.conv3d(x, weight, bias, strides, [pad[0] for pad in pads], dilations, groups)
    padded = F.pad(x, (*pads[2], *pads[1], *pads[0]))
    return F.conv3d(padded, weight, bias, strides, 0, dilations, groups)


def _same_pad(size: int, span: int, stride: int) -> tuple[int, int]:
    # `size` may be symbolic. `-(-size // stride)` would export wrongly, as ONNX's Div truncates,
    # and a Python branch or max on it would freeze the example's parity into the graph.
    total = span - 1
    if stride > 1:
        total = ((size + stride - 1) // stride - 1) * stride + span - size
    if span < stride:
        total = torch.sym_max(total, 0)
    return total // 2, total - total // 2


def _symmetric(pads: Pads) -> bool:
    """Whether the convolution can pad by itself, which saves a copy of x."""
    for before, after in pads:
        if isinstance(before, Tensor):  # Under `torch.jit.trace`, sizes are tensors.
            return False
        if not (has_static_value(before) and has_static_value(after) and before == after):
            return False
    return True


def _explicit_pads(padding: Any) -> Pads:
    if isinstance(padding, str) and padding.upper() == "VALID":
        return [(0, 0)] * 3
    cells = padding if isinstance(padding, (tuple, list)) else (padding,) * 3
    if len(cells) not in (3, 6) or not _all_ints(cells, 0):
        raise ValueError(
            f'padding must be "SAME", "VALID", or one, three or six ints of at least 0, '
            f"got {padding!r}"
        )
    if len(cells) == 3:
        return [(cell, cell) for cell in cells]
    return [(cells[i], cells[i + 1]) for i in (0, 2, 4)]


def _per_axis(name: str, value: Any) -> Sequence[int]:
    values = value if isinstance(value, (tuple, list)) else (value,) * 3
    if len(values) != 3 or not _all_ints(values, 1):
        raise ValueError(f"{name} must be one or three ints of at least 1, got {value!r}")
    return values


def _all_ints(values: Sequence[Any], low: int) -> bool:
    for value in values:  # noqa: SIM110 (a generator would double the cost, in a timed call)
        if not is_int(value) or value < low:
            return False
    return True


def _check_tensors(x: Tensor, weight: Tensor, bias: Tensor | None, groups: int) -> None:
    check_input("x", x)
    if x.dim() != 5:
        raise ValueError(f"x must have shape [N, C, D, H, W], got {list(x.shape)}")
    check_operand("weight", weight, x)
    shape = weight.shape
    if len(shape) != 5 or weight.numel() == 0:
        raise ValueError(
            f"weight must have shape [filters, C / groups, kD, kH, kW], none of them 0, "
            f"got {list(shape)}"
        )
    check_int("groups", groups, 1)
    channels, filters = x.shape[1], shape[0]
    if channels % groups != 0 or filters % groups != 0:
        raise ValueError(
            f"groups must divide the {channels} channels of x and the {filters} filters of "
            f"weight, got {groups}"
        )
    if shape[1] * groups != channels:
        raise ValueError(
            f"weight must have {channels // groups} channels per filter (x has {channels} and "
            f"groups is {groups}), got shape {list(shape)}"
        )
    if bias is not None:
        check_operand("bias", bias, x)
        if bias.shape != (filters,):
            raise ValueError(f"bias must have shape [{filters}], got {list(bias.shape)}")


def _check_kernel_fits(sizes: Sequence[int], spans: Sequence[int], pads: Pads) -> None:
    for i in range(3):
        if sizes[i] + pads[i][0] + pads[i][1] < spans[i]:
            raise ValueError(
                f"x is too small, so the output would be empty: axis {i + 2} has size {sizes[i]} "
                f"and padding {pads[i]}, but the kernel of weight spans {spans[i]} with dilation"
            )
