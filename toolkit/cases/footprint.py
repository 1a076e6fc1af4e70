"""The bytes that a case needs, known before they are allocated."""

import math
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from toolkit.cases.case import Case, input_ranges, input_tensors
from toolkit.limits import Limits, TooLarge

_SIZES_ONE_BY_ONE = {torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn, torch.randperm}
_SIZE_AS_A_SEQUENCE = {torch.full, torch.randint, torch.normal}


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
        weakref.finalize(tensor.untyped_storage(), self._release, size)
        return tensor

    def _release(self, size: int) -> None:
        self._held -= size


def require_fit(case: Case, limits: Limits, results: Iterable[Tensor] = ()) -> None:
    """A view counts at its full size, since every copy of it takes that."""
    model = case.model
    weights = [*model.parameters(), *model.buffers()] if isinstance(model, nn.Module) else []
    fixed = sum(
        t.numel() * t.itemsize
        for t in (*weights, *results)
        if not nn.parameter.is_lazy(t) and t.layout == torch.strided
    )
    inputs = sum(
        math.prod(span.max if span else tensor.shape) * tensor.itemsize
        for tensor, span in zip(input_tensors(case), input_ranges(case), strict=True)
    )
    limits.require_bytes(case.name, fixed + inputs)


def _bytes_made(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> int:
    if func not in _SIZES_ONE_BY_ONE and func not in _SIZE_AS_A_SEQUENCE:
        return 0
    loose = args if func in _SIZES_ONE_BY_ONE else None
    shape = next((a for a in (kwargs.get("size"), *args) if isinstance(a, tuple | list)), loose)
    dense = kwargs.get("layout") in (None, torch.strided)
    if shape is None or not dense or not all(isinstance(size, int) for size in shape):
        return 0
    if str(kwargs.get("device")) == "meta":
        return 0
    usual = torch.int64 if func in (torch.randint, torch.randperm) else torch.get_default_dtype()
    return max(0, math.prod(shape)) * getattr(kwargs.get("dtype") or usual, "itemsize", 8)
