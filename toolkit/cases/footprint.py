"""Holding a case to the limit on its size, both as it is built and once it is."""

import math
import weakref
from collections.abc import Iterable
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from toolkit.base.limits import Limits, TooLarge
from toolkit.cases.case import Case, contents, input_ranges, input_tensors
from toolkit.model.fingerprint import arrays_in

_FILLS = ("empty", "zeros", "ones", "full", "rand", "randn", "randint")
_RANGES = ("arange", "eye", "linspace", "logspace", "normal", "randperm")
_FACTORIES = {
    *(getattr(torch, name) for name in (*_FILLS, *_RANGES, *(f"{n}_like" for n in _FILLS))),
    *(Tensor.new_empty, Tensor.new_zeros, Tensor.new_ones, Tensor.new_full, Tensor.repeat),
}


class AllocationLimit(TorchFunctionMode):
    """While a case is built, it refuses the new tensor that would take the case over the limit."""

    def __init__(self, name: str, limits: Limits) -> None:
        super().__init__()
        self._name, self._limits, self._held = name, limits, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _FACTORIES or not (size := _bytes_made(func, args, kwargs)):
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
    """Views and sparse tensors count at their full size, since copying or hashing takes that."""
    growth = sum(
        (math.prod(span.max) - tensor.numel()) * tensor.itemsize
        for tensor, span in zip(input_tensors(case), input_ranges(case), strict=True)
        if span
    )
    arrays = {id(array): array for array in (*arrays_in(contents(case)), *input_tensors(case))}
    limits.require_bytes(case.name, growth + sum(map(_bytes, (*arrays.values(), *results))))


def require_fit_with_outputs(tensors: Iterable[Tensor], limits: Limits) -> None:
    """`tensors` are a case's weights, inputs and outputs. Only running a model shows the last."""
    distinct = {id(tensor): tensor for tensor in tensors}
    limits.require_bytes("With its outputs, the case", sum(map(_bytes, distinct.values())))


def _bytes(array: Any) -> int:
    if isinstance(array, Tensor) and (array.is_nested or nn.parameter.is_lazy(array)):
        return 0
    return int(math.prod(array.shape) * array.itemsize)


def _bytes_made(func: Any, args: Any, kwargs: dict[str, Any]) -> int:
    """Make the same call on the meta device, which allocates nothing."""
    like = args[0].device if args and isinstance(args[0], Tensor) else torch.get_default_device()
    if str(kwargs.get("device") or like) == "meta":
        return 0
    try:
        operands = [value.to("meta") if isinstance(value, Tensor) else value for value in args]
        placed = {} if func is Tensor.repeat else {"device": "meta"}
        planned = func(*operands, **{k: v for k, v in kwargs.items() if k != "out"} | placed)
    except Exception:  # The real call reports best what is wrong with it.
        return 0
    return _bytes(planned) if planned.layout == torch.strided else 0
