"""A fully connected layer, a residual add and a layer norm."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from toolkit import ops
from toolkit.base.errors import UsageError, require_count
from toolkit.cases.case import Case
from toolkit.cases.families import (
    EPSILONS,
    Pick,
    Suites,
    flag,
    random_scale,
    random_shift,
    sample,
    sizes,
)
from toolkit.model.shapes import Shape


class FullyConnected(nn.Module):
    def __init__(self, depth: int, bias_shape: Shape) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(depth, bias_shape[-1]) / depth**0.5)
        self.bias = random_shift(*bias_shape)


class Norm(nn.Module):
    """Holds the layer norm's parameters apart, since O2 keeps only those in float32."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale, self.shift = random_scale(width), random_shift(width)


class FcAddLayerNorm(nn.Module):
    def __init__(self, fc: FullyConnected, norm: Norm, **options: Any) -> None:
        super().__init__()
        self.fc, self.norm, self.options = fc, norm, options

    def forward(self, x: Tensor, addend: Tensor) -> Any:
        fc, norm = self.fc, self.norm
        return ops.fc_add_layer_norm(
            x, fc.weight, fc.bias, addend, norm.scale, norm.shift, **self.options
        )


def build(
    distribution: str = "normal",
    *,
    shape: Shape = (128, 256),
    n: int | Shape = 256,
    in_num_col_dims: int = 1,
    addend_shape: Shape | None = None,
    activation: str = "",
    axis: int = -1,
    begin_norm_axis: int = -1,
    epsilon: float = 1e-5,
    return_stats: bool = False,
) -> Case:
    """`n` is the layer's width. As `(1, n)` it also gives the bias that shape."""
    shape = sizes("shape", shape, range(2, 9))
    as_row = isinstance(n, tuple | list) and len(n) == 2 and n[0] == 1
    if not as_row:
        require_count("n", n)
    bias_shape = sizes("n", n if as_row else (n,), range(1, 3))
    for name, value, low, high in (
        ("in_num_col_dims", in_num_col_dims, 1, len(shape) - 1),
        ("begin_norm_axis", begin_norm_axis, -len(shape), len(shape) - 1),
    ):
        if type(value) is not int or not low <= value <= high:
            raise UsageError(f"{name} must be a whole number from {low} to {high}, not {value!r}.")
    result = (*shape[:in_num_col_dims], bias_shape[-1])
    model = FcAddLayerNorm(
        FullyConnected(math.prod(shape[in_num_col_dims:]), bias_shape),
        Norm(math.prod(result[begin_norm_axis:])),
        in_num_col_dims=in_num_col_dims,
        activation=activation,
        axis=axis,
        begin_norm_axis=begin_norm_axis,
        epsilon=epsilon,
        return_stats=flag("return_stats", return_stats),
    )
    addend = result if addend_shape is None else sizes("addend_shape", addend_shape, range(1, 9))
    return Case(model, (sample(distribution, shape), sample(distribution, addend)))


def example(pick: Pick) -> dict[str, Any]:
    """Draw rank 2 to 5 and sizes 1 to 8. About three in four meet the fuse pass's conditions."""
    rank, row_axes = pick([(rank, c) for rank in range(2, 6) for c in range(1, rank)])
    shape = tuple(pick(range(1, 9)) for _ in range(5))[:rank]
    n = pick([1, 2, *sorted(2 * [*range(3, 9)])])  # A norm over one or two entries hides faults.
    result, axis = (*shape[:row_axes], n), pick([-1, 0])
    dropped = min(row_axes, pick([0] * 15 + [1, 2]))
    kept = result[:-dropped] if axis == 0 else result[dropped:]
    wider = min(row_axes, pick([0] * 15 + [1, 2, 3]))
    return {
        "shape": shape,
        "n": pick([n, (1, n)]),
        "in_num_col_dims": row_axes,
        "addend_shape": kept if dropped else None,
        "activation": pick(["", "relu"]),
        "axis": axis,
        "begin_norm_axis": pick([-1, row_axes]) - wider,
        "epsilon": pick(EPSILONS),
        "return_stats": pick([False, False, True]),
    }


_TOKENS = {"shape": (4, 32, 128), "n": 128, "in_num_col_dims": 2}
SUITES: Suites = {
    "quick": {"64x128": {"shape": (64, 128), "n": 128}},
    "core": {
        "128x256": {},
        "tokens-relu": {**_TOKENS, "activation": "relu"},
        "broadcast": {**_TOKENS, "addend_shape": (4, 32), "axis": 0, "begin_norm_axis": 1},
        "statistics": {"shape": (8, 4, 6, 5), "n": 8, "in_num_col_dims": 2, "return_stats": True},
    },
    "large": {
        "65536x256": {"shape": (65536, 256), "n": 256},
        "16384x768": {"shape": (16384, 768), "n": 768},
    },
}
