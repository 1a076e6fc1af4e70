"""Grouped 3-D convolution with explicit, VALID or SAME padding."""

from collections.abc import Sequence
from operator import add
from typing import Any

import torch
from torch import Tensor, nn

from toolkit import ops
from toolkit.base.errors import UsageError, require_count
from toolkit.cases.case import Case
from toolkit.cases.families import Pick, Suites, flag, random_shift, sample, sizes
from toolkit.model.shapes import Shape, ShapeRange


class Conv3d(nn.Module):
    def __init__(self, weight: Tensor, bias: nn.Parameter | None, **geometry: Any) -> None:
        super().__init__()
        self.weight, self.bias, self.geometry = nn.Parameter(weight), bias, geometry

    def forward(self, x: Tensor) -> Tensor:
        return ops.conv3d(x, self.weight, self.bias, **self.geometry)


def build(
    distribution: str = "uniform",
    *,
    shape: Shape = (1, 3, 6, 32, 32),
    filters: int = 6,
    kernel: int | Shape = 6,
    stride: int | Shape = 1,
    padding: int | Shape | str = "SAME",
    dilation: int | Shape = 1,
    groups: int = 1,
    bias: bool = False,
    min_shape: Shape | None = None,
    opt_shape: Shape | None = None,
    max_shape: Shape | None = None,
) -> Case:
    shape = sizes("shape", shape, range(5, 6))
    kernel = sizes("kernel", (kernel,) * 3 if isinstance(kernel, int) else kernel, range(3, 4))
    require_count("filters", filters)
    require_count("groups", groups)
    if shape[1] % groups or filters % groups:
        raise UsageError(
            f"groups must divide the {shape[1]} input channels and the {filters} filters, "
            f"which {groups} does not."
        )
    weight = torch.randn(filters, shape[1] // groups, *kernel)
    model = Conv3d(
        weight / weight[0].numel() ** 0.5,
        random_shift(filters) if flag("bias", bias) else None,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
    )
    span = ShapeRange(min_shape or shape, opt_shape or shape, max_shape or shape)
    if 1 in span.axes:
        raise UsageError("min_shape and max_shape must have as many channels as shape.")
    return Case(model, (sample(distribution, shape),), dynamic={"x": span} if span.axes else None)


def example(pick: Pick) -> dict[str, Any]:
    """Favour strides and SAME padding on odd and even sizes, where padding tends to go wrong."""
    kind = pick(["VALID", "SAME", "SAME", "SAME", "SAME", "even", "even", "uneven"])
    stride = _per_axis(pick, [1, 1, 2, 2, 2, 3])
    kernel = _per_axis(pick, [1, 2, 2, 3, 3, 4, 5])
    dilation = _per_axis(pick, [1, 1, 1, 1, 1, 2, 3])
    room = _per_axis(pick, [*range(1, 10), 16, 17])
    before, after = _per_axis(pick, range(4)), _per_axis(pick, range(4))
    pads: dict[str, Shape] = {"even": before, "uneven": sum(zip(before, after, strict=True), ())}
    cells = {"even": [2 * n for n in before], "uneven": list(map(add, before, after))}
    # This is the size that the kernel needs beyond one cell, after padding. SAME needs none.
    needs = [
        0 if kind == "SAME" else max(0, d * (k - 1) - padded)
        for k, d, padded in zip(kernel, dilation, cells.get(kind, [0, 0, 0]), strict=True)
    ]
    groups = pick([1, 1, 1, 2, 3, 4])
    return {
        "shape": (pick([1, 1, 2, 3]), groups * pick([1, 1, 2, 3, 8]), *map(add, needs, room)),
        "filters": groups * pick([1, 1, 2, 3, 8]),
        "kernel": _scalar_if_equal(kernel),
        "stride": _scalar_if_equal(stride),
        "padding": _scalar_if_equal(pads[kind]) if kind in pads else kind,
        "dilation": _scalar_if_equal(dilation),
        "groups": groups,
        "bias": pick([False, True]),
    }


def _per_axis(pick: Pick, options: Sequence[int]) -> Shape:
    """Draw a value for each axis. They are often equal, which separate draws would seldom be."""
    form = pick([0, 1, 2, *["apart"] * 6, *["alike"] * 7])
    values = tuple(pick(options) for _ in range(3))
    if isinstance(form, int):  # Only one axis varies. `alike` can shrink to this in one step.
        return tuple(values[0] if axis == form else options[0] for axis in range(3))
    return values[:1] * 3 if form == "alike" else values


def _scalar_if_equal(value: Shape) -> int | Shape:
    return value[0] if len(set(value)) == 1 else value


_BATCHED = {"groups": 3, "max_shape": (32, 3, 6, 32, 32)}
SUITES: Suites = {
    "quick": {"small": {"shape": (1, 4, 6, 12, 12), "filters": 8, "kernel": 3, "bias": True}},
    "core": {
        "pad111": {**_BATCHED, "padding": (1, 1, 1)},
        "valid": {**_BATCHED, "padding": "VALID"},
        "same": {**_BATCHED, "padding": "SAME"},
        "pad233": {**_BATCHED, "padding": (2, 3, 3)},
        "same-stride122": {**_BATCHED, "padding": "SAME", "stride": (1, 2, 2)},
        "dynamic": {
            "shape": (1, 6, 32, 32, 8),
            "groups": 6,
            "stride": 2,
            "min_shape": (1, 6, 8, 8, 8),
            "opt_shape": (16, 6, 16, 16, 8),
            "max_shape": (32, 6, 32, 32, 8),
        },
        "grouped-3x5x2": {
            "shape": (2, 8, 7, 18, 15),
            "filters": 12,
            "kernel": (3, 5, 2),
            "groups": 2,
            "bias": True,
        },
    },
    "large": {
        "depthwise-8x64x32x56x56": {
            "shape": (8, 64, 32, 56, 56),
            "filters": 64,
            "groups": 64,
            "kernel": 3,
            "padding": 1,
        },
    },
}
