"""Decides whether a trial's speed-up changed by more than it does between identical runs.

A row's own interval covers one process for a few seconds. Another process lays its memory out
differently and meets the machine in another state, so reruns scatter far more widely than that.
All arithmetic here is on logarithms of ratios. `benchmarks/compare.py` checks the constants.
"""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass

from toolkit.analysis.comparison_pairs import Pair, Runs
from toolkit.analysis.ranking import is_baseline

# A gate looks at many trials at once, so each gets a 99.9% interval, where a row has a 95% one.
_Z_GATE, _Z_ROW = 3.29, 1.96
# The standard deviation of a speed-up between processes, beyond its own interval, when the state
# of the machine plays no part. Twice what reruns of eager fp32 against itself show.
RERUN_SPREAD = 0.015
# A busy neighbour slows different kernels by different amounts. This much of the scatter of the
# baselines comes through in a speed-up, beyond the scatter that `RERUN_SPREAD` already allows for.
SENSITIVITY = 0.7
_CALM = 0.04
# Paired timing limits that effect. With this spread a change must pass 1.45x, which identical runs
# seldom do even on a virtual machine whose own speed varies twofold.
WIDEST_SPREAD = 0.08
# Where they do, the trial's own baseline moved too. With this share of that move as its spread, a
# change must pass the move one and a half times: one kernel can feel what another does not.
_SHARE_OF_MOVE = 1 / 3
# A few baselines can agree by luck, so their scatter is doubled at this many, and more below it.
_FEW_BASELINES, _MANY_BASELINES = 6, 20
# Those spreads are a guess about a trial, worth this many runs. Real repeats soon outweigh it.
_GUESS_WEIGHT = 2
# A smaller change is not worth failing a build for, however many repeats make it certain.
SMALLEST_CHANGE = math.log(1.05)
# `same` promises that a change of this size would have shown.
RULED_OUT = math.log(1.15)
# This is under `RULED_OUT`, so that such a slowdown of the baseline itself is flagged.
BASELINE_MOVE = math.log(1.10)
_LEVEL_WITH_BASELINE = math.log(1.025)
_BASELINE_LIBRARIES = {"torch", "cuda", "python"}


@dataclass(frozen=True)
class Speed:
    verdict: str = ""
    change: float = math.nan
    margin: float = math.nan
    note: str = ""


def baseline_change(pair: Pair) -> float:
    return _change(pair, "baseline_ms") if pair.same_work else math.nan


