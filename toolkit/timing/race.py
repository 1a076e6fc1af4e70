"""Spends timing where it decides something: more on a possible leader, and less on a loser.

A trial that stopped as soon as its pairs looked slow would be recorded as slower than it is. So a
pilot, whose pairs are then dropped, finds how far behind the trial is. That sets how narrow its
interval must be, and timing stops on the interval's width.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from toolkit.base.settings import USUAL_TIMING_S
from toolkit.timing.paired import (
    FIRST_LOOK_PAIRS,
    INCONCLUSIVE_WIDTH,
    LOOK_GROWTH,
    SHARE_WHEN_SLOWER,
    StoppingRule,
    Timing,
    Work,
    time_pair,
    time_until,
)

LONGEST_S = 10.0
_PILOT_S = 0.03
# A loser's interval may be this share of its distance from the leader wide.
_SHARE_OF_GAP = 0.75
# A trial this many times slower than the leader may stop at four pairs, two in each order.
_FAR_BEHIND = 2.0
# A slow trial whose first call took this many times a rival's latency needs no pilot, and may stop
# at two pairs. If those are much faster, that call did one-off work, and they serve as the pilot.
_SLOW_CALL_MS, _HOPELESS = 500.0, 6.0


@dataclass(frozen=True)
class Rival:
    """Another way to run the same case."""

    least_speedup: float
    """The low end of its interval."""
    latency_ms: float = math.inf
    error: float = 0.0


def race(
    baseline: Work,
    candidate: Work,
    device: torch.device,
    rivals: Sequence[Rival],
    first_call_ms: float,
    budget_s: float = LONGEST_S,
    warm: bool = False,
) -> Timing:
    """Time until the interval is conclusive, or narrow enough to show that a rival is faster."""
    if not rivals:
        return time_until(_rule(-math.inf, 0.0, budget_s), baseline, candidate, device, warm)
    leader = math.log(max(rival.least_speedup for rival in rivals))
    hopeless_ms = max(_SLOW_CALL_MS, _HOPELESS * min(rival.latency_ms for rival in rivals))

    def is_settled(timing: Timing, spent: float) -> bool:
        return timing.interval()[-1] < leader or timing.latency_ms < hopeless_ms / 2

    if first_call_ms > hopeless_ms:
        briefly = StoppingRule(budget_s, is_settled, first_look_pairs=2)
        pilot = time_until(briefly, baseline, candidate, device, warm)
        if pilot.latency_ms >= hopeless_ms / 2:
            return pilot
    else:
        pilot = time_pair(baseline, candidate, device, _PILOT_S, fewest_pairs=1, warm=warm)
    gap = leader - statistics.median(pilot.log_ratios())
    return time_until(_rule(leader, gap, budget_s), baseline, candidate, device, warm=True)


def _rule(leader: float, gap: float, budget_s: float) -> StoppingRule:
    """`leader` is the speed-up to beat and `gap` the pilot's distance from it, as logarithms."""

    def is_enough(timing: Timing, spent: float) -> bool:
        low, _, high = timing.interval()
        has_lost = high - low < _SHARE_OF_GAP * gap and high < leader
        if has_lost and spent > SHARE_WHEN_SLOWER * USUAL_TIMING_S:
            return True
        if len(timing.candidate) < FIRST_LOOK_PAIRS:
            return False
        next_look_is_late = LOOK_GROWTH * spent > USUAL_TIMING_S
        is_conclusive = math.exp(high - low) <= INCONCLUSIVE_WIDTH
        return timing.is_tight() or (is_conclusive and next_look_is_late)

    first_look = 4 if gap > math.log(_FAR_BEHIND) else FIRST_LOOK_PAIRS
    return StoppingRule(budget_s, is_enough, first_look_pairs=first_look)
