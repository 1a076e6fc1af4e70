"""Argument checks. Each raises a ValueError that starts with the argument's name.

They run inside timed and traced calls, so they read only metadata, never turn a symbolic size
into an int, and build a message only when they raise.
"""

import math
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

HALF_DTYPES = (torch.float16, torch.bfloat16)
FLOAT_DTYPES = (torch.float32, torch.float64, *HALF_DTYPES)


def is_int(value: Any) -> bool:
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))


def check_int(name: str, value: Any, low: int, high: int | None = None) -> None:
    if not is_int(value) or value < low or (high is not None and value > high):
        bounds = f"of at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"{name} must be an int {bounds}, got {value!r}")


def check_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be True or False, got {value!r}")


def check_epsilon(value: Any) -> None:
    real = type(value) is float or (isinstance(value, Real) and not isinstance(value, bool))
    if not (real and 0 < value < math.inf):
        raise ValueError(f"epsilon must be a positive, finite number, got {value!r}")


def is_certain(condition: Any) -> bool:
    """Test sizes without a guard on symbolic ones. Under `torch.jit.trace` they are tensors."""
    return bool(condition) if isinstance(condition, Tensor) else statically_known_true(condition)


def check_tensor(name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise ValueError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in FLOAT_DTYPES:
        raise ValueError(f"{name} must be a float tensor of 16, 32 or 64 bits, got {value.dtype}")


def check_input(name: str, value: Any) -> None:
    """Require a float tensor that is not empty."""
    check_tensor(name, value)
    if is_certain(value.numel() == 0):
        raise ValueError(f"{name} must not be empty, got shape {list(value.shape)}")


def check_operand(name: str, value: Any, x: Tensor) -> None:
    """Check a tensor that is multiplied with x or added to it."""
    _check_same_device(name, value, x)
    if value.dtype != x.dtype and not _autocast_reconciles(value, x):
        raise ValueError(f"{name} must be {x.dtype} like x, got {value.dtype}")


def check_norm_parameter(name: str, value: Any, x: Tensor, size: int) -> None:
    """Check an optional flat scale or shift, which may stay float32 beside a 16-bit x."""
    if value is None:
        return
    _check_same_device(name, value, x)
    if value.dtype != x.dtype and not (value.dtype == torch.float32 and x.dtype in HALF_DTYPES):
        also = " (or torch.float32)" if x.dtype in HALF_DTYPES else ""
        raise ValueError(f"{name} must be {x.dtype} like x{also}, got {value.dtype}")
    if value.shape != (size,):
        raise ValueError(f"{name} must have shape [{size}], got {list(value.shape)}")


def same_dtype(scale: Tensor | None, shift: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """Cast both to float32 if they differ, since torch's norm kernels need one dtype."""
    if scale is None or shift is None or scale.dtype == shift.dtype:
        return scale, shift
    return scale.float(), shift.float()


def _check_same_device(name: str, value: Any, x: Tensor) -> None:
    check_tensor(name, value)
    if value.device != x.device:
        raise ValueError(f"{name} must be on {x.device} like x, got {value.device}")


def _autocast_reconciles(value: Tensor, x: Tensor) -> bool:
    if x.is_meta or torch.float64 in (value.dtype, x.dtype):
        return False
    return torch.is_autocast_enabled(x.device.type)
