"""How far a tensor is from its reference, and what that means given the floor."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from toolkit.base.precisions import Precision
from toolkit.base.rows import Record, worst_status
from toolkit.judge.chunks import chunks

# The excess above which a tensor fails; `benchmarks/verdicts.py --calibrate` shows the margins.
# float32 kernels round many times inside one op and use approximate functions. Narrow kernels
# work in float32 and round once, so their floor is already an upper estimate.
WIDE_LIMIT = 64.0
NARROW_LIMIT = 3.0
# A floor this large leaves no correct digit, so the tensor cannot be judged.
ILL_CONDITIONED = 0.5
# An error this large is a wrong answer, such as zeros, whatever multiple of the floor it is.
DESTROYED = 0.9
# An ill-conditioned tensor still fails at this many times the limit, if its error also exceeds
# the largest entry of the other tensors.
GROSS = 16.0
# The floor assumes that every op is narrow. An error this small shows that the floor is too high,
# as it is for rotary angles that the model computes in float32.
PLAINLY_RIGHT = 0.1
# Masks fill with -1e4 or less. Such entries, far below all others, would swamp both norms.
_MASKED, _MASK_GAP = -8000.0, 100
_LARGEST = torch.finfo(torch.float64).max


def excess_limit(precision: Precision) -> float:
    return WIDE_LIMIT if precision.bits >= 24 else NARROW_LIMIT


@dataclass(frozen=True)
class Size:
    """A tensor's or a difference's size in the two norms."""

    l2: float
    peak: float

    def __or__(self, other: "Size") -> "Size":
        return Size(max(self.l2, other.l2), max(self.peak, other.peak))

    def __mul__(self, factor: float) -> "Size":
        return Size(self.l2 * factor, self.peak * factor)

    def multiple_of(self, other: "Size") -> float:
        return max(ratio(self.l2, other.l2), ratio(self.peak, other.peak))


def ratio(part: float, whole: float) -> float:
    return part / whole if whole else math.inf if part else 0.0


def dtype_kind(dtype: torch.dtype) -> str:
    if dtype.is_complex:
        return "complex"
    return (
        "floating-point"
        if dtype.is_floating_point
        else "boolean"
        if dtype == torch.bool
        else "integer"
    )


class Expected:
    """A reference tensor. Only its finite entries are compared; masked ones must stay masked.

    Integers and booleans have no rounding, so their error is the share of entries that differ.
    """

    def __init__(self, values: Tensor) -> None:
        self.values = values
        self.discrete = not (values.is_floating_point() or values.is_complex())
        self._masked = _masked_entries(values) if values.is_floating_point() else None
        self._usable: Tensor | None = None
        self.size = Size(1.0, 1.0) if self.discrete else _joined(_size(*p) for p in chunks(values))
        if self._masked is not None or not self.size.peak < _LARGEST:
            self._usable = torch.empty_like(values, dtype=torch.bool)
            for part, usable in chunks(values, self._usable):
                usable.copy_(part.abs() < _LARGEST)
            if self._masked is not None:
                self._usable &= ~self._masked
            self.size = _joined(_size(part) for part, _ in self._pairs(values))
        self.comparable = self._usable is None or bool(self._usable.any())

    def fits(self, actual: Tensor | None) -> bool:
        """Whether the two can be compared: they have the same shape and kind of dtype."""
        if actual is None or actual.shape != self.values.shape:
            return False
        return dtype_kind(actual.dtype) == dtype_kind(self.values.dtype)

    def distance(self, actual: Tensor | None) -> tuple[Size, int]:
        """Return the size of the difference over finite entries, and the count of NaN and Inf."""
        if actual is None or not self.fits(actual):
            return Size(math.inf, math.inf), 0
        actual = actual.to(self.values.device)
        if self._masked is not None and not all(
            (part[masked] < _MASKED).all() for part, masked in chunks(actual, self._masked)
        ):
            return Size(math.inf, math.inf), 0
        if self.discrete:
            differing = sum(int((a != b).sum()) for a, b in chunks(actual, self.values))
            return Size(*[differing / max(1, actual.numel())] * 2), 0
        sizes, nonfinite = [], 0
        for wanted, got in self._pairs(actual):
            if not math.isfinite((size := _size(difference := got - wanted)).peak):
                finite = difference.isfinite()
                size, nonfinite = _size(difference[finite]), nonfinite + int((~finite).sum())
            sizes.append(size)
        return _joined(sizes), nonfinite

    def rounding(self, rounded: Callable[[Tensor], Tensor]) -> Size:
        """Return how far `rounded` moves the reference itself."""
        return _joined(_size(rounded(part) - part) for part, _ in self._pairs(self.values))

    def errors(self, actual: Tensor) -> Tensor:
        """Each entry's absolute error: infinite for NaN, and zero where it is not compared."""
        errors = torch.empty(self.values.shape, dtype=torch.float32, device=self.values.device)
        largest = torch.finfo(errors.dtype).max
        for part, wanted, got in chunks(errors, self.values, actual.to(errors.device)):
            error = (got != wanted).double() if self.discrete else (got.to(wanted) - wanted).abs()
            part.copy_(error.clamp_max(largest).where(error < math.inf, math.inf))
        return errors if self._usable is None else errors.masked_fill_(~self._usable, 0)

    def within(self, actual: Tensor, rtol: float, atol: float) -> bool:
        return self.fits(actual) and all(
            torch.isclose(got, wanted, rtol, atol).all() for wanted, got in self._pairs(actual)
        )

    def _pairs(self, actual: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the entries to compare, chunk by chunk and in the reference's dtype."""
        mask = () if self._usable is None else (self._usable,)
        for wanted, got, *usable in chunks(self.values, actual, *mask):
            got = got.to(wanted)
            yield (wanted[usable[0]], got[usable[0]]) if usable else (wanted, got)


def _masked_entries(values: Tensor) -> Tensor | None:
    if not values.numel() or values.min() >= _MASKED:
        return None
    masked = values < _MASKED
    if masked.count_nonzero() < 2 or masked.all():
        return None
    parts = list(chunks(values, masked))
    others = max(float(v.nan_to_num(0.0, 0.0).masked_fill_(m, 0).abs().max()) for v, m in parts)
    highest = max(float(v.masked_fill(~m, -math.inf).max()) for v, m in parts)
    return masked if _MASK_GAP * others < -highest else None


def _size(tensor: Tensor) -> Size:
    peak = float(tensor.abs().max()) if tensor.numel() else 0.0
    if peak == 0 or not math.isfinite(peak):
        return Size(peak, peak)
    return Size(peak * float(torch.linalg.vector_norm(tensor / peak)), peak)


def _joined(pieces: Iterable[Size]) -> Size:
    sizes = list(pieces)
    if any(math.isnan(size.peak) for size in sizes):
        return Size(math.nan, math.nan)
    return Size(math.hypot(*(size.l2 for size in sizes)), max(size.peak for size in sizes))


@dataclass(frozen=True)
class Finding:
    """The comparison of one tensor with its reference."""

    name: str
    is_output: bool
    expected: Expected
    distance: Size
    floor: Size
    limit: float
    nonfinite: int = 0
    mismatch: str = ""
    """Why the values could not be compared at all."""
    peer_peak: float = 0.0
    """The largest magnitude among the outputs, or among the other tensors for a non-output."""
    excused: bool = False
    """It is over the limit, but runs with more noise showed that rounding can get there."""

    @property
    def error(self) -> float:
        return math.inf if self.nonfinite else ratio(self.distance.l2, self.expected.size.l2)

    @property
    def excess(self) -> float:
        unbounded = self.nonfinite or self.distance.l2 == math.inf
        return math.inf if unbounded else self.distance.multiple_of(self.floor)

    @property
    def relative_floor(self) -> float:
        return ratio(self.floor.l2, self.expected.size.l2)

    @property
    def status(self) -> str:
        if self.mismatch:
            return "inaccurate"
        if self._is_ill_conditioned:
            if self.nonfinite:
                return "ill_conditioned" if self.is_output else "nonfinite"
            gross = self.distance.peak > max(GROSS * self.limit * self.floor.peak, self.peer_peak)
            return "inaccurate" if gross else "ill_conditioned"
        if self.nonfinite:
            return "nonfinite"
        too_far = self.excess > self.limit and not self.excused
        return "inaccurate" if too_far or self.error > DESTROYED else "ok"

    @property
    def _is_ill_conditioned(self) -> bool:
        if not self.expected.comparable:
            return True
        if not self.expected.size.peak:
            return bool(self.floor.peak or (self.distance.peak and not self.is_output))
        plainly_right = self.limit == NARROW_LIMIT and self.is_output and self.error < PLAINLY_RIGHT
        return self.relative_floor >= ILL_CONDITIONED and not plainly_right

    def record(self) -> Record:
        peak = math.inf if self.nonfinite else self.distance.peak
        return {
            "error": self.error,
            "max_error": ratio(peak, self.expected.size.peak),
            "max_abs_error": peak,
            "floor": self.relative_floor,
            "excess": self.excess,
        }


@dataclass(frozen=True)
class Verdict:
    """The findings of one or more runs, taken together."""

    findings: list[Finding]

    @property
    def counted(self) -> list[Finding]:
        """An ill-conditioned gradient, such as one that is mathematically zero, is left out."""
        return [f for f in self.findings if f.is_output or f.status != "ill_conditioned"]

    @property
    def status(self) -> str:
        """A failing tensor outranks an ill-conditioned one, which would otherwise hide it."""
        statuses = {finding.status for finding in self.counted}
        return worst_status(*(statuses & {"inaccurate", "nonfinite"} or statuses))

    def record(self) -> Record:
        """The worst of each figure over the tensors that can be judged."""
        judged = [f for f in self.findings if f.status != "ill_conditioned"] or self.counted
        # A share of differing indices is not a rounding error. It counts only alone or as a fault.
        judged = [f for f in judged if not f.expected.discrete or f.status != "ok"] or judged
        records = [finding.record() for finding in judged if finding.expected.comparable]
        return (
            {key: max(record[key] for record in records) for key in records[0]} if records else {}
        )

    def explanation(self, precision: Precision) -> str:
        status = self.status
        if status == "ok":
            if excused := [finding.name for finding in self.findings if finding.excused]:
                return f"{excused[0]} is over the limit, but a rare rounding event explains it."
            return ""
        worst = max((f for f in self.counted if f.status == status), key=lambda f: f.excess)
        if worst.mismatch:
            return f"{worst.name} {worst.mismatch}."
        if status == "nonfinite":
            return (
                f"{worst.nonfinite} of {worst.expected.values.numel()} entries of {worst.name} are "
                "NaN or Inf: tk.explain shows where that starts; a wider type avoids an overflow."
            )
        if not worst.expected.comparable:
            return f"{worst.name} has no finite entry even in float64: check the inputs' range."
        if status == "ill_conditioned" and worst.floor.l2 == math.inf:
            return f"Rounding to {precision.name} alone changes the shape or mask of {worst.name}."
        if status == "ill_conditioned":
            return (
                f"Rounding to {precision.name} alone changes {worst.name} by "
                f"{worst.relative_floor:.2g} times its size, so no backend is to blame: use a "
                "wider type or a stabler formula."
            )
        return (
            f"{worst.name} has error {worst.error:.2g}, {worst.excess:.3g} times what "
            f"{precision.name} rounding explains (limit {worst.limit:g}): try another backend "
            "or a wider type."
        )
