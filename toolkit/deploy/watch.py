"""Noticing, before each call, that anything that a function depends on has changed."""

import functools
import weakref
from itertools import starmap
from types import BuiltinMethodType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import register_optimizer_step_post_hook

from toolkit.deploy.identity import Identities
from toolkit.deploy.internals import version
from toolkit.model.state import SCALARS, CapturedState


class Watch:
    """Detects changes to a state. The checks run on every call, so each is one C-level loop."""

    def __init__(self, state: CapturedState, values: bool = True) -> None:
        self.state = state
        containers = [container for container, _ in state.containers]
        self.same_objects = Identities(state.slots, containers, state.modules).same
        self._counted = [tensor for tensor in state.tensors if not tensor.is_inference()]
        self._versions = list(map(version, self._counted))
        # Tensors made in inference mode count no changes, which leaves comparing them.
        self._uncounted = [(t, t.clone()) for t in state.tensors if values and t.is_inference()]
        # `.to()` swaps a parameter's memory under it. Holding the old keeps its address from reuse.
        self._dense = [tensor for tensor in state.tensors if has_storage(tensor)]
        self._memory = [tensor.untyped_storage() for tensor in self._dense]
        self._addresses = list(map(Tensor.data_ptr, self._dense))
        self.storages = frozenset(storage.data_ptr() for storage in self._memory)
        self._stepped = False
        _watches().add(self)

    def same_memory(self) -> bool:
        return list(map(Tensor.data_ptr, self._dense)) == self._addresses

    def same_values(self) -> bool:
        return (
            list(map(version, self._counted)) == self._versions
            and not self._stepped
            and all(starmap(same_data, self._uncounted))
        )

    def note_step(self, stepped: set[int]) -> None:
        self._stepped |= not stepped.isdisjoint(map(id, self._counted))


def outline(state: CapturedState) -> list[tuple[str, Any]]:
    """Equal for two states that differ at most in which tensors they hold."""
    return [
        (path, _signature(value, state) if first is None else first)
        for value, path, _, first in state.nodes
    ]


def _signature(value: Any, state: CapturedState) -> Any:
    kind = type(value)
    if kind in SCALARS:
        return repr(value)
    if issubclass(kind, Tensor) and not is_lazy(value):
        strides = value.stride() if value.layout == torch.strided else value.layout
        return kind, value.dtype, value.device, value.shape, strides
    if id(value) in state.opaque or issubclass(kind, type):
        return kind, id(value)
    if kind is BuiltinMethodType:
        return kind, value.__name__
    return kind, kind is FunctionType and value.__code__


@functools.cache
def _watches() -> weakref.WeakSet[Watch]:
    """Fused optimisers, and those that write through `.data`, leave no mark on a parameter."""
    watches: weakref.WeakSet[Watch] = weakref.WeakSet()

    def after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if watches:
            stepped = {id(p) for group in optimizer.param_groups for p in group["params"]}
            for reference in watches.data.copy():  # type: ignore[attr-defined]
                if watch := reference():
                    watch.note_step(stepped)

    register_optimizer_step_post_hook(torch.compiler.disable(after_step))
    return watches


def has_storage(tensor: Tensor) -> bool:
    plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return plain and tensor.layout == torch.strided


def same_data(tensor: Tensor, before: Tensor) -> bool:
    if tensor.shape != before.shape or tensor.dtype != before.dtype:
        return False
    new, old = tensor.to_dense(), before.to_dense()
    return torch.equal(new, old) or bool(((new == old) | (new.isnan() & old.isnan())).all())
