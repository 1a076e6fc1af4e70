"""Copying a model with other tensors in the places of its weights.

Unlike `module.to(dtype)`, this reaches plain attributes, closures and globals, and it keeps tied
weights tied. Sweeps, `tk.inference` and `repair` all copy with it.
"""

import copy
import functools
import types
from collections import defaultdict
from collections.abc import Callable, Iterable
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
)
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from toolkit.base.errors import UsageError, summarise
from toolkit.model import places
from toolkit.model.code import globals_read
from toolkit.model.origins import is_found_by_name, is_importable, is_installed, is_installed_file
from toolkit.model.state import CapturedState, Transparent

_DERIVING_HOOKS = (BasePruningMethod, SpectralNorm, WeightNorm)
_MADE_WITH_A_CLASS = ("__dict__", "__weakref__", "__slots__", "__module__", "_abc_impl")


class Function(nn.Module):
    """A function as a module, whose parameters are those that the function refers to."""

    def __init__(self, function: Callable[..., Any], captured: list[Any]) -> None:
        super().__init__()
        self.function = function
        for index, item in enumerate(captured):
            setattr(self, f"captured{index}", item)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class Copier:
    """Makes copies of a model. Any further roots of the state, such as a loss, come along.

    A copy has its own objects and closures. It shares opaque values, and the functions, globals
    and classes that lead to no weight. It also shares a class that can be imported, so tensors
    that only the methods of such a class refer to are not weights. With `same_classes` it shares
    every class, so that `torch.save` can still find them.
    """

    def __init__(self, state: CapturedState, same_classes: bool = False) -> None:
        self._state, self._same_classes = state, same_classes
        self._holders = self._find_holders()
        self._private: dict[int, Any] = {}
        self._add_private(state.roots[:1])
        self._in_model = set(self._private)
        self._add_private(state.roots[1:])
        self.model = state.roots[0]
        self.tensors = [tensor for tensor in state.tensors if id(tensor) in self._private]
        """The weights, which each copy replaces."""
        self.modules = [module for module in state.modules if id(module) in self._private]

    def in_model(self, value: Any) -> bool:
        """Whether the first root holds the value."""
        return id(value) in self._in_model

    def instances(self, kind: type) -> list[Any]:
        return [value for value in self._private.values() if issubclass(type(value), kind)]

    def copy(self, weights: list[Tensor], *others: Any) -> tuple[nn.Module, list[Any]]:
        """Return the model as a module, and what the copy has in place of each of `others`."""
        if any(isinstance(module, torch.jit.ScriptModule) for module in self.modules):
            raise UsageError(
                "A TorchScript module cannot be cast or exported: pass the module it was made from."
            )
        try:
            memo = self._prepare_memo(weights)
            model, *twins = copy.deepcopy([self.model, *others], memo)
        except Exception as error:
            raise UsageError(
                f"The model cannot be copied ({summarise(error)}): drop what copy.deepcopy "
                "refuses from it, or create that inside forward."
            ) from error
        if isinstance(model, nn.Module):
            return model, twins
        owned = filter(self.in_model, (*self.modules, *self.tensors))
        captured = _outermost([memo[id(item)] for item in owned if id(item) in memo])
        return Function(_with_derived_weights(model), captured), twins

    def _find_holders(self) -> set[int]:
        """The `id` of every value that leads to a weight or a module."""
        holders = defaultdict(list)
        for value, _, _, first in self._state.nodes:
            if first is None and not self._is_shared_class(value):
                for item in self._state.held.get(id(value), ()):
                    holders[id(item)].append(id(value))
        waiting = [id(item) for item in (*self._state.tensors, *self._state.modules)]
        found = set(waiting)
        while waiting:
            more = set(holders[waiting.pop()]) - found
            found |= more
            waiting += more
        return found

    def _is_shared_class(self, value: Any) -> bool:
        if not issubclass(type(value), type):
            return False
        named = is_found_by_name(value) and is_importable(value.__module__)
        return self._same_classes or named or is_installed(str(value.__module__))

    def _add_private(self, roots: Iterable[Any]) -> None:
        waiting = list(roots)
        while waiting:
            value = waiting.pop()
            if id(value) not in self._private and not self._is_shared(value):
                self._private[id(value)] = value
                waiting += self._copied_with(value)

    def _is_shared(self, value: Any) -> bool:
        if id(value) in self._holders:
            return False
        if issubclass(type(value), FunctionType | Transparent):
            return is_found_by_name(value)
        return issubclass(type(value), type) or id(value) in self._state.opaque

    def _copied_with(self, value: Any) -> list[Any]:
        held = self._state.held.get(id(value), [])
        if type(value) is MethodType and _is_declared(value):
            return [value.__self__]  # Its function is copied if its class is.
        if issubclass(type(value), type | FunctionType):
            cells = getattr(value, "__closure__", None) or ()
            closed_over = {id(places.Cell(cell)[""]) for cell in cells}
            return [item for item in held if id(item) in closed_over or id(item) in self._holders]
        return held

    def _prepare_memo(self, weights: list[Tensor]) -> dict[int, Any]:
        """Tell `deepcopy` what to share, and give it the copies that it cannot make itself."""
        shared = (node.value for node in self._state.nodes if id(node.value) not in self._private)
        # A copied `GraphModule` takes its graph over, so a graph cannot be shared.
        memo = _Memo(self.instances(MethodType))
        for item in (*shared, *self._state.opaque.values()):
            if id(item) not in self._private and not isinstance(item, torch.fx.Graph):
                memo[id(item)] = item
        memo |= {id(old): new for old, new in zip(self.tensors, weights, strict=True)}
        for method in self.instances(BuiltinMethodType):
            memo[id(method)] = getattr(memo[id(method.__self__)], method.__name__)
        # Functions and classes may refer to each other, so all are made before any is filled.
        classes = sorted(self.instances(type), key=lambda kind: len(kind.__mro__))
        # `__init__` is never followed, but `super()` in it must find the new class.
        starters = [vars(kind).get("__init__") for kind in classes]
        functions = [
            *self.instances(FunctionType),
            *(f for f in starters if type(f) is FunctionType),
        ]
        memo |= {id(function): _empty_function(function) for function in functions}
        for kind in classes:
            memo[id(kind)] = _empty_class(kind, [memo.get(id(b), b) for b in kind.__bases__])
        # `deepcopy` refuses a read-only view, and empties a dict that is its own `__dict__`.
        mappings: list[tuple[Any, Any]] = [(view, {}) for view in self.instances(MappingProxyType)]
        memo |= {id(view): MappingProxyType(items) for view, items in mappings}
        for old in self.instances(dict):
            if type(old).__dictoffset__ and vars(old) is old:
                memo[id(old)] = new = dict.__new__(type(old))
                object.__setattr__(new, "__dict__", new)
                mappings.append((old, new))

        def copied(value: Any) -> Any:
            if id(value) not in self._private:
                return memo.get(id(value), value)
            if isinstance(value, staticmethod | classmethod):
                return type(value)(copied(value.__func__))
            if isinstance(value, property):
                return value.getter(copied(value.fget))
            return copy.deepcopy(value, memo)

        for old, new in mappings:
            dict.update(new, {key: copied(value) for key, value in old.items()})
        for function in functions:
            _fill_function(memo[id(function)], function, copied)
        for kind in classes:
            for name, value in vars(kind).items():
                if name not in _MADE_WITH_A_CLASS and not isinstance(value, MemberDescriptorType):
                    setattr(memo[id(kind)], name, copied(value))
        return memo


