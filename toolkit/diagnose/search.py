"""The worker's part of `repair`: it searches for the least work to keep in float32.

Modules that break the budget all alone must be kept, and halving finds those in a few passes. If
the rest still break it together, each has a cause and a cost, and the choice is a knapsack.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
import torch

from toolkit.backends.contract import Backend
from toolkit.base.precisions import Precision
from toolkit.cases.frozen import FrozenCase
from toolkit.diagnose.mixing import Mixed, Mixer
from toolkit.diagnose.output_error import ReferenceOutputs
from toolkit.diagnose.selection import Selection, Unit
from toolkit.judge.modes import Forward
from toolkit.judge.prepared import Reference
from toolkit.model.names import ROOT
from toolkit.runner.progress import Progress

Measure = Callable[[Collection[Unit]], float]
"""Returns the output's error with these units in the precision and all others in float32."""

# When every module is needed, up to this many are named, which says more than `(root)` does.
_MOST_NAMED = 8
_CELLS = 2000
_CALIBRATIONS = 7
# Errors add in quadrature only roughly, so a unit is tried until the sum is this far over budget.
_BUDGET_SLACK = 1.2


@dataclass(frozen=True)
class SearchResult:
    selection: Selection
    error: float
    share: float
    """The share of the model's floating-point operations that are kept in float32."""
    passes: int


def search(
    frozen: FrozenCase,
    device: torch.device,
    report: Progress,
    precision: Precision,
    budget: float,
    backend: Backend | None = None,
) -> SearchResult:
    """With a `backend`, each candidate must meet the budget both eagerly and compiled."""
    report(0, 1, "counting each module's work")
    evaluator = Evaluator(Mixer(frozen, precision, device), budget, backend, report)
    units, work = evaluator.mixer.units, evaluator.work
    low = choose(work, evaluator.error, budget)
    kept = [unit for unit in units if unit not in low]
    share = kept_share(work, low)
    selection, named = evaluator.selection(low), evaluator.mixer.keeping(kept)
    if not low and len(named.keep_fp32) <= _MOST_NAMED and evaluator.error_of(named) <= budget:
        selection = named
    return SearchResult(selection, evaluator.error_of(selection), share, evaluator.passes)


def choose(work: dict[Unit, int], measure: Measure, budget: float) -> set[Unit]:
    """Return the units to leave in the precision, or none if even float32 misses the budget."""
    units = list(work)
    if measure(units) <= budget:
        return set(units)
    if (least := measure([])) > budget:
        return set()
    needed = _over_budget_alone(units, measure, budget)
    rest = [unit for unit in units if unit not in needed]
    if measure(rest) <= budget:
        return set(rest)
    loads = loads_of(rest, measure)
    room, low = budget**2 - least**2, set[Unit]()
    fits, too_large, scale = 0.0, math.inf, 1.0
    for _ in range(_CALIBRATIONS):
        packed = _knapsack(loads, work, scale * room)
        if measure(packed) <= budget:
            fits, low = scale, max(low, packed, key=lambda units: sum(work[u] for u in units))
        else:
            too_large = scale
        scale = 2 * fits if too_large == math.inf else (fits + too_large) / 2
    for unit in sorted(set(rest) - low, key=lambda unit: (-work[unit], units.index(unit))):
        may_fit = measure(low) ** 2 + loads[unit] <= (_BUDGET_SLACK * budget) ** 2
        if may_fit and measure(low | {unit}) <= budget:
            low.add(unit)
    return low


def kept_share(work: dict[Unit, int], low: Collection[Unit]) -> float:
    """The share of the work that stays in float32."""
    total = sum(work.values())
    return (total - sum(work[unit] for unit in low)) / max(1, total)


def loads_of(units: list[Unit], measure: Measure) -> dict[Unit, float]:
    """A unit's load is what it adds to the squared error."""
    least = measure([])
    return {unit: max(0.0, measure([unit]) ** 2 - least**2) for unit in units}


def _over_budget_alone(units: list[Unit], measure: Measure, budget: float) -> set[Unit]:
    if not units or measure(units) <= budget:
        return set()
    if len(units) == 1:
        return set(units)
    halves = units[: len(units) // 2], units[len(units) // 2 :]
    return {unit for half in halves for unit in _over_budget_alone(half, measure, budget)}


def _knapsack(loads: dict[Unit, float], work: dict[Unit, int], room: float) -> set[Unit]:
    """Return the units with the most work whose loads fit in `room`."""
    sizes = {u: math.ceil(_CELLS * load / room) for u, load in loads.items() if load < room}
    best, taken = np.zeros(_CELLS + 1), []
    for unit, size in sizes.items():
        with_it = np.full_like(best, -1)
        with_it[size:] = best[: len(best) - size] + work[unit]
        taken.append(with_it > best)
        best = np.maximum(best, with_it)
    packed, left = set(), _CELLS
    for (unit, size), takes in reversed(list(zip(sizes.items(), taken, strict=True))):
        if takes[left]:
            packed.add(unit)
            left -= size
    return packed


class Evaluator:
    """Measures candidates against float64, at every shape of the case's ranges."""

    def __init__(
        self, mixer: Mixer, budget: float, backend: Backend | None, report: Progress
    ) -> None:
        self.mixer, self.passes = mixer, 0
        by_module = mixer.usage.by_module
        self.work = {unit: sum(by_module[name].work for name in unit) for unit in mixer.units}
        self._budget, self._backend, self._report = budget, backend, report
        reference = Forward(Reference(mixer.frozen, mixer.device))
        input_sets = sorted(
            mixer.frozen.input_sets, key=lambda p: sum(t.numel() for t in p.tensors)
        )
        self._expected = {
            input_set: ReferenceOutputs(reference.observe(input_set).outputs)
            for input_set in input_sets
        }
        self._known: dict[Selection, float] = {}

    def selection(self, low: Collection[Unit]) -> Selection:
        kept = [unit for unit in self.mixer.units if unit not in low]
        return self.mixer.keeping(kept) if low else Selection((ROOT,))

    def error(self, low: Collection[Unit]) -> float:
        count = f"{len(low)} of {len(self.mixer.units)} modules"
        return self.error_of(self.selection(low), f"{count} in {self.mixer.precision.name}")

    def routine(self, low: Collection[Unit]) -> Forward:
        return Forward(self.mixer.mixed(self.selection(low)))

    def error_of(self, selection: Selection, label: str = "checking") -> float:
        if selection not in self._known:
            # Halving takes about this many passes. A knapsack takes more, and slows the bar.
            halvings = len(self.mixer.units).bit_length()
            expected = max(4 * halvings, self.passes + halvings)
            self._report(self.passes, expected, f"pass {self.passes + 1}: {label}")
            self.passes += 1
            try:
                self._known[selection] = self._measure(self.mixer.mixed(selection))
            except Exception:  # An op has no 16-bit kernel, or got tensors of two dtypes.
                self._known[selection] = math.inf
        return self._known[selection]

    def _measure(self, prepared: Mixed) -> float:
        worst = 0.0
        for input_set, expected in self._expected.items():
            worst = max(worst, expected.error(prepared.run(input_set)))
            if worst > self._budget:
                return worst
        if self._backend is None:
            return worst
        torch.compiler.reset()
        with torch.no_grad(), prepared.arithmetic():
            routine = Forward(prepared, self._backend.compile(prepared.program()))
        errors = (
            expected.error(routine.observe(input_set).outputs)
            for input_set, expected in self._expected.items()
        )
        return max(worst, *errors)
