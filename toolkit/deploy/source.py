"""What a backend gets to compile: the user's own function, or a replica in another precision."""

from collections.abc import Callable
from itertools import zip_longest
from operator import is_
from typing import Any

from torch import Tensor, nn

from toolkit.base.errors import UsageError
from toolkit.base.precisions import Precision
from toolkit.deploy.identity import Identities
from toolkit.deploy.internals import has_several_users
from toolkit.deploy.watch import Watch, has_storage, outline
from toolkit.model import trees
from toolkit.model.copying import Copier, Function
from toolkit.model.state import CONTENTS, MOST_FUNCTIONS, CapturedState
from toolkit.precision.cast import Weight, stored_dtype
from toolkit.precision.recipes import changes_model, prepare, recipe_for, weights_of


class Original:
    """The function itself, for a backend that follows Python and weights that need no cast."""

    def __init__(self, function: Callable[..., Any], precision: Precision | None) -> None:
        self.function, self._precision = function, precision
        self.module = Function(function, [])
        self._capture()

    def is_current(self) -> bool:
        return self._unguarded.same() and (self._precision is None or self.watch.same_memory())

    def update(self) -> str:
        """Follow a change. If the artifacts cannot, say what changed."""
        hooks = self.watch.state.hooks
        self._capture()
        if self.watch.state.hooks != hooks:
            return "a hook"
        return "a weight's dtype" if needs_casts(self.watch.state, self._precision) else ""

    def holds(self, result: Tensor) -> bool:
        """Whether a result shares memory with a weight."""
        storage = result.untyped_storage()
        if not has_several_users(storage):
            return id(result) in self._tensors
        if not (self.watch.same_objects() and self.watch.same_memory()):
            self._capture()
        return storage.data_ptr() in self.watch.storages

    def _capture(self) -> None:
        """Watch only what the backend leaves to us: hooks, casts, and which tensors are weights."""
        # A hook that records would otherwise look like a change on every call.
        state = CapturedState(self.function, into_hooks=False)
        self.watch, self._tensors = Watch(state, values=False), set(map(id, state.tensors))
        owners = [vars(module) for module in state.modules]
        left = {id(owner) for owner in owners}
        left |= {id(o[name]) for o in owners for name in CONTENTS if o.get(name) == {}}
        if self._precision is None:  # A result that is a parameter shows it by its type.
            left |= {id(owner["_parameters"]) for owner in owners}
        self._unguarded = Identities(
            [s for s in state.slots if id(s.container) not in left or _holds_a_buffer(s.value)],
            [container for container, _ in state.containers if id(container) not in left],
            state.modules,
        )


def _holds_a_buffer(value: Any) -> bool:
    return any(not isinstance(tensor, nn.Parameter) for tensor in trees.flatten(value)[0])


class Replica:
    """A copy of the function's objects. It shares each weight's memory unless that is cast."""

    def __init__(
        self, function: Callable[..., Any], precision: Precision | None, live_weights: bool
    ) -> None:
        self._function, self._precision, self._live = function, precision, live_weights
        self._take(CapturedState(function))
        copy = prepare(self._copier, precision, self._converted())
        self.module, self.weights = copy.model, copy.weights
        self.function = copy.model.function if isinstance(copy.model, Function) else copy.model
        self._storages = self._all_storages()

    def is_current(self) -> bool:
        watch = self.watch
        return watch.same_objects() and watch.same_memory() and watch.same_values()

    def update(self) -> str:
        """Follow a change. If the artifacts cannot, say what changed."""
        before, now = self.watch, CapturedState(self._function)
        for old, new in zip_longest(self._outline, outline(now)):
            if old != new:
                return (new or old)[0] or "the function"
        if now.hooks != before.state.hooks:
            return "a hook"
        same_tensors = all(map(is_, now.tensors, before.state.tensors))
        same_weights = same_tensors and before.same_memory() and before.same_values()
        if not (same_weights or self._live):
            return "a weight"
        self._take(now)
        if not same_weights:
            for weight, converted in zip(self.weights, self._converted(), strict=True):
                weight.data = converted
            self._storages = self._all_storages()
        return ""

    def holds(self, result: Tensor) -> bool:
        """Whether a result shares memory with a weight."""
        return result.untyped_storage().data_ptr() in self._storages

    def write_back(self, changed: list[int]) -> None:
        """Give the user's buffers what a call did to their copies."""
        for index in changed:
            self._copier.tensors[index].copy_(self.weights[index])

    def _take(self, state: CapturedState) -> None:
        if state.unfollowed:
            raise UsageError(
                f"The model may run more than {MOST_FUNCTIONS:,} of your own functions, so a "
                f"change to what {state.unfollowed} reads could not be seen: decorate a smaller "
                "part of it, or install its package without --editable."
            )
        self.watch, self._outline = Watch(state), outline(state)
        self._copier = Copier(state, same_classes=self._precision is None)

    def _converted(self) -> list[Tensor]:
        return [self._convert(weight) for weight in weights_of(self._copier)]

    def _convert(self, weight: Weight) -> Tensor:
        tensor, dtype = weight.tensor, weight.tensor.dtype
        if self._precision:
            dtype = stored_dtype(dtype, recipe_for(self._precision).storage(weight))
        values = tensor if dtype == tensor.dtype else weight.original
        return values.detach().to(dtype, copy=tensor.is_inference())

    def _all_storages(self) -> frozenset[int]:
        own = (w.untyped_storage().data_ptr() for w in self.weights if has_storage(w))
        return self.watch.storages.union(own)


def needs_casts(state: CapturedState, precision: Precision | None) -> bool:
    return precision is not None and changes_model(Copier(state), precision)
