"""`inference`: putting a wrapper on a target, and finding it there again."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast, overload

import torch
from torch import nn
from torch.export import ExportedProgram

from toolkit.backends.contract import Backend
from toolkit.base.errors import UsageError
from toolkit.deploy.settings import InferenceSettings
from toolkit.deploy.wrapper import Wrapper, wrappers_of
from toolkit.model.exported import is_exported, plain_module
from toolkit.model.onnx_graph import OnnxGraph
from toolkit.model.shapes import ShapeRange

Target = TypeVar("Target", bound=Callable[..., Any])
_NO_TARGET: Any = object()


class _Inference:
    """Compile a module, function or method on its first call, and run it without gradients.

        model = tk.inference(model, backend="onnxruntime")

        @tk.inference(backend="inductor:mode=max-autotune", precision="fp16")
        def embed(x): ...

    A module is changed in place and returned; anything else gives a wrapper. `backend` defaults
    to the best one here and `precision` to the dtypes as they are. `dynamic` gives inputs shape
    ranges by name, as for a `Case`. With `frozen`, calls do not check whether the model has
    changed, so call `refresh` after a change. In `int8` and `fp8`, `calibration` sets the ranges:
    it is an iterable of batches, or the `Case` that was swept. Other keywords are the backend's
    options.
    """

    @overload
    def __call__(
        self,
        target: Target,
        *,
        backend: str | Backend | None = None,
        precision: str | None = None,
        dynamic: Mapping[str, ShapeRange] | None = None,
        frozen: bool = False,
        **options: Any,
    ) -> Target: ...

    @overload
    def __call__(
        self,
        *,
        backend: str | Backend | None = None,
        precision: str | None = None,
        dynamic: Mapping[str, ShapeRange] | None = None,
        frozen: bool = False,
        **options: Any,
    ) -> Callable[[Target], Target]: ...

    def __call__(
        self,
        target: Any = _NO_TARGET,
        *,
        backend: str | Backend | None = None,
        precision: str | None = None,
        dynamic: Mapping[str, ShapeRange] | None = None,
        frozen: bool = False,
        **options: Any,
    ) -> Any:
        settings = InferenceSettings.of(backend, precision, dynamic, frozen, options)
        if target is _NO_TARGET:
            return functools.partial(_apply, settings)
        return _apply(settings, target)

    @staticmethod
    def undo(target: Target) -> Target:
        """Go back to plain PyTorch, and return the module or the original function."""
        if isinstance(target, Wrapper):
            target.remove()
            return cast(Target, target.__wrapped__)
        for wrapper in wrappers_of(target):
            wrapper.remove(target)
        return target

    @staticmethod
    def refresh(target: Callable[..., Any]) -> None:
        """Compile afresh on the next call: for changes that cannot be seen, as through `.data`."""
        for wrapper in _all_within(target):
            wrapper.dispatcher.refresh()

    @staticmethod
    def compiles(target: Callable[..., Any]) -> int:
        """How often the target, with its decorated submodules, has been compiled."""
        return sum(wrapper.dispatcher.compiles for wrapper in _all_within(target))


inference = _Inference()


def _apply(settings: InferenceSettings, target: Any) -> Any:
    if isinstance(target, ExportedProgram):
        target = plain_module(target.module())
    settings = settings.for_target(target)
    if isinstance(target, staticmethod | classmethod):
        return type(target)(_wrap(settings, target.__func__))
    if not callable(target) or isinstance(target, type):
        raise UsageError(
            f"inference takes a module instance, a function or a method, not {target!r}: write "
            "inference(Model(), backend=...), or decorate the class's forward."
        )
    if isinstance(target, torch.jit.ScriptModule | torch.ScriptMethod | torch.ScriptFunction):
        raise UsageError("TorchScript is compiled already: decorate what it was made from.")
    if isinstance(target, OnnxGraph):
        from toolkit.deploy.onnx_file import compiled_graph  # It imports onnx's converters.

        return compiled_graph(target, settings)
    if not isinstance(target, nn.Module):
        return _wrap(settings, target)
    if isinstance(target, nn.ModuleList | nn.ModuleDict) and "forward" not in vars(type(target)):
        raise UsageError(f"A {type(target).__name__} is never called: decorate its items.")
    current = target.forward
    if is_exported(target) and not isinstance(current, Wrapper):
        current = plain_module(target).forward  # What a sweep measures. It shares the weights.
    if (wrapper := _wrap(settings, current)) is not current:
        vars(target)["forward"] = wrapper
    return target


def _wrap(settings: InferenceSettings, function: Callable[..., Any]) -> Wrapper:
    if isinstance(function, Wrapper):
        if function.active and function.dispatcher.settings == settings:
            return function
        function = function.__wrapped__
    lazy = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
    if any(is_lazy(function) for is_lazy in lazy):
        raise UsageError("A generator or coroutine cannot be compiled: decorate what it calls.")
    return Wrapper(function, settings)


def _all_within(target: Any) -> list[Wrapper]:
    if isinstance(target, Wrapper):
        return [target]
    owners = target.modules() if isinstance(target, nn.Module) else [target]
    if wrappers := [wrapper for owner in owners for wrapper in wrappers_of(owner)]:
        return wrappers
    raise UsageError(
        f"This {type(target).__name__} is not decorated: pass what inference returned."
    )
