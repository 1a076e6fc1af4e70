"""Input distributions, and new inputs that resemble given ones."""

from collections.abc import Callable, Sequence

import torch
from torch import Generator, Tensor

from toolkit.base.errors import unknown

SMALL = 0.003  # A standard deviation whose square is near the usual epsilon of a norm.

# Each stress distribution exposes faults that unit-scale noise hides, yet stays well inside
# float16's range so that a correct kernel passes.
_DRAWS: dict[str, Callable[[Sequence[int], Generator], Tensor]] = {
    "normal": lambda shape, g: torch.randn(shape, generator=g),
    "uniform": lambda shape, g: torch.rand(shape, generator=g),
    "small-variance": lambda shape, g: SMALL * torch.randn(shape, generator=g),
    "large-mean": lambda shape, g: 32 + torch.randn(shape, generator=g),  # cancellation
    "large-magnitude": lambda shape, g: 100 * torch.randn(shape, generator=g),  # squares overflow
}
DISTRIBUTIONS = tuple(_DRAWS)
# A bias restores the variance that small inputs lack, so a norm after it never meets its epsilon.
# This stress has small-variance inputs, and shrinks the biases in the worker's copies to match.
SMALL_ACTIVATIONS = "small-activations"


def draw(distribution: str, shape: Sequence[int], generator: Generator) -> Tensor:
    if distribution not in DISTRIBUTIONS:
        raise unknown("distribution", distribution, DISTRIBUTIONS)
    return _DRAWS[distribution](shape, generator)


def is_signal(tensor: Tensor) -> bool:
    """Whether a tensor holds data that may be redrawn, unlike indices, masks and scalars."""
    if not tensor.is_floating_point() or tensor.numel() < 2:
        return False
    low, high = tensor.min(), tensor.max()
    two_valued = low != high and bool(((tensor == low) | (tensor == high)).all())
    return not (two_valued and (low == 0 or high == 0))


def resample(tensor: Tensor, shape: Sequence[int], generator: Generator) -> Tensor:
    """Draw from the tensor's own values, which keeps indices and probabilities legal."""
    picks = torch.randint(tensor.numel(), tuple(shape), generator=generator)
    return tensor.detach().flatten()[picks.to(tensor.device)]


def resize(tensor: Tensor, shape: Sequence[int], generator: Generator) -> Tensor:
    """Return a similar tensor in another shape. Masks and indices are tiled to keep their form."""
    if tuple(shape) == tensor.shape:
        return tensor
    if is_signal(tensor):
        return resample(tensor, shape, generator)
    for axis, size in enumerate(shape):
        positions = torch.arange(size, device=tensor.device) % tensor.shape[axis]
        tensor = tensor.index_select(axis, positions)
    return tensor
