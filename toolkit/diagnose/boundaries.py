"""Hooks that follow a run from module to module, under the names that the user gave them."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from toolkit.model import trees
from toolkit.model.code import globals_read
from toolkit.model.copying import Function
from toolkit.precision.mixed import Port

ROOT, INPUTS = "(root)", "(inputs)"


class CallHooks:
    """Adds permanent hooks to a private copy of a model. Subclasses are told of each call."""

    def __init__(self, model: nn.Module) -> None:
        self.running: list[str] = []
        self.modules = named_modules(model)
        self._ports: dict[str, tuple[str, ...]] = {}
        for name, module in self.modules.items():
            before, after = (functools.partial(f, name) for f in (self._before, self._after))
            module.register_forward_pre_hook(before, prepend=True, with_kwargs=True)
            module.register_forward_hook(after, with_kwargs=True, always_call=True)

    @property
    def current(self) -> str:
        """The module whose own code is running."""
        return self.running[-1] if self.running else INPUTS

    def by_port(self, name: str, args: Any, kwargs: Any) -> dict[Port, Any]:
        if name not in self._ports:
            self._ports[name] = positional_names(self.modules[name])
        names = self._ports[name]
        return {names[i] if i < len(names) else i: v for i, v in enumerate(args)} | kwargs

    def enter(self, name: str, args: Any, kwargs: Any) -> None:
        """Called before a module runs, while `current` is still its caller."""

    def leave(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        """Called after a module has run, when `current` is its caller again."""

    def _before(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        try:
            self.enter(name, args, kwargs)
        finally:
            self.running.append(name)

    def _after(self, name: str, module: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        self.running.pop()
        self.leave(name, args, kwargs, result)


def named_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Name a private copy's modules. One that a function uses gets its variable's name."""
    if isinstance(model, Function):
        variables = {id(value): name for name, value in _variables(model.function).items()}
        for old, module in list(model._modules.items()):
            if (new := variables.get(id(module))) and not hasattr(model, new):
                model._modules[new] = model._modules.pop(old)
    return {name or ROOT: module for name, module in model.named_modules()}


def parent_of(name: str) -> str | None:
    return None if name == ROOT else name.rpartition(".")[0] or ROOT


def lineage(name: str) -> list[str]:
    """Return the module's name and then its ancestors', up to the root."""
    return [name, *lineage(parent)] if (parent := parent_of(name)) else [name]


def positional_names(module: nn.Module) -> tuple[str, ...]:
    return trees.positional_names(module.function if isinstance(module, Function) else module)


def _variables(function: Callable[..., Any]) -> dict[str, Any]:
    if inspect.ismethod(function):
        return {"self": function.__self__}
    if not inspect.isfunction(function):
        return {}
    scope = function.__globals__
    used = {name: scope[name] for name in globals_read(function.__code__) if name in scope}
    return used | dict(inspect.getclosurevars(function).nonlocals)
