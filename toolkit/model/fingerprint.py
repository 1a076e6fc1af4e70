"""A content hash of a model and its inputs that does not depend on the process or the machine."""

import contextlib
import copyreg
import functools
import hashlib
import inspect
import json
import logging
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

# What every module holds for torch's own bookkeeping, apart from its contents.
_PLUMBING = frozenset(vars(nn.Module())) - {"_parameters", "_buffers", "_modules", "training"}
_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def fingerprint(value: Any) -> str:
    return _digest(_parts(value, {}))


def particulars(value: Any) -> str:
    """A hash of what `fingerprint` leaves out, which stored keys keep it from taking in.

    That is the layout of tensors, and whatever an object holds outside its `__dict__`.
    """
    seen, done, hashes = _reached(value), 0, []
    while fresh := list(seen.values())[done:]:
        done += len(fresh)
        hashes += [_digest(_parts(_left_out(item), seen)) for _, item in fresh]
    return _digest(hashes)


def arrays_in(value: Any) -> list[Any]:
    """Every tensor and NumPy array that `fingerprint` would read, without reading any."""
    return [item for _, item in _reached(value).values() if isinstance(item, Tensor | np.ndarray)]


def short_hash(*parts: Any) -> str:
    """Of plain data, for the key columns."""
    text = json.dumps(parts, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def _digest(parts: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            dense = part.detach().cpu().to_dense().resolve_conj().contiguous()
            part = dense.reshape(-1).view(torch.uint8).numpy().data if dense.numel() else b""
        elif isinstance(part, np.ndarray):
            part = repr(part.tobytes())
        digest.update(part.encode() + b"\0" if isinstance(part, str) else part)
    return digest.hexdigest()


def _reached(value: Any) -> dict[int, Any]:
    seen: dict[int, Any] = {}
    for _ in _parts(value, seen):
        pass
    return seen


def _left_out(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.layout == torch.strided and value.stride(), value.requires_grad
    if isinstance(value, property):
        return value.fget
    if isinstance(value, nn.Module):
        return [*value._backward_pre_hooks.values(), *value._backward_hooks.values()]
    if isinstance(value, type):
        # What `__init__` did is in the instance.
        special = (i for i in vars(value).items() if i[0].startswith("__") and i[0] != "__init__")
        return _is_library(value) or [item for item in special if inspect.isfunction(item[1])]
    kind = type(value)
    if kind in (dict, np.ndarray) or (kind.__dictoffset__ and not hasattr(kind, "__slots__")):
        return None
    with contextlib.suppress(Exception):  # What cannot be pickled reaches no worker either.
        reducer = copyreg.dispatch_table.get(kind)
        recipe = reducer(value) if reducer else value.__reduce_ex__(4)
        return [list(part) if isinstance(part, Iterator) else part for part in recipe]
    return None


def _parts(value: Any, seen: dict[int, Any]) -> Iterator[Any]:
    if value is None or isinstance(value, bool | int | float | complex | str | bytes | np.generic):
        yield repr(value)
    elif isinstance(value, list | tuple):
        yield f"sequence {len(value)}"
        for item in value:
            yield from _parts(item, seen)
    elif isinstance(value, set | frozenset):
        yield from sorted(map(fingerprint, value))
    elif id(value) in seen:
        yield f"again {seen[id(value)][0]}"
    else:
        seen[id(value)] = len(seen), value  # Holding the value keeps its id from being reused.
        if isinstance(value, Tensor):
            if not (value.is_nested or nn.parameter.is_lazy(value)):  # Those have no shape.
                yield from (f"{value.dtype} {tuple(value.shape)}", value)
        elif isinstance(value, np.ndarray):
            yield from ("sequence 3", repr(str(value.dtype)), *_parts(value.shape, seen), value)
        else:
            yield from _parts(_contents(value), seen)


def _contents(value: Any) -> Any:
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, logging.Logger):  # It leads to every other logger of the process.
        return value.name
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, FunctionType):
        return _function_contents(value)
    if isinstance(value, CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, type):
        if _is_library(value):
            return value.__qualname__
        own = [item for item in vars(value).items() if not item[0].startswith(("__", "_abc"))]
        return value.__name__, value.__bases__, own, vars(value).get("__call__")
    if isinstance(value, staticmethod | classmethod):
        return value.__func__
    if isinstance(value, nn.Module):
        hooks = [*value._forward_pre_hooks.values(), *value._forward_hooks.values()]
        return (
            type(value),
            hooks,
            [item for item in vars(value).items() if item[0] not in _PLUMBING],
        )
    if isinstance(value, torch.dtype):
        return str(value)
    if callable(value) and hasattr(value, "__wrapped__"):
        return type(value), value.__wrapped__
    if callable(value) and hasattr(value, "__name__"):
        return getattr(value, "__module__", ""), value.__name__
    return type(value), getattr(value, "__dict__", None)


def _function_contents(function: FunctionType) -> Any:
    try:
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # A variable that the enclosing function has yet to set.
        cells = []
    if _is_library(function):
        return function.__qualname__, cells
    used = [function.__globals__.get(name) for name in global_names(function.__code__)]
    return function.__code__, function.__defaults__, function.__kwdefaults__, cells, used


def global_names(code: CodeType) -> list[str]:
    nested = (global_names(inner) for inner in code.co_consts if inspect.iscode(inner))
    return [*code.co_names, *(name for names in nested for name in names)]


def _is_library(value: type | FunctionType) -> bool:
    """Installed code is known by name, so that a key survives the upgrade under test."""
    return is_installed(value.__module__ or "")


def is_installed(module: str) -> bool:
    if module.partition(".")[0] in ("toolkit", "torch", *sys.stdlib_module_names):
        return True
    return (getattr(sys.modules.get(module), "__file__", None) or "").startswith(_LIBRARY_FOLDERS)
