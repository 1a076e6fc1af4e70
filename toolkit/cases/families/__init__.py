"""The built-in families, one file each.

A family's file has `build(distribution=..., *, param=default, ...)`, which draws from torch's
seeded default generator, and `SUITES`, the parameters of its named cases in each suite. For
`scan`, its `example(pick)` gives the legal parameters of one small case.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from toolkit.base.errors import UsageError
from toolkit.cases.distributions import draw
from toolkit.model.shapes import Shape

Suites = dict[str, dict[str, dict[str, Any]]]
Pick = Callable[[Sequence[Any]], Any]
"""Draws one of under 100 options. Shrinking moves to the first. Repeat one to make it likelier."""

EPSILONS = (1e-5, 1e-5, 1e-5, 1e-3, 1e-6)


def sizes(name: str, value: Any, ranks: range) -> Shape:
    """Return `value` as a shape, or raise an error that names the parameter."""
    legal = isinstance(value, tuple | list) and len(value) in ranks
    if not legal or not all(type(size) is int and size >= 1 for size in value):
        count = str(ranks[0]) if len(ranks) == 1 else f"{ranks[0]} to {ranks[-1]}"
        raise UsageError(f"{name} must be {count} positive whole numbers, not {value!r}.")
    return tuple(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise UsageError(f"{name} must be true or false, not {value!r}.")
    return value


def sample(distribution: str, shape: Shape) -> torch.Tensor:
    return draw(distribution, shape, torch.default_generator)


# Scales and shifts are never 1 and 0, which would hide a dropped affine step.
def random_scale(count: int) -> nn.Parameter:
    return nn.Parameter(0.5 + torch.rand(count))


def random_shift(*shape: int) -> nn.Parameter:
    return nn.Parameter(0.5 * torch.randn(shape))
