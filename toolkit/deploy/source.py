"""What a backend gets to compile: the user's own function, or a replica in another precision."""

from collections.abc import Callable
from itertools import zip_longest
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from toolkit.base.precisions import Precision
from toolkit.cases.snapshot import Function, is_norm
from toolkit.deploy.identity import Identities
from toolkit.deploy.internals import has_several_users
from toolkit.deploy.reach import CONTENTS, CapturedState
from toolkit.deploy.replication import replicate
from toolkit.deploy.watch import Watch, has_storage
from toolkit.model import trees
from toolkit.precision.arithmetic import dtype_of
from toolkit.precision.mixed import Scheme


class Original:
    """The function itself, for a backend that follows Python and weights that need no cast."""

    def __init__(self, function: Callable[..., Any], precision: Precision | None) -> None:
        self._function, self._precision = function, precision
        self.module = Function(function, [])
        self._look()

    def is_current(self) -> bool:
        return self._unguarded.same() and (self._precision is None or self.watch.same_memory())

    def catch_up(self) -> str:
        """Follow a change. If the artifacts cannot, say what changed."""
        hooks = self.watch.reach.hooks
        self._look()
        if self.watch.reach.hooks != hooks:
            return "a hook"
        return "a weight's dtype" if needs_casts(self.watch.reach, self._precision) else ""

    def holds(self, result: Tensor) -> bool:
        """Whether a result shares memory with a weight."""
        storage = result.untyped_storage()
        if not has_several_users(storage):
            return id(result) in self._tensors
        if not (self.watch.same_objects() and self.watch.same_memory()):
            self._look()
        return storage.data_ptr() in self.watch.storages

    def _look(self) -> None:
        """Watch only what the backend leaves to us: hooks, casts, and which tensors are weights."""
        # A hook that records would otherwise look like a change on every call.
        reach = CapturedState(self._function, into_hooks=False)
        self.watch, self._tensors = Watch(reach, values=False), set(map(id, reach.tensors))
        owners = [vars(module) for module in reach.modules]
        left = {id(owner) for owner in owners}
        left |= {id(o[name]) for o in owners for name in CONTENTS if o.get(name) == {}}
        if self._precision is None:  # A result that is a parameter shows it by its type.
            left |= {id(owner["_parameters"]) for owner in owners}
        self._unguarded = Identities(
            [s for s in reach.slots if id(s.container) not in left or _holds_a_buffer(s.value)],
            [container for container, _ in reach.containers if id(container) not in left],
            reach.modules,
        )


def _holds_a_buffer(value: Any) -> bool:
    return any(not isinstance(tensor, nn.Parameter) for tensor in trees.flatten(value)[0])


class Replica:
    """A copy of the function's objects. It shares each weight's memory unless that is cast."""

    def __init__(
        self, function: Callable[..., Any], precision: Precision | None, live_weights: bool
    ) -> None:
        self._function, self._precision, self._live = function, precision, live_weights
        self.watch = Watch(reach := CapturedState(function))
        self.weights = [
            nn.Parameter(weight, old.requires_grad) if isinstance(old, nn.Parameter) else weight
            for old, weight in zip(reach.tensors, self._converted(), strict=True)
        ]
        self.module = replicate(function, reach, self.weights)
        if precision and _schemes(reach):
            for scheme in _schemes(CapturedState(self.module.function)):
                scheme.use(precision if precision.is_16_bit else None)
        self._storages = self._all_storages()

    def is_current(self) -> bool:
        watch = self.watch
        return watch.same_objects() and watch.same_memory() and watch.same_values()

    def catch_up(self) -> str:
        """Follow a change. If the artifacts cannot, say what changed."""
        before, now = self.watch, CapturedState(self._function)
        for old, new in zip_longest(before.reach.outline, now.outline):
            if old != new:
                return (new or old)[0] or "the function"
        if now.hooks != before.reach.hooks:
            return "a hook"
        same_tensors = all(map(is_, now.tensors, before.reach.tensors))
        same_weights = same_tensors and before.same_memory() and before.same_values()
        if not (same_weights or self._live):
            return "a weight"
        self.watch = Watch(now)
        if not same_weights:
            for weight, converted in zip(self.weights, self._converted(), strict=True):
                weight.data = converted
            self._storages = self._all_storages()
        return ""

    def holds(self, result: Tensor) -> bool:
        """Whether a result shares memory with a weight."""
        return result.untyped_storage().data_ptr() in self._storages

    def hand_back(self, changed: list[int]) -> None:
        """Give the user's buffers what a call did to their copies."""
        for index in changed:
            self.watch.reach.tensors[index].copy_(self.weights[index])

    def _converted(self) -> list[Tensor]:
        reach = self.watch.reach
        recast = _recast(reach, self._precision)
        unrounded = {key: t for s in recast for key, t in s.originals.unrounded().items()}
        return [
            unrounded.get(id(tensor), tensor).detach().to(dtype, copy=tensor.is_inference())
            for tensor, dtype in zip(reach.tensors, _dtypes(reach, self._precision), strict=True)
        ]

    def _all_storages(self) -> frozenset[int]:
        own = (w.untyped_storage().data_ptr() for w in self.weights if has_storage(w))
        return self.watch.storages.union(own)


def needs_casts(reach: CapturedState, precision: Precision | None) -> bool:
    as_they_are = [tensor.dtype for tensor in reach.tensors]
    return _dtypes(reach, precision) != as_they_are or bool(_recast(reach, precision))


def _schemes(reach: CapturedState) -> set[Scheme]:
    return {slot.value for slot in reach.slots if isinstance(slot.value, Scheme)}


def _recast(reach: CapturedState, precision: Precision | None) -> list[Scheme]:
    """Those of mixed-precision models that were made for another precision."""
    return [s for s in _schemes(reach) if s.precision_name != precision.name] if precision else []


def held_as(dtype: torch.dtype, name: str) -> torch.dtype:
    """What a tensor's dtype becomes in a precision that stores floats as `name`."""
    if dtype.is_complex:
        return torch.complex128 if name == "float64" else torch.complex64
    return dtype_of(name) if dtype.is_floating_point else dtype


def _dtypes(reach: CapturedState, precision: Precision | None) -> list[torch.dtype]:
    if precision is None:
        return [tensor.dtype for tensor in reach.tensors]
    norms = filter(is_norm, reach.modules)
    wide = {id(t) for norm in norms for t in (*norm.parameters(False), *norm.buffers(False))}
    names = dict.fromkeys(wide, precision.master)
    if precision.is_16_bit:
        names |= {key: "float32" for scheme in _schemes(reach) for key in scheme.originals.kept()}
    return [held_as(t.dtype, names.get(id(t), precision.storage)) for t in reach.tensors]
