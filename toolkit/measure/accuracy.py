"""How far a tensor is from its reference, and what that means given the floor."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from toolkit.precisions import Precision
from toolkit.store.schema import Record, worst_status

# The excess above which a tensor fails; `benchmarks/verdicts.py --calibrate` shows the margins.
# float32 kernels round many times inside one op and use approximate functions. Narrow kernels
# work in float32 and round once, so their floor is already an upper estimate.
WIDE_LIMIT = 64.0
NARROW_LIMIT = 3.0
# A floor this large leaves no correct digit, so the tensor cannot be judged.
ILL_CONDITIONED = 0.5
# An error this large is a wrong answer, such as zeros, whatever multiple of the floor it is.
DESTROYED = 0.9
# An ill-conditioned tensor still fails at this many times the limit, if that error is also larger
# than the tensors beside it.
GROSS = 16.0
# The floor takes every op for a narrow one. An error this small shows that it was too gloomy, as
# it is for rotary angles that the model works out in float32.
PLAINLY_RIGHT = 0.1
# Masks fill with -1e4 or less. Such entries, far below all others, would swamp both norms.
_MASKED, _MASK_GAP = -8000.0, 100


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


class Expected:
    """A reference tensor. Only its finite entries are compared; masked ones must stay masked.

    Integers and booleans have no rounding, so their error is the share of entries that differ.
    """

    def __init__(self, values: Tensor) -> None:
        self.values = values
        self.discrete = not (values.is_floating_point() or values.is_complex())
        self._masked = _masked_entries(values) if values.is_floating_point() else None
        usable = None if self.discrete else values.abs() < torch.finfo(torch.float64).max
        if usable is not None and self._masked is not None:
            usable &= ~self._masked
        self._usable = None if usable is None or usable.all() else usable
        self.size = Size(1.0, 1.0) if self.discrete else _size(self._select(values))
        self.comparable = self._usable is None or bool(self._usable.any())

    def distance(self, actual: Tensor | None) -> tuple[Size, int]:
        """The difference over the finite entries, and how many others `actual` has."""
        if actual is None or actual.shape != self.values.shape:
            return Size(math.inf, math.inf), 0
        actual = actual.to(self.values.device)
        if self._masked is not None and not (actual[self._masked] < _MASKED).all():
            return Size(math.inf, math.inf), 0
        if self.discrete:
            share = float((actual != self.values).sum()) / max(1, actual.numel())
            return Size(share, share), 0
        difference = self._select(actual.to(self.values.dtype) - self.values)
        if math.isfinite((size := _size(difference)).peak):
            return size, 0
        finite = difference.isfinite()
        return _size(difference[finite]), int((~finite).sum())

    def within(self, actual: Tensor, rtol: float, atol: float) -> bool:
        if actual.shape != self.values.shape:
            return False
        close = torch.isclose(actual.to(self.values), self.values, rtol, atol)
        return bool(self._select(close).all())

    def _select(self, tensor: Tensor) -> Tensor:
        return tensor if self._usable is None else tensor[self._usable]


def _masked_entries(values: Tensor) -> Tensor | None:
    masked = values < _MASKED
    if masked.sum() < 2 or masked.all():
        return None
    others = values[~masked].nan_to_num(0.0, 0.0).abs().max()
    return masked if _MASK_GAP * others < -values[masked].max() else None


def _size(tensor: Tensor) -> Size:
    peak = float(tensor.abs().max()) if tensor.numel() else 0.0
    if peak == 0 or not math.isfinite(peak):
        return Size(peak, peak)
    return Size(peak * float(torch.linalg.vector_norm(tensor / peak)), peak)


@dataclass(frozen=True)
class Finding:
    """One tensor against its reference."""

    name: str
    is_output: bool
    expected: Expected
    distance: Size
    floor: Size
    limit: float
    nonfinite: int = 0
    mismatch: str = ""
    """Why the values could not be compared at all."""
    neighbours: float = 0.0
    """The largest magnitude among the outputs, or among the other tensors if it is no output."""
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
            gross = self.distance.peak > max(GROSS * self.limit * self.floor.peak, self.neighbours)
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
        """An ill-conditioned gradient, such as one that is zero on paper, does not count."""
        return [f for f in self.findings if f.is_output or f.status != "ill_conditioned"]

    @property
    def status(self) -> str:
        """A tensor that cannot be judged does not hide one that can be, and fails."""
        statuses = {finding.status for finding in self.counted}
        return worst_status(*(statuses & {"inaccurate", "nonfinite"} or statuses))

    def record(self) -> Record:
        """The worst of each figure over the tensors that can be judged."""
        judged = [f for f in self.findings if f.status != "ill_conditioned"] or self.counted
        # A share of differing indices is no rounding error, so it shows only alone or as a fault.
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
