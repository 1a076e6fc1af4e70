"""The callable that stands in for a function: how it binds, copies, pickles and is bypassed.

After `copy.copy` of a decorated module, calls go to the original.
"""

import copy
import functools
import os
import sys
from collections.abc import Callable
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch

from toolkit.base.errors import UsageError
from toolkit.base.home import IN_WORKER
from toolkit.deploy import internals
from toolkit.deploy.dispatcher import Dispatcher, this_thread
from toolkit.deploy.settings import InferenceSettings
from toolkit.model.state import INSTANCE_WRAPPERS, Transparent

# A sweep names the backend itself, and its eager rows and reference must be plain PyTorch.
_IN_SWEEP = IN_WORKER in os.environ


class Wrapper(Transparent):
    def __init__(self, function: Callable[..., Any], settings: InferenceSettings) -> None:
        functools.update_wrapper(self, function, updated=())
        self.dispatcher = Dispatcher(function, settings)
        self.active = True
        self._in_class = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_bypassed():
            return self.__wrapped__(*args, **kwargs)
        if self._in_class and args:  # Called as `Base.forward(self, x)`.
            return self.__get__(args[0])(*args[1:], **kwargs)
        return self.dispatcher.call(args, kwargs)

    def _is_bypassed(self) -> bool:
        """Inside another decorated call or a tracer, the outer one compiles the plain function."""
        return (
            torch.compiler.is_dynamo_compiling()
            or this_thread.runs_plainly
            or internals.is_being_recorded()
            or _IN_SWEEP
            or not self.active
        )

    def __set_name__(self, owner: type, name: str) -> None:
        self._in_class = isinstance(self.__wrapped__, FunctionType)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """A method decorated in a class body has one wrapper, and so one state, per instance."""
        function = self.__wrapped__
        if instance is None or not isinstance(function, FunctionType):
            return self
        if self._is_bypassed():
            return function.__get__(instance)
        if isinstance(instance, type):  # Under `classmethod`.
            return MethodType(self, instance)
        if not hasattr(instance, "__dict__"):
            raise UsageError(
                f"{type(instance).__name__} has no __dict__ to keep compiled methods in: add "
                "'__dict__' to its __slots__."
            )
        # Not under the method's own name, where it would hide a subclass's override.
        own, key = vars(instance).setdefault(INSTANCE_WRAPPERS, {}), _full_name(function)
        found = own.get(key)
        if found is not None and found.__wrapped__ == function.__get__(instance):
            return found
        if any(_owner(wrapper.__wrapped__) is not instance for wrapper in own.values()):
            own = vars(instance)[INSTANCE_WRAPPERS] = {}  # A shallow copy shares the dict.
        own[key] = Wrapper(function.__get__(instance), self.dispatcher.settings)
        return own[key]

    @property
    def _orig_mod(self) -> Callable[..., Any]:
        """The name under which a `Case` finds the original of anything compiled."""
        return self.__wrapped__

    @property
    def __code__(self) -> CodeType:
        """`torch.export` reads this of a module's `forward`."""
        return self.__wrapped__.__code__

    def remove(self, owner: Any = None) -> None:
        """Free the artifacts, and put the original back where this wrapper was assigned."""
        self.active = False
        self.dispatcher.refresh()
        function = self.__wrapped__
        owner = _owner(function) if owner is None else owner
        attributes = getattr(owner, "__dict__", {})
        for name in [name for name, value in attributes.items() if value is self]:
            del attributes[name]
            found = getattr(owner, name, None)
            if (found.__wrapped__ if isinstance(found, Wrapper) else found) != function:
                attributes[name] = function

    def __repr__(self) -> str:
        return f"<inference of {self.dispatcher.name}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Wrapper":
        twin = memo[id(self)] = object.__new__(Wrapper)
        twin._start(copy.deepcopy(self.__wrapped__, memo), *self._definition())
        return twin

    def __reduce__(self) -> Any:
        function = self.__wrapped__
        if isinstance(function, FunctionType) and function.__module__ != "__main__":
            module = sys.modules.get(function.__module__)
            if getattr(module, function.__qualname__, None) is self:
                return function.__qualname__  # The function's own name now leads to this wrapper.
        return object.__new__, (Wrapper,), (_portable(function), *self._definition())

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        function, *definition = state
        if isinstance(function, tuple):
            kind, name, instance = function
            method = vars(kind)[name]
            function = MethodType(_plain(method), instance)
        self._start(function, *definition)

    def _definition(self) -> tuple[InferenceSettings, bool, bool]:
        """Return what a copy keeps. The copy compiles for itself, from its own weights."""
        return self.dispatcher.settings, self.active, self._in_class

    def _start(
        self, function: Any, settings: InferenceSettings, active: bool, in_class: bool
    ) -> None:
        Wrapper.__init__(self, function, settings)
        self.active, self._in_class = active, in_class


def wrappers_of(owner: Any) -> list[Wrapper]:
    """The wrappers in use on an object: assigned to it, or from its class's body."""
    assigned = [v for v in getattr(owner, "__dict__", {}).values() if isinstance(v, Wrapper)]
    declared = [v for kind in type(owner).__mro__ for v in vars(kind).values()]
    bound = [v.__get__(owner) for v in declared if isinstance(v, Wrapper)]
    found = dict.fromkeys(v for v in assigned + bound if isinstance(v, Wrapper))
    return [wrapper for wrapper in found if wrapper.active]


def _portable(function: Any) -> Any:
    """Pickle finds a bound method by asking its instance, which would answer with the wrapper."""
    if isinstance(function, MethodType):
        for kind in type(function.__self__).__mro__:
            for name, value in vars(kind).items():
                if _plain(value) is function.__func__:
                    return kind, name, function.__self__
    return function


def _plain(function: Any) -> Any:
    return function.__wrapped__ if isinstance(function, Wrapper) else function


def _owner(function: Any) -> Any:
    return function.__self__ if isinstance(function, MethodType) else None


def _full_name(function: FunctionType) -> str:
    return f"{function.__module__}.{function.__qualname__}:{function.__code__.co_firstlineno}"
