"""A call's arguments, as far as they decide which artifact may serve it."""

import enum
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from toolkit.deploy.internals import any_autocast
from toolkit.model import trees
from toolkit.model.shapes import Shape
from toolkit.model.state import CapturedState

_IMMUTABLE = (
    *(bool, int, float, complex, str, bytes, type(None), type(...), slice, range, frozenset),
    *(enum.Enum, np.generic, torch.dtype, torch.device, torch.Size, torch.memory_format),
)


def route_key(spec: trees.Spec, tensors: list[Tensor]) -> Hashable:
    """Equal for calls that may take the very same path. Worked out on every call."""
    return (
        spec,
        *[(t.shape, t.stride(), t.dtype, t.device, t.requires_grad) for t in tensors],
        trees.aliases(tensors) if len(tensors) > 1 else (),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        any_autocast() and (_autocast("cpu"), _autocast("cuda")),
    )


def _autocast(device_type: str) -> torch.dtype | None:
    inside = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if inside else None


@dataclass(frozen=True)
class Request:
    """A call of a kind that has not been seen before."""

    spec: trees.Spec
    tensors: list[Tensor]
    device: torch.device

    @property
    def shapes(self) -> list[Shape]:
        return [tuple(tensor.shape) for tensor in self.tensors]

    @property
    def aliases(self) -> tuple[int, ...]:
        return trees.aliases(self.tensors)

    @property
    def autocast(self) -> torch.dtype | None:
        """The dtype of the autocast region that the caller is in."""
        return _autocast(self.device.type)

    def kind(self) -> Hashable:
        """Equal for calls that differ at most in sizes and layouts."""
        types = [(tensor.dtype, tensor.device, tensor.dim()) for tensor in self.tensors]
        return self.spec, *types, self.aliases, self.autocast, torch.get_default_dtype()

    def changeable_constant(self) -> Any:
        """An argument that could change unseen after a graph has taken its value, or None."""
        for value in trees.constants(self.spec):
            if isinstance(value, _IMMUTABLE):
                continue
            if not callable(value) or (state := CapturedState(value)).tensors or state.modules:
                return value
        return None
