"""The bytes that a case needs, known before they are allocated."""

import math
import operator
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from toolkit.base.limits import Limits, TooLarge
from toolkit.cases.case import Case, contents, input_ranges, input_tensors
from toolkit.model.fingerprint import arrays_in

_SIZES_ONE_BY_ONE = {torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn, torch.randperm}
_METHODS = {Tensor.new_empty, Tensor.new_zeros, Tensor.new_ones}
_SIZES_ONE_BY_ONE |= _METHODS
_SIZE_AS_A_SEQUENCE = {torch.full, torch.randint, torch.normal, Tensor.new_full}
_LIKE = {getattr(torch, f"{n}_like") for n in ("empty", "zeros", "ones", "full", "rand", "randn")}


class Allowance(TorchFunctionMode):
    """While a case is being built, refuses the tensor that would take it over the limit."""

    def __init__(self, name: str, limits: Limits) -> None:
        super().__init__()
        self._name, self._limits, self._held = name, limits, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not (size := _bytes_made(func, args, kwargs)):
            return func(*args, **kwargs)
        self._limits.require_bytes(self._name, self._held + size)
        if self._held + size > (memory := psutil.virtual_memory().total):
            raise TooLarge(
                f"{self._name} needs at least {self._held + size:,} bytes, and this machine has "
                f"{memory:,}: shrink it."
            )
        tensor = func(*args, **kwargs)
        self._held += size
        try:
            weakref.finalize(tensor.untyped_storage(), self._release, size)
        except RuntimeError:  # Under vmap or grad, a tensor has no storage.
            weakref.finalize(tensor, self._release, size)
        return tensor

    def _release(self, size: int) -> None:
        self._held -= size


def require_fit(case: Case, limits: Limits, results: Iterable[Tensor] = ()) -> None:
    limits.require_bytes(case.name, case_bytes(case) + sum(map(_bytes, results)))


def case_bytes(case: Case) -> int:
    """Views and sparse tensors count at their full size, since copying or hashing takes that."""
    growth = sum(
        (math.prod(span.max) - tensor.numel()) * tensor.itemsize
        for tensor, span in zip(input_tensors(case), input_ranges(case), strict=True)
        if span
    )
    arrays = {id(array): array for array in (*arrays_in(contents(case)), *input_tensors(case))}
    return growth + sum(map(_bytes, arrays.values()))


def _bytes(array: Any) -> int:
    if isinstance(array, Tensor) and (array.is_nested or nn.parameter.is_lazy(array)):
        return 0
    return int(math.prod(array.shape) * array.itemsize)


def _bytes_made(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> int:
    try:
        shape = _shape_made(func, args, kwargs)
        count = 0 if shape is None else math.prod(map(operator.index, shape))
    except (TypeError, ValueError, ArithmeticError):  # torch says best what is wrong with a call.
        return 0
    if count <= 0 or kwargs.get("layout") not in (None, torch.strided):
        return 0
    model = args[0] if args and isinstance(args[0], Tensor) else None
    device = kwargs.get("device") or (torch.get_default_device() if model is None else model.device)
    if str(device) == "meta":
        return 0
    whole = func in (torch.randint, torch.randperm) or (
        func is torch.arange and all(isinstance(bound, int) for bound in args)
    )
    usual = torch.int64 if whole else torch.get_default_dtype() if model is None else model.dtype
    return count * getattr(kwargs.get("dtype") or usual, "itemsize", 8)


def _shape_made(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any] | None:
    if func in _SIZES_ONE_BY_ONE or func in _SIZE_AS_A_SEQUENCE:
        loose = args[func in _METHODS :] if func in _SIZES_ONE_BY_ONE else None
        return next((a for a in (kwargs.get("size"), *args) if isinstance(a, tuple | list)), loose)
    if not args:
        return None
    if func in _LIKE:
        return None if args[0].is_nested or args[0].layout != torch.strided else args[0].shape
    if func is Tensor.repeat and len(args) > 1:
        return *args[0].shape, *(args[1] if isinstance(args[1], tuple | list) else args[1:])
    if func is torch.eye:
        return args[0], kwargs.get("m", args[-1])
    if func in (torch.linspace, torch.logspace):
        return args[2:3] or [kwargs.get("steps")]
    if func is torch.arange and "end" not in kwargs:
        start, end = (0, *args) if len(args) == 1 else args[:2]
        return [math.ceil((end - start) / (args[2] if args[2:] else kwargs.get("step", 1)))]
    return None
