"""A fully connected layer, a residual add and a layer norm."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from toolkit import ops
from toolkit.cases.case import Case
from toolkit.cases.families import Suites, flag, random_scale, random_shift, sample, sizes
from toolkit.cases.shapes import Shape
from toolkit.errors import UsageError, require_count


class FullyConnected(nn.Module):
    def __init__(self, depth: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(depth, width) / depth**0.5)
        self.bias = random_shift(width)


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
    n: int = 256,
    in_num_col_dims: int = 1,
    addend_shape: Shape | None = None,
    activation: str = "",
    axis: int = -1,
    begin_norm_axis: int = -1,
    epsilon: float = 1e-5,
    return_stats: bool = False,
) -> Case:
    shape = sizes("shape", shape, range(2, 9))
    require_count("n", n)
    for name, value, low, high in (
        ("in_num_col_dims", in_num_col_dims, 1, len(shape) - 1),
        ("begin_norm_axis", begin_norm_axis, -len(shape), len(shape) - 1),
    ):
        if type(value) is not int or not low <= value <= high:
            raise UsageError(f"{name} must be a whole number from {low} to {high}, not {value!r}.")
    result = (*shape[:in_num_col_dims], n)
    model = FcAddLayerNorm(
        FullyConnected(math.prod(shape[in_num_col_dims:]), n),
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
