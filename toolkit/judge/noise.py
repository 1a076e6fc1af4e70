"""Runs a model in float64: exactly for the reference, with rounding noise for the floor."""

import contextlib
import importlib
import math
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.distributions import Distribution

from toolkit.base.precisions import FP32, Precision
from toolkit.judge.accuracy import NARROW_LIMIT, WIDE_LIMIT
from toolkit.judge.chunks import chunks
from toolkit.model import trees
from toolkit.model.tracing import TorchDispatchMode, computes, op_name
from toolkit.precision.cast import dtype_of

_NORMS = {
    "native_batch_norm",
    "_native_batch_norm_legit",
    "_batch_norm_with_update",
    "cudnn_batch_norm",
    "native_group_norm",
    "native_layer_norm",
}
# Rounding never carries a value past 1, and the ops after these check that.
_UP_TO_ONE = {"sigmoid", "_softmax", "_safe_softmax", "tanh", "sin", "cos"}
_SCATTERED_SUMS = re.compile(
    r"embedding_.*|index_(put|add).*|scatter_add|(avg_pool|upsample).*_backward"
)
_MATMULS = {"mm", "bmm", "mv", "addmm", "baddbmm", "addmv"}
_ALONG_AN_AXIS = {"_softmax", "_log_softmax", "cumsum", "cumprod", "logcumsumexp"}
# Up to this many terms, a sum's error is that of a few roundings in any order. Beyond it, the
# error of a sum kept in a few accumulators grows as the square root of the length.
_SHORT_SUM = 256
# Masks use the most negative number, which absorbs whatever is added to it in every precision.
_ABSORBING = 1e30
_HALF_SUBNORMAL_STEP = 2.0**-25


