"""Finds the dtypes that an op's results would really have."""

import functools
from typing import Any

import torch
from torch import Tensor

from toolkit.judge.calls import Call, is_inexact, tensors_in

_learned: dict[Any, tuple[torch.dtype, ...]] = {}


def result_dtypes(call: Call, values: list[Any]) -> tuple[torch.dtype, ...]:
    """Most ops keep their operands' dtype. Any other runs once for real, for each set of dtypes.

    Meta tensors would be cheaper, but they miss what depends on the device, such as the dtype of
    a norm's statistics, and custom ops may have no meta kernel.
    """
    facts, given = call.facts, {tensor.dtype for tensor in call.floats}
    if call.written == [0] and isinstance(call.given[0], Tensor) and not facts.is_custom:
        return (call.given[0].dtype,)
    if (asked := call.get("dtype")) is not None and not facts.is_custom:
        return (asked,)
    if not given and not facts.is_custom:
        return (torch.get_default_dtype(),)
    if len(given) == 1 and not facts.is_custom and call.get("out_dtype") is None:
        (dtype,) = given
        simple = facts.pointwise or not facts.computes or call.name.startswith("convolution")
        if dtype.itemsize >= 4 or simple or call.name.endswith("mm"):
            return (dtype,)
    if (key := (call.op, call.names, _signature(call.given))) not in _learned:
        _learned[key] = _run_for_real(call, values) or (_promoted(given),)
    return _learned[key]


def _run_for_real(call: Call, values: list[Any]) -> tuple[torch.dtype, ...]:
    try:
        result = call.invoke(call.narrowed(values, copy=True))
    except Exception:  # It has no kernel for these dtypes, which the eager trial reports.
        return ()
    return tuple(tensor.dtype for tensor in tensors_in(result) if is_inexact(tensor.dtype))


def _promoted(dtypes: set[torch.dtype]) -> torch.dtype:
    usual = [dtype for dtype in dtypes if dtype.itemsize > 1]  # Float8 does not promote.
    return functools.reduce(torch.promote_types, usual) if usual else torch.get_default_dtype()


def _signature(value: Any) -> Any:
    """Keep only what can decide a dtype."""
    if isinstance(value, Tensor):
        return value.dtype, value.dim() == 0, value.device.type
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return value if isinstance(value, bool | str | torch.dtype) else type(value)