class _Memo(dict[int, Any]):
    """`deepcopy` binds a method's old function to the new object, even if there is a new one."""

    def __init__(self, methods: list[MethodType]) -> None:
        self._methods = {id(method): method for method in methods}

    def get(self, key: int, default: Any = None) -> Any:
        if (method := self._methods.get(key)) is None:
            return super().get(key, default)
        function = super().get(id(method.__func__), method.__func__)
        return MethodType(function, copy.deepcopy(method.__self__, self))


def _is_declared(method: MethodType) -> bool:
    """Whether the method comes from its object's class, and was not bound by hand."""
    owner = method.__self__
    classes = (owner if isinstance(owner, type) else type(owner)).__mro__
    declared = (vars(kind).get(getattr(method, "__name__", "")) for kind in classes)
    return any(method.__func__ in (item, getattr(item, "__wrapped__", None)) for item in declared)


def with_data(tensor: Tensor, data: Tensor) -> Tensor:
    """Return `data` as a parameter if `tensor` is one."""
    return nn.Parameter(data, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else data


def _empty_function(old: FunctionType) -> FunctionType:
    scope = old.__globals__
    if not is_installed_file(old.__code__.co_filename):
        # Given a `__name__`, Dynamo would look the globals up in the module of that name.
        scope = {name: value for name, value in scope.items() if name != "__name__"}
    cells = tuple(CellType() for _ in old.__closure__ or ())
    return FunctionType(old.__code__, scope, old.__name__, None, cells)


def _fill_function(new: FunctionType, old: FunctionType, copied: Callable[[Any], Any]) -> None:
    vars(new).update({name: copied(value) for name, value in vars(old).items()})
    new.__defaults__, new.__kwdefaults__ = copied(old.__defaults__), copied(old.__kwdefaults__)
    new.__module__, new.__qualname__ = old.__module__, old.__qualname__
    for cell, original in zip(new.__closure__ or (), old.__closure__ or (), strict=True):
        if (value := places.Cell(original)[""]) is not places.UNSET:
            cell.cell_contents = copied(value)
    if new.__globals__ is not old.__globals__:
        for name in new.__globals__.keys() & globals_read(old.__code__):
            new.__globals__[name] = copied(old.__globals__[name])


def _empty_class(old: type, bases: list[type]) -> type:
    names = ("__module__", "__slots__", "__orig_bases__")
    start = {name: vars(old)[name] for name in names if name in vars(old)}
    start["__qualname__"] = old.__qualname__
    options = {"metaclass": type(old)}
    return types.new_class(old.__name__, tuple(bases), options, lambda body: body.update(start))


def _outermost(items: list[Any]) -> list[Any]:
    """The modules and parameters that no other module holds, for an exporter to find."""
    modules = [item for item in items if isinstance(item, nn.Module)]
    held = {id(item) for m in modules for item in (*m.children(), *m.parameters(False))}
    return [i for i in items if isinstance(i, nn.Module | nn.Parameter) and id(i) not in held]


def _with_derived_weights(function: Any) -> Any:
    """A bound `forward` skips its module's hooks, so its copy would keep an old pruned weight."""
    owner = getattr(function, "__self__", None)
    if not isinstance(owner, nn.Module) or function.__name__ != "forward":
        return function
    hooks = [h for h in owner._forward_pre_hooks.values() if isinstance(h, _DERIVING_HOOKS)]
    return functools.partial(_call_after_hooks, hooks, function) if hooks else function


def _call_after_hooks(hooks: list[Any], forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    for hook in hooks:
        hook(forward.__self__, args)
    return forward(*args, **kwargs)