def unsteadiness(pairs: Iterable[Pair]) -> float:
    """Measure the machine's noise, as the scatter of the baselines' changes about their median.

    The upper quartile stands for it, so that a few baselines that really changed do not count.
    """
    timed = [pair for pair in pairs if pair.same_machine and not math.isnan(baseline_change(pair))]
    if not (changes := [baseline_change(pair) for pair in timed]):
        return 0.0
    middle = statistics.median(changes) if len(changes) > 1 else 0.0
    distances = sorted(abs(change - middle) for change in changes)
    quartile = distances[3 * (len(changes) - 1) // 4]
    scatter = quartile * (1 + _FEW_BASELINES / len(changes)) if len(changes) > 1 else 0.0
    if len(changes) >= _MANY_BASELINES or math.isclose(quartile, 0, abs_tol=1e-9):
        return scatter
    # A few baselines say little, but noise also shows in how far the slowest calls lag.
    sides = [runs for pair in timed for runs in (pair.old, pair.new)]
    lags = [_mean(_logs(s, "latency_p95_ms")) - _mean(_logs(s, "latency_ms")) for s in sides]
    return max(scatter, statistics.median([lag for lag in lags if lag >= 0] or [0.0]))


def judge_speed(pair: Pair, scatter: float) -> Speed:
    """Judge a pair's change in speed. `scatter` is the `unsteadiness` of the whole comparison."""
    change = _change(pair, "speedup")
    if math.isnan(change):
        timed = [not math.isnan(runs[-1]["latency_ms"]) for runs in (pair.old, pair.new)]
        if all(timed) or (any(timed) and pair.old[-1]["status"] == pair.new[-1]["status"]):
            return Speed("undecided", note="One side or both have no paired speed-up.")
        return Speed()
    if not pair.same_machine:
        return Speed("undecided", change, note="The machines differ, so speed is not judged.")
    if not pair.same_work:
        return Speed("undecided", note="The edit changed the work, so speed is not judged.")
    if is_baseline(pair.new[-1]):
        if abs(baseline_change(pair)) <= BASELINE_MOVE and scatter <= BASELINE_MOVE:
            return Speed("same")
        return Speed("undecided", note="It is its own baseline, so no ratio can judge it.")
    margin = _Z_GATE * _standard_error(pair, scatter)
    if math.isnan(margin):
        return Speed("undecided", change, note="A speed-up has no interval.")
    if abs(change) > max(margin, SMALLEST_CHANGE):
        if _baseline_explains(pair, change):
            note = "The speed-up changed with its baseline, and its own latency did not follow."
            return Speed("undecided", change, margin, note)
        return Speed("faster" if change > 0 else "slower", change, margin)
    return Speed("same" if abs(change) + margin < RULED_OUT else "undecided", change, margin)


def typical(runs: Runs, column: str) -> float:
    """Return the geometric mean, or NaN if a run has no value."""
    return runs[0][column] if len(runs) == 1 else math.exp(_mean(_logs(runs, column)))


def _standard_error(pair: Pair, scatter: float) -> float:
    sides = [_logs(runs, "speedup") for runs in (pair.old, pair.new)]
    widths = [
        (high - low) / (2 * _Z_ROW)
        for runs in (pair.old, pair.new)
        for low, high in zip(_logs(runs, "speedup_low"), _logs(runs, "speedup_high"), strict=True)
    ]
    guess = _mean([width**2 for width in widths]) + RERUN_SPREAD**2
    if not _runs_the_baselines_kernels(pair):
        # The scatter is of means over the repeats, and this variance is that of one run.
        runs = statistics.harmonic_mean([len(side) for side in sides])
        spread = min(SENSITIVITY * max(0, scatter * math.sqrt(runs) - _CALM), WIDEST_SPREAD)
        if spread:  # On such a machine, a baseline that moved means that the runs met two states.
            spread = max(spread, _SHARE_OF_MOVE * abs(baseline_change(pair)))
        guess += spread**2
    squares = sum((value - _mean(side)) ** 2 for side in sides for value in side)
    freedom = sum(len(side) - 1 for side in sides)
    variance = (_GUESS_WEIGHT * guess + squares) / (_GUESS_WEIGHT + freedom)
    return math.sqrt(variance * sum(1 / len(side) for side in sides))


def _runs_the_baselines_kernels(pair: Pair) -> bool:
    """Tell whether the trial was as fast as eager in fp32, so that noise affects both alike."""
    level = abs(_mean(_logs(pair.old, "speedup"))) < _LEVEL_WITH_BASELINE
    return level and pair.old[-1]["precision"] == "fp32"


def _baseline_explains(pair: Pair, change: float) -> bool:
    """Tell whether eager may be what changed, rather than the trial."""
    if not abs(baseline_change(pair)) > BASELINE_MOVE:
        return False
    own = -_change(pair, "latency_ms")
    if pair.edited or _BASELINE_LIBRARIES & pair.changed_versions.keys():
        return own * math.copysign(1, change) < SMALLEST_CHANGE
    # With the same libraries the machine is the likelier cause, and pairing cancels that.
    return abs(own) < SMALLEST_CHANGE and not _runs_the_baselines_kernels(pair)


def _change(pair: Pair, column: str) -> float:
    return _mean(_logs(pair.new, column)) - _mean(_logs(pair.old, column))


def _logs(runs: Runs, column: str) -> list[float]:
    return [math.log(row[column]) if 0 < row[column] < math.inf else math.nan for row in runs]


def _mean(values: list[float]) -> float:
    return sum(values) / len(values) if values else math.nan
