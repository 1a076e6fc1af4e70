"""Paired timing: baseline and candidate take turns, so that a noisy machine slows both alike."""

import contextlib
import gc
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import special

from toolkit.base.rows import Record
from toolkit.timing.allocator import PAGE_FAULT_S, keeping_freed_memory, page_faults

# A block is shorter than a scheduler's time slice, so both halves of most pairs see the same load.
BLOCK_S = 0.002
# Each block opens with untimed calls. They refill the caches and outlast the other side's threads,
# which keep spinning for some milliseconds. A much longer call needs no lead-in.
LEAD_IN_S = 0.0005
THREADED_LEAD_IN_S = 0.01
LONG_CALL_S = 0.05
WARM_UP_S = 0.01
# Stopping at the first tight interval would favour lucky ones, so stopping is tried seldom: first
# after this long and this many pairs, then each time that there are half as many again.
FIRST_LOOK_S, FIRST_LOOK_PAIRS, LOOK_GROWTH = 0.1, 6, 1.5
# Timing stops at this half-width of the interval. Near a speed-up of 1, it must show which
# side is faster. Far from 1 it need only fix the second digit, so it is a share of the distance.
TIGHTEST, LOOSEST, SHARE_OF_EFFECT = 0.0125, 0.035, 0.2
# Nobody will choose a trial whose speed-up is surely below this, so it gets less of the budget.
CLEARLY_SLOWER, SHARE_WHEN_SLOWER = 2 / 3, 0.2
# Memory placement makes two copies of one model differ by about this much. More pairs cannot
# remove that difference, so no interval is narrower.
RESOLUTION = 0.01
INCONCLUSIVE_WIDTH = 1.10
# A 95th percentile needs this many calls before one of them lies beyond it.
FEWEST_CALLS_FOR_P95 = 20


@dataclass(frozen=True)
class Work:
    """Something to time."""

    next_call: Callable[[], Callable[[], object]]
    """Returns the next call to time. It runs outside the timer."""
    block: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    """Surrounds each run of consecutive calls."""


@dataclass(frozen=True)
class Timing:
    """Seconds per call, block by block. Without a baseline, its list is empty."""

    baseline: list[list[float]]
    candidate: list[list[float]]

    @property
    def latency_ms(self) -> float:
        return 1e3 * float(np.median(np.concatenate(self.candidate)))

    def latencies(self) -> Record:
        """The columns that are times, without the speed-up."""
        record: Record = {"latency_ms": self.latency_ms}
        if len(calls := np.concatenate(self.candidate)) >= FEWEST_CALLS_FOR_P95:
            record["latency_p95_ms"] = 1e3 * float(np.percentile(calls, 95))
        if self.baseline:
            record["baseline_ms"] = 1e3 * float(np.median(np.concatenate(self.baseline)))
        return record

    def record(self) -> Record:
        """The latencies, and the speed-up with its interval."""
        record = self.latencies()
        if not self.baseline:
            return record
        if len(ratios := self.log_ratios()) == 1:  # One pair has no interval.
            return record | {"speedup": math.exp(ratios[0]), "inconclusive": True}
        low, speedup, high = self.interval()
        return record | {
            "speedup": math.exp(speedup),
            "speedup_low": math.exp(low),
            "speedup_high": math.exp(high),
            "inconclusive": math.exp(high - low) > INCONCLUSIVE_WIDTH,
        }

    def interval(self) -> tuple[float, float, float]:
        """Return the logarithms of the speed-up and its interval, as `(low, median, high)`."""
        low, middle, high = median_interval(self.log_ratios())
        below, above = math.hypot(middle - low, RESOLUTION), math.hypot(high - middle, RESOLUTION)
        return middle - below, middle, middle + above

    def is_tight(self) -> bool:
        """Whether more pairs would tell nobody anything."""
        low, middle, high = median_interval(self.log_ratios())
        return high - low <= 2 * min(max(SHARE_OF_EFFECT * abs(middle), TIGHTEST), LOOSEST)

    def samples(self) -> list[Record]:
        return [
            {
                "pair": pair,
                "baseline_ms": 1e3 * statistics.median(self.baseline[pair])
                if self.baseline
                else None,
                "latency_ms": 1e3 * statistics.median(block),
            }
            for pair, block in enumerate(self.candidate)
        ]

    def log_ratios(self) -> list[float]:
        medians = [statistics.median(block) for block in self.candidate]
        bases = [statistics.median(block) for block in self.baseline] or [1.0] * len(medians)
        return [math.log(base / median) for base, median in zip(bases, medians, strict=True)]


