"""Copying a function and the objects within its reach, with other tensors in their places."""

import copy
import functools
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from toolkit.base.errors import UsageError, summarise
from toolkit.cases.snapshot import Function
from toolkit.deploy import places
from toolkit.deploy.reach import CapturedState

_DERIVING = (BasePruningMethod, SpectralNorm, WeightNorm)


def replicate(
    function: Callable[..., Any], reach: CapturedState, weights: list[Tensor]
) -> Function:
    """`deepcopy`, taught to take these weights and to reach into closures and globals."""
    if any(isinstance(module, torch.jit.ScriptModule) for module in reach.modules):
        raise UsageError(
            "A TorchScript module cannot be cast or exported: pass the module it was made from."
        )
    # A copied `GraphModule` takes its graph over, so that one cannot be shared.
    memo = {id(item): item for item in reach.opaque if not isinstance(item, torch.fx.Graph)}
    memo |= {id(old): new for old, new in zip(reach.tensors, weights, strict=True)}
    memo |= {id(m): getattr(memo[id(m.__self__)], m.__name__) for m in reach.tensor_methods}
    for old in reach.functions:
        cells = tuple(CellType() for _ in old.__closure__ or ())
        scope = old.__globals__
        if not places.is_installed(old.__code__.co_filename):
            # Given a `__name__`, Dynamo would look the globals up in the module of that name.
            scope = {name: value for name, value in scope.items() if name != "__name__"}
        memo[id(old)] = FunctionType(old.__code__, scope, old.__name__, old.__defaults__, cells)
    try:
        for old in reach.functions:
            _fill(memo[id(old)], old, lambda value: copy.deepcopy(value, memo))
        twin = copy.deepcopy(function, memo)
    except Exception as error:
        raise UsageError(
            f"The model cannot be copied ({summarise(error)}): drop what copy.deepcopy refuses "
            "from it, or use inductor without a precision."
        ) from error
    captured = _outermost(CapturedState(twin))
    owner = getattr(twin, "__self__", None)
    if isinstance(owner, nn.Module) and twin.__name__ == "forward":
        hooks = [hook for hook in owner._forward_pre_hooks.values() if isinstance(hook, _DERIVING)]
        if hooks:
            return Function(functools.partial(_deriving_weights, hooks, twin), captured)
    return Function(twin, captured)


def _deriving_weights(hooks: list[Any], forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The decorated module's hooks run on the original, so its copy would keep an old weight."""
    for hook in hooks:
        hook(forward.__self__, args)
    return forward(*args, **kwargs)


def _fill(new: FunctionType, old: FunctionType, copied: Callable[[Any], Any]) -> None:
    vars(new).update(vars(old))
    new.__kwdefaults__, new.__module__ = old.__kwdefaults__, old.__module__
    for cell, original in zip(new.__closure__ or (), old.__closure__ or (), strict=True):
        cell.cell_contents = copied(places.Cell(original)[""])
    if new.__globals__ is not old.__globals__:
        new.__defaults__, new.__kwdefaults__ = copied((old.__defaults__, old.__kwdefaults__))
        for name in new.__globals__.keys() & places.globals_read(old.__code__):
            new.__globals__[name] = copied(old.__globals__[name])


def _outermost(reach: CapturedState) -> list[Any]:
    """The modules and parameters that no other module holds, for an exporter to find."""
    held = {id(item) for m in reach.modules for item in (*m.children(), *m.parameters(False))}
    parameters = [tensor for tensor in reach.tensors if isinstance(tensor, nn.Parameter)]
    return [item for item in (*reach.modules, *parameters) if id(item) not in held]
