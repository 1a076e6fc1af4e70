"""Everything that a function's result may depend on, apart from its arguments."""

import argparse
import enum
import functools
import sys
from collections import deque
from collections.abc import Callable, Iterable
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from toolkit.deploy import places

INSTANCE_WRAPPERS = "_inference_wrappers"
"""The attribute in which an instance keeps the wrappers of its class's decorated methods."""

CONTENTS = ("_parameters", "_buffers", "_modules")
HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_PLUMBING = frozenset(vars(nn.Module())) - {"training"} | {INSTANCE_WRAPPERS}
_SCALARS = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device)


class Transparent:
    """Stands for the function that it wraps, and adds nothing that a result depends on."""

    __wrapped__: Callable[..., Any]


class Slot(NamedTuple):
    """`container[key]` was `value`."""

    container: Any
    key: Any
    value: Any
    path: str


class CapturedState:
    """Follows attributes, containers, closures and the globals of the user's own code."""

    def __init__(self, function: Callable[..., Any], into_hooks: bool = True) -> None:
        self.slots: list[Slot] = []
        self.containers: list[tuple[Any, str]] = []
        """Those that may grow or shrink, with their paths."""
        self.tensors: list[Tensor] = []
        self.paths: list[str] = []
        """Of the tensors."""
        self.modules: list[nn.Module] = []
        self.functions: list[FunctionType] = []
        self.tensor_methods: list[BuiltinMethodType] = []
        self.opaque: list[Any] = []
        self.hooks: list[Any] = []
        self.outline: list[Any] = []
        """Equal for two reaches that differ at most in which tensors they hold."""
        self._into_hooks = into_hooks
        self._owner = function.__self__ if isinstance(function, MethodType) else None
        self._is_forward = getattr(function, "__name__", "") == "forward"
        self._seen: dict[int, tuple[int, Any]] = {}
        self._queue: deque[tuple[Any, str]] = deque([(function, "")])
        while self._queue:
            self._visit(*self._queue.popleft())

    def _visit(self, value: Any, path: str) -> None:
        if type(value) in _SCALARS:
            self.outline.append((path, repr(value)))
        elif id(value) in self._seen:
            self.outline.append((path, self._seen[id(value)][0]))
        elif isinstance(value, Transparent):
            self._visit(value.__wrapped__, path)
        else:
            self._seen[id(value)] = len(self._seen), value  # Holding it keeps its id from reuse.
            self.outline.append((path, type(value), self._open(value, path)))

    def _open(self, value: Any, path: str) -> Any:
        """Queue what `value` holds, and return what else tells it from others of its type."""
        if isinstance(value, Tensor):
            self.tensors.append(value)
            self.paths.append(path)
            return _layout(value)
        if isinstance(value, nn.Module):
            self._open_module(value, path)
        elif isinstance(value, dict | list | deque | set):
            self._open_container(value, path)
        elif isinstance(value, tuple):
            self._queue.extend((item, f"{path}[{index}]") for index, item in enumerate(value))
        elif isinstance(value, MethodType):
            self._queue.extend([(value.__self__, path or "self"), (value.__func__, path)])
        elif isinstance(value, BuiltinMethodType) and isinstance(value.__self__, Tensor):
            self.tensor_methods.append(value)
            self._queue.append((value.__self__, path or "self"))
            return value.__name__
        elif isinstance(value, functools.partial):
            self._queue.extend((part, path) for part in (value.func, value.args, value.keywords))
        elif isinstance(value, FunctionType):
            self._open_function(value)
            return value.__code__
        elif isinstance(value, type):
            self._open_class(value)
            return id(value)
        elif _is_plain_object(value):
            self._open_object(value, path, skipped={INSTANCE_WRAPPERS})
        else:
            self.opaque.append(value)
            return id(value)
        return None

    def _follow(self, container: Any, keys: Iterable[Any], path: str) -> None:
        for key in keys:
            step = f"{path}.{key}".lstrip(".") if isinstance(key, str) else f"{path}[{key!r}]"
            self.slots.append(Slot(container, key, container[key], step))
            self._queue.append((container[key], step))

    def _open_container(self, container: Any, path: str) -> None:
        self.containers.append((container, path))
        if isinstance(container, set):
            self._follow(places.Members(container), container, path)
        else:
            keys = container if isinstance(container, dict) else range(len(container))
            self._follow(container, list(keys), path)

    def _open_object(self, value: Any, path: str, skipped: Any) -> None:
        if hasattr(value, "__dict__"):
            self.containers.append((vars(value), path))
            self._follow(vars(value), [key for key in vars(value) if key not in skipped], path)
        self._follow(places.Attributes(value), places.slot_names(type(value)), path)
        self._queue.append((type(value), type(value).__name__))

    def _open_module(self, module: nn.Module, path: str) -> None:
        self.modules.append(module)
        attributes = vars(module)
        if isinstance(module, torch.jit.ScriptModule):  # Its state is out of Python's sight.
            self.opaque.append(module)
            return
        # Pruning and the older weight norms work these out from parameters before each call.
        derived = {n.rpartition("_")[0] for n in module._parameters if n.endswith(("_orig", "_g"))}
        derived = {name for name in derived if isinstance(attributes.get(name), Tensor)}
        self.opaque += [attributes[name] for name in derived]
        self._open_object(module, path, skipped=_PLUMBING | derived)
        for name in CONTENTS + HOOKS:
            held = attributes[name]
            if name in HOOKS:
                if module is self._owner:  # Its own hooks run around the call, not inside it.
                    self.opaque += held.values()
                    if self._is_forward:
                        continue
                self.hooks += held.values()
            if held:
                self.slots.append(Slot(attributes, name, held, f"{path}.{name}"))
            if name in CONTENTS:
                self._open_container(held, path)
            elif self._into_hooks and module is not self._owner:
                self._open_container(held, f"{path}.{name}")
            else:
                self.containers.append((held, f"{path}.{name}"))

    def _open_function(self, function: FunctionType) -> None:
        self.functions.append(function)
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._follow(places.Cell(cell), [name], "")
        if places.is_installed(code.co_filename):
            return
        self._queue.extend([(function.__defaults__, "defaults"), (function.__kwdefaults__, "")])
        used = [name for name in places.globals_read(code) if name in function.__globals__]
        self._follow(function.__globals__, used, "")
        for name in used:  # As in `config.SCALE`.
            module = function.__globals__[name]
            if isinstance(module, ModuleType) and places.is_own_module(module):
                self._follow(vars(module), places.names_in(code, vars(module)), name)

    def _open_class(self, kind: type) -> None:
        if (
            places.is_own_module(sys.modules.get(kind.__module__))
            and type(kind) is not enum.EnumType
        ):
            names = [n for n in vars(kind) if not n.startswith(("__", "_abc")) or n == "__call__"]
            self._follow(places.Attributes(kind), names, kind.__name__)
            self._queue.extend((base, base.__name__) for base in kind.__bases__)
            for name in names:  # Static and class methods, and properties.
                inner = (getattr(vars(kind)[name], part, None) for part in ("__func__", "fget"))
                self._queue.extend((f, name) for f in inner if isinstance(f, FunctionType))


def _layout(tensor: Tensor) -> Any:
    if is_lazy(tensor):
        return None
    strides = tensor.stride() if tensor.layout == torch.strided else tensor.layout
    return tensor.dtype, tensor.device, tensor.shape, strides


def _is_plain_object(value: Any) -> bool:
    """A configuration or a pipeline, say, as opposed to a logger, a lock or an optimiser."""
    if isinstance(value, SimpleNamespace | argparse.Namespace):
        return True
    package = type(value).__module__.partition(".")[0]
    if package == "torch" or package in sys.stdlib_module_names - {"__main__"}:
        return False
    return type(value).__new__ is object.__new__
