"""Decides what to try next from the results so far. It runs nothing itself."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from toolkit.backends.partition import PartitioningBackend
from toolkit.base.precisions import CALIBRATORS, FP32, PRECISIONS, find_precision
from toolkit.diagnose.mixes import Aim, Mix
from toolkit.tuning.budget import Budget
from toolkit.tuning.candidates import Candidate, Menu, Result

# Another option, or another timing, seldom gains more than this.
_WITHIN_REACH = 1.2
# Each layer in float32 costs speed, so a mix needs this lead to start from.
_LEAD_FOR_A_MIX = 1.1
# Beyond this share of the work in float32, the conversions eat what is left of the gain.
_MOST_KEPT = 0.8
# Every look at the held-out data is another chance for luck. After these, nothing narrow gets one.
_MOST_REFUTED = 3
_FINALISTS = 3
_MENDED_BY_A_MIX = ("ok", "nonfinite", "ill_conditioned")


@dataclass(frozen=True)
class LayerSearch:
    """Find which layers of a candidate that misses the budget must stay in float32."""

    parent: Candidate

    @property
    def label(self) -> str:
        return f"finding the layers to keep in fp32 for {self.parent.label}"


Step = Candidate | LayerSearch


@dataclass
class Standings:
    budget: Budget
    has_modules: bool
    """Whether the model can be changed layer by layer. An ONNX file and a rewrite cannot."""
    menu: Menu = field(default_factory=lambda: Menu([], []))
    results: dict[Candidate, Result] = field(default_factory=dict)
    mixes: dict[Candidate, list[Mix]] = field(default_factory=dict)
    """What each layer search found, with the fewest kept layers first."""
    refuted: dict[Candidate, Result] = field(default_factory=dict)
    """The confirmations that failed."""

    @property
    def is_out_of_looks(self) -> bool:
        return len(self.refuted) >= _MOST_REFUTED

    def passes(self, result: Result) -> bool:
        candidate, precision = result.candidate, result.candidate.precision
        is_narrow = precision.quantised or precision.is_16_bit
        if candidate in self.refuted or (is_narrow and self.is_out_of_looks):
            return False
        return result.is_usable and result.cost <= self.budget.value

    def passing(self) -> list[Result]:
        """The results within the budget, fastest first."""
        return sorted(filter(self.passes, self.results.values()), key=lambda r: -r.speedup)

    def finalists(self) -> list[Result]:
        """The fastest, and those that timing's noise may have put behind it.

        Candidates that cannot be bundled count only if no other passes.
        """
        passing = self.passing()
        passing = [r for r in passing if r.candidate.backend.can_bundle] or passing
        close = [r for r in passing if _WITHIN_REACH * r.speedup >= passing[0].speedup]
        return close[:_FINALISTS]

    def next_steps(self) -> list[Step]:
        """All that is still worth running, with the likeliest gain for its time first."""
        firsts = [group[0] for group in self.menu.groups if self._may_win(group[0])]
        bundling = [candidate for candidate in firsts if candidate.backend.can_bundle]
        steps: list[Step] = [
            *(candidate for candidate in bundling if candidate.backend.reads_onnx),  # Quick builds.
            *self._other_calibrators(),
            *bundling,
            *self._other_options(),
            *self._mixes(),
            *firsts,
            *self._workarounds(),
        ]
        return [step for step in dict.fromkeys(steps) if not self._is_done(step)]

    def aim_for(self, parent: Candidate) -> Aim:
        """What a mix must reach. Its time lies between its precision's and float32's, by work."""
        result, budget = self.results[parent], self.budget
        wide = self.results.get(replace(parent, precision=FP32))
        narrow_s, wide_s = 1 / result.speedup, 1 / (wide.speedup if wide and wide.speedup else 1)
        allowed_s = 1 / max(1.0, self._to_beat(parent))
        most_kept = _MOST_KEPT
        if wide_s > narrow_s:
            most_kept = min(most_kept, (allowed_s - narrow_s) / (wide_s - narrow_s))
        if budget.is_on_score:
            return Aim(budget.value, budget.metric, most_kept)
        # The search measures `error`, which the other columns follow in proportion.
        is_scaled = budget.metric != "error" and 0 < result.cost < math.inf
        scale = result.row["error"] / result.cost if is_scaled else 1
        return Aim(budget.value * scale, most_kept=most_kept)

    def _is_done(self, step: Step) -> bool:
        return step.parent in self.mixes if isinstance(step, LayerSearch) else step in self.results

    def _to_beat(self, candidate: Candidate) -> float:
        """The best speed-up so far. What can be bundled competes only with its own kind."""
        bundles = candidate.backend.can_bundle
        rivals = (r for r in self.passing() if r.candidate.backend.can_bundle or not bundles)
        return next((result.speedup for result in rivals), 0.0)

    def _has_lost(self, candidate: Candidate) -> bool:
        result = self.results.get(candidate)
        return bool(result and 0 < _WITHIN_REACH * result.speedup < self._to_beat(candidate))

    def _may_win(self, candidate: Candidate) -> bool:
        precision = candidate.precision
        if precision.quantised and not precision.calibrator:
            # Scaling at each call does static int8's work, and more.
            return not self._has_lost(replace(candidate, precision=PRECISIONS[precision.quantised]))
        if candidate.backend.runs_eagerly:  # It is the last resort, for when no compiler helps.
            return all(r.candidate.backend.runs_eagerly for r in self.passing() if r.speedup > 1)
        return True

    def _other_options(self) -> Iterator[Candidate]:
        for first, *others in self.menu.groups:
            if first in self.results and not self._has_lost(first):
                yield from others

    def _fast_misses(self, lead: float) -> list[Result]:
        """The results that would take the lead if only they were accurate, fastest first."""
        if self.is_out_of_looks:
            return []
        misses = [
            result
            for result in self.results.values()
            if result.row["status"] in _MENDED_BY_A_MIX
            and not (self.passes(result) or result.row["emulated"])
            and result.speedup > lead * max(1.0, self._to_beat(result.candidate))
        ]
        return sorted(misses, key=lambda result: -result.speedup)

    def _other_calibrators(self) -> Iterator[Candidate]:
        """Try the next calibrator, unless the last change of calibrator did harm."""
        for result in self._fast_misses(lead=1) if self.has_modules else ():
            candidate, precision = result.candidate, result.candidate.precision
            if candidate.mix or precision.calibrator in ("", CALIBRATORS[-1]):
                continue
            if result is self._best_calibrated(candidate):
                following = CALIBRATORS[CALIBRATORS.index(precision.calibrator) + 1]
                name = f"{precision.quantised}:calibrator={following}"
                yield replace(candidate, precision=find_precision(name))

    def _best_calibrated(self, candidate: Candidate) -> Result:
        """The most accurate result among those that differ from this one only in calibrator."""

        def kind(one: Candidate) -> object:
            precision = one.precision
            return one.spec, one.mix, (precision.calibrator and precision.quantised) or precision

        alike = (r for c, r in self.results.items() if kind(c) == kind(candidate))
        return min(alike, key=lambda r: ((self.refuted.get(r.candidate) or r).cost, r.row["error"]))

    def _mixes(self) -> Iterator[Step]:
        for result in self._fast_misses(_LEAD_FOR_A_MIX) if self.has_modules else ():
            parent, precision = result.candidate, result.candidate.precision
            if parent.mix or not (precision.quantised or precision.is_16_bit):
                continue
            if result is self._best_calibrated(parent):
                yield LayerSearch(parent)
                yield from self._next_mix(result)

    def _next_mix(self, parent: Result) -> Iterator[Candidate]:
        """Go to a safer mix only when the one before it was fast enough, but inaccurate."""
        misses = [result.candidate for result in self._fast_misses(lead=1)]
        for mix in self.mixes.get(parent.candidate, ()):
            yield (candidate := replace(parent.candidate, mix=mix))
            if candidate not in misses:
                return

    def _workarounds(self) -> Iterator[Candidate]:
        """Split a graph that was refused, and autocast a model that does not run in 16 bits."""
        for candidate, result in self.results.items():
            backend, precision = candidate.backend, candidate.precision
            status = result.row["status"]
            refused = status == "unsupported" and result.row["stage"] == "compile"
            if refused and self.has_modules and isinstance(backend, PartitioningBackend):
                yield replace(candidate, backend=replace(backend, partial=True))
            if status == "error" and precision.is_16_bit and self.has_modules and not candidate.mix:
                autocast = (p for p in PRECISIONS.values() if p.autocast)
                same = next(p for p in autocast if p.compute == precision.compute)
                yield replace(candidate, precision=same)