def median_interval(values: Sequence[float]) -> tuple[float, float, float]:
    """Return `(low, median, high)`. The 95% interval comes from order statistics."""
    ordered, count = sorted(values), len(values)
    middle = statistics.median(ordered)
    outside = int(np.searchsorted(special.bdtr(np.arange(count), count, 0.5), 0.025, "right"))
    if outside:
        return ordered[outside - 1], middle, ordered[count - outside]
    # Under six values even the extremes cover less than 95%, so Student's t is used.
    margin = float(special.stdtrit(count - 1, 0.975)) * statistics.stdev(values) / math.sqrt(count)
    return min(ordered[0], middle - margin), middle, max(ordered[-1], middle + margin)


@dataclass(frozen=True)
class StoppingRule:
    budget_s: float
    is_enough: Callable[[Timing, float], bool]
    """Decides at each look, from the pairs so far and the seconds that they took."""
    fewest_pairs: int = 3
    """These are timed even if they overrun the budget."""
    first_look_pairs: int = FIRST_LOOK_PAIRS


def time_pair(
    baseline: Work | None,
    candidate: Work,
    device: torch.device,
    budget_s: float,
    fewest_pairs: int = 3,
    warm: bool = False,
) -> Timing:
    """Alternate blocks until the interval is tight or the budget is spent."""

    def is_enough(timing: Timing, spent: float) -> bool:
        high = median_interval(timing.log_ratios())[-1]
        slower = baseline is not None and high < math.log(CLEARLY_SLOWER)
        return timing.is_tight() or (slower and spent > SHARE_WHEN_SLOWER * budget_s)

    rule = StoppingRule(budget_s, is_enough, fewest_pairs)
    return time_until(rule, baseline, candidate, device, warm)


def time_until(
    rule: StoppingRule, baseline: Work | None, candidate: Work, device: torch.device, warm: bool
) -> Timing:
    """`warm` says that both have run before, so that a long call is not spent on warming up."""
    timing = Timing([], [])
    works = [(candidate, timing.candidate), *([(baseline, timing.baseline)] if baseline else [])]
    with _without_garbage_collection(), keeping_freed_memory():
        begun = time.perf_counter()
        order = random.Random(begun)  # A fixed order could fall in step with periodic noise.
        order.shuffle(works)
        sides = [(_Blocks(work, device, rule.budget_s, warm), found) for work, found in works]
        start, next_look = time.perf_counter(), rule.first_look_pairs
        while True:
            for blocks, found in sides:
                found.append(blocks.run())
            pairs, spent = len(timing.candidate), time.perf_counter() - start
            # Every second pair mirrors the one before it, so that a steady drift favours neither.
            if pairs % 2 or order.random() < 0.5:
                sides.reverse()
            if pairs >= rule.fewest_pairs and time.perf_counter() - begun > rule.budget_s:
                return timing
            if pairs >= next_look and spent > FIRST_LOOK_S:
                if rule.is_enough(timing, spent):
                    return timing
                next_look = max(FIRST_LOOK_PAIRS, math.ceil(LOOK_GROWTH * pairs))
                gc.collect(0)


class _Blocks:
    def __init__(self, work: Work, device: torch.device, budget_s: float, warm: bool) -> None:
        self._work = work
        self._device = device if device.type == "cuda" else None
        with work.block():
            faults = page_faults()
            calls = self._calls_for(min(WARM_UP_S, budget_s))
            warm &= PAGE_FAULT_S * (page_faults() - faults) < RESOLUTION * sum(calls)
        threaded = torch.get_num_threads() > 1 and device.type == "cpu"
        self._lead_in = THREADED_LEAD_IN_S if threaded else LEAD_IN_S
        self._long = min(calls) > LONG_CALL_S
        self._warm_up_calls = calls if warm and self._long else []

    def run(self) -> list[float]:
        if calls := self._warm_up_calls:
            self._warm_up_calls = []
            return calls
        with self._work.block():
            if not self._long:
                self._calls_for(self._lead_in)
            return self._calls_for(BLOCK_S)

    def _calls_for(self, seconds: float) -> list[float]:
        next_call, device, clock = self._work.next_call, self._device, time.perf_counter
        times, end = [], clock() + seconds
        while True:
            call = next_call()
            if device:
                torch.cuda.synchronize(device)
            start = clock()
            call()
            if device:
                torch.cuda.synchronize(device)
            stop = clock()
            times.append(stop - start)
            if stop >= end:
                return times


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
