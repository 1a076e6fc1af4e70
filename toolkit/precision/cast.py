"""The plain recipe, which casts every weight and input to one dtype. The others extend it."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from toolkit.base.precisions import Precision


@dataclass(frozen=True, eq=False)
class Weight:
    """A tensor that a model holds, with the facts that decide its dtype."""

    tensor: Tensor
    original: Tensor
    """Its values, as they were before any repair rounded them."""
    in_norm: bool
    kept: bool
    """Whether it never becomes 16-bit: a repair keeps it in float32, or only the loss reads it."""


@dataclass(frozen=True)
class Recipe:
    precision: Precision

    def storage(self, weight: Weight) -> str:
        """The name of the dtype that holds this weight, if it is a floating-point one."""
        return "float32" if weight.kept and self.precision.is_16_bit else self.precision.storage

    def transform(self, model: nn.Module) -> nn.Module:
        """Change the modules of a private copy, once, after its weights are cast."""
        return model

    def wrap(self, model: nn.Module, device: torch.device) -> nn.Module:
        """Return the module that runs the model. It may be the user's own, so never change it."""
        return model


def dtype_of(name: str) -> torch.dtype:
    return getattr(torch, name)


def stored_dtype(dtype: torch.dtype, storage: str) -> torch.dtype:
    """What a tensor's dtype becomes where floating-point values are stored as `storage`."""
    if dtype.is_complex:
        return torch.complex128 if storage == "float64" else torch.complex64
    return dtype_of(storage) if dtype.is_floating_point else dtype


def is_norm(module: nn.Module) -> bool:
    # Hand-written norms share no base class, only a name. A block named after the norm inside
    # it is told apart by holding a matrix, as LayerNorm's own weights seldom are.
    by_torch = type(module).__module__.startswith("torch.nn")
    weights = module.parameters(recurse=False)
    return "Norm" in type(module).__name__ and (
        by_torch or all(weight.squeeze().dim() <= 1 for weight in weights)
    )