def widened(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point else dtype


class Float64(TorchDispatchMode):
    """Keeps the model's own `.float()` and `dtype=` from narrowing anything."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view:
            return op(*args, **kwargs)
        kept = written_arguments(op)
        args = [*args[:kept], *map(_widen, args[kept:])]
        kwargs = {key: value if key == "out" else _widen(value) for key, value in kwargs.items()}
        return self._run(op, args, kwargs)

    def _run(self, op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs)


class Rounding(Float64):
    """Monte Carlo arithmetic: each rounding that a kernel may do becomes `x * (1 + u * d)`.

    An elementwise op rounds its result. An op that sums also rounds on the way, which equals
    doing it exactly on slightly wrong operands, so those get noise as well.
    """

    def __init__(
        self, precision: Precision, gain: float, generator: torch.Generator, underflow: bool
    ) -> None:
        super().__init__()
        self._precision, self._underflow = precision, underflow
        self._gain, self._generator = gain, generator
        self._round_as(wide=False)

    @contextlib.contextmanager
    def region(self, wide: bool, device_type: str = "") -> Iterator[None]:
        """Round as one part of a mixed-precision model does. A `wide` part rounds as float32."""
        before = self._wide
        self._round_as(wide)
        try:
            yield
        finally:
            self._round_as(before)

    def convert(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """Simulate a cast between two parts of a mixed-precision model."""
        if dtype.itemsize > 2:
            return tensor
        with self.region(wide=False):
            return tensor * 1  # This mode rounds the product.

    def _round_as(self, wide: bool) -> None:
        self._wide, precision = wide, FP32 if wide else self._precision
        # The narrow limit applies to the whole model, so scale float32 noise to the wide limit.
        gain = self._gain * (WIDE_LIMIT / NARROW_LIMIT if wide else 1)
        self._unit = gain * precision.unit_roundoff
        # Kernels of the narrow types accumulate in float32.
        self._accumulator_unit = gain * min(precision.unit_roundoff, FP32.unit_roundoff)
        self._dropped_bits = (1 << (53 - min(precision.bits, FP32.bits))) - 1
        self._absolute = gain * _HALF_SUBNORMAL_STEP if self._underflow and not wide else 0.0
        self._narrow = dtype_of(precision.compute) if precision.is_16_bit else None

    def _run(self, op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        name, sums = op_name(op), torch.Tag.pointwise not in op.tags
        if name in ("sort", "topk") and _is_noisable(args[0]) and not kwargs.get("stable"):
            return self._break_ties(op, args, kwargs)
        accumulates = "index_put" in name and len(args) > 3 and args[3]
        if not (computes(op) or accumulates):
            return op(*args, **kwargs)
        if sums:
            kept = written_arguments(op)
            args = [*args[:kept], *(self._operand(arg, name) for arg in args[kept:])]
        result = op(*args, **kwargs)
        results = [tensor for tensor in trees.flatten(result)[0] if _is_noisable(tensor)]
        growth = math.sqrt(max(1, _terms(name, args, results) / _SHORT_SUM)) if sums else 1.0
        if name in _NORMS and results and not result[0].is_nested:
            self._add_norm_noise(name, args, result, growth)
        for tensor in results:
            unit = self._unit * (
                _narrow_sum_growth(name, args, result, tensor) if self._narrow else 1
            )
            self._perturb(tensor, max(unit, growth * self._accumulator_unit))
            if name in _UP_TO_ONE and not tensor.is_complex():
                tensor.clamp_(-1, 1)
        return result

    def _break_ties(self, op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Order equal entries at random, since each kernel may order them differently."""
        x, *rest = args
        jitter = self._draw(x) * (x.nan_to_num(0.0, 0.0, 0.0).abs() * 2.0**-48 + 2.0**-1000)
        _, indices = op(x + jitter, *rest, **kwargs)
        place = 1 if op_name(op) == "topk" else 0
        axis = rest[place] if len(rest) > place else kwargs.get("dim", -1)
        return x.gather(axis, indices), indices

    def _add_norm_noise(self, name: str, args: list[Any], result: Any, growth: float) -> None:
        y, mean, inv_std, *_ = result
        if not mean.numel():  # It used running statistics.
            return
        # A norm subtracts two products of the size of mean / std, however small the difference.
        size = float((mean * inv_std).nan_to_num(0.0, 0.0, 0.0).square().mean().sqrt())
        for (part,) in chunks(y):
            part.add_(self._draw(part), alpha=growth * self._accumulator_unit * size)
        if self._narrow and "batch_norm" in name:  # It rounds the mean before subtracting it.
            shift = (mean.to(self._narrow).double() - mean).nan_to_num(0.0, 0.0, 0.0) * inv_std
            shift = shift if args[1] is None else shift * args[1]
            y.add_(shift.view(-1, *[1] * (y.dim() - 2)), alpha=self._gain)

    def _operand(self, value: Any, name: str) -> Any:
        if not isinstance(value, Tensor) or not _is_noisable(value):
            return value
        if name not in _NORMS and _is_whole(value):  # Counts and masks are summed exactly.
            return value
        noisy = value.clone()
        for (real,) in chunks(_as_real(noisy)):
            noise = self._draw(real).mul_(self._unit).masked_fill_(real.abs() > _ABSORBING, 0)
            real.mul_(noise.add_(1))
        return (
            noisy.clamp_(0, 1)
            if name.startswith("binary_cross_entropy") and value.min() >= 0 and value.max() <= 1
            else noisy
        )

    def _perturb(self, tensor: Tensor, unit: float) -> None:
        """Add the noise in place, so that an in-place op's target gets it too."""
        for (real,) in chunks(_as_real(tensor)):
            magnitude = real.abs()
            exact = (real.view(torch.int64) & self._dropped_bits == 0) | ~(magnitude < _ABSORBING)
            size = magnitude.mul_(unit).clamp_min_(self._absolute).masked_fill_(exact, 0)
            real.addcmul_(size, self._draw(real))

    def _draw(self, like: Tensor) -> Tensor:
        draws = torch.empty(like.shape, dtype=torch.float32, device=self._generator.device)
        # A model on a GPU may still work out a constant on the CPU.
        return draws.uniform_(-1, 1, generator=self._generator).to(like.device, torch.float64)


@contextlib.contextmanager
def in_float64(mode: Float64, float32_constants: bool) -> Iterator[None]:
    """Run under `mode`, with float64 as the default dtype.

    A model may take a constant from its dtype, as RMSNorm's default epsilon and `torch.finfo` do.
    With `float32_constants` it gets float32's, or the reference would be another function.
    """
    # A dispatch mode imports Dynamo on first use, which would then keep the patched functions.
    importlib.import_module("torch._dynamo")
    with contextlib.ExitStack() as stack:
        if float32_constants:
            stack.enter_context(mock.patch.multiple(torch, finfo=_finfo, rms_norm=_rms_norm))
        # Noisy probabilities do not sum to 1 as closely as `torch.distributions` demands.
        stack.enter_context(mock.patch.object(Distribution, "_validate_args", False))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float64)
        stack.enter_context(mode)
        yield


_TORCH_FINFO, _TORCH_RMS_NORM = torch.finfo, torch.rms_norm


def _finfo(dtype: torch.dtype = torch.float32) -> torch.finfo:
    return _TORCH_FINFO(torch.float32 if dtype == torch.float64 else dtype)


def _rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
    return _TORCH_RMS_NORM(input, normalized_shape, weight, _finfo().eps if eps is None else eps)


def written_arguments(op: Any) -> int:
    """Return 1 for an in-place op, whose first argument must not be replaced, and else 0."""
    first = op._schema.arguments[0].alias_info if op._schema.arguments else None
    return int(first is not None and first.is_write)


def _widen(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return widened(value)
    if isinstance(value, Tensor):
        return value.to(widened(value.dtype))
    if isinstance(value, list | tuple):
        return [_widen(item) for item in value]
    return value


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _is_noisable(tensor: Tensor) -> bool:
    dense = tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_conj()
    return tensor.dtype in (torch.float64, torch.complex128) and dense and tensor.numel() > 0


def _is_whole(tensor: Tensor) -> bool:
    if tensor.is_complex() or tensor[(0,) * tensor.dim()].frac() != 0:
        return False
    return bool((tensor.frac() == 0).all())


def _terms(name: str, args: list[Any], results: list[Tensor]) -> float:
    """Estimate how many terms the op adds up for one entry of a result."""
    operands = trees.flatten(args)[0]
    if not operands or not results:
        return 1
    if name in _MATMULS:
        return operands[-2].shape[-1]
    if name == "convolution":
        return operands[1][0].numel()
    if name in _ALONG_AN_AXIS and operands[0].dim():
        return operands[0].shape[args[1]]
    if "upsample" in name and "nearest" not in name:
        # It sums little, but its float32 coordinates are off by a rounding of the image's size.
        return _SHORT_SUM * (max(*operands[0].shape[2:], *results[0].shape[2:]) / 4) ** 2
    if name == "convolution_backward":
        return operands[0].numel() / operands[0].shape[1]
    return max(t.numel() for t in operands) / min(t.numel() for t in results)


def _narrow_sum_growth(name: str, args: list[Any], result: Any, tensor: Tensor) -> float:
    """Return the extra error of the gradient sums that torch accumulates in 16 bits."""
    if _SCATTERED_SUMS.fullmatch(name):
        terms = _SHORT_SUM // 4  # The true count depends on the indices.
    elif tensor.device.type != "cpu":
        return 1.0
    elif name == "convolution_backward":
        terms = args[2][0, 0].numel() if tensor is result[0] else len(args[0])
    elif name == "native_layer_norm_backward" and tensor is not result[0]:
        terms = args[0].numel() // tensor.numel()
    elif name == "convolution" and args[6]:  # A transposed one runs a backward kernel.
        terms = args[1][0, 0].numel()
    else:
        return 1.0
    return max(1.0, math.sqrt(min(terms, _SHORT_SUM)) / 2)
