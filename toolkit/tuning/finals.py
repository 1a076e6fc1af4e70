"""Times the finalists afresh against each other. The search's leader may owe its place to luck."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from toolkit.backends.contract import Backend
from toolkit.base.precisions import Precision
from toolkit.cases.frozen import FrozenCase
from toolkit.runner.progress import Progress
from toolkit.timing.paired import FIRST_LOOK_PAIRS, Timing, time_pair
from toolkit.trial.case_cache import CaseCache
from toolkit.trial.stages import cache_for, compile_routine

_SECONDS = 8.0

Finalist = tuple[Backend, Precision, FrozenCase | None]
"""With the case of a mix, or else None."""


@dataclass(frozen=True)
class Pairing:
    """One finalist against another, by their places in the list."""

    winner: int
    loser: int
    speedup: float
    """The winner's over the loser, with its 95% interval."""
    low: float
    high: float


def time_finalists(
    case: CaseCache, report: Progress, finalists: Sequence[Finalist]
) -> list[Pairing]:
    """This runs in a worker. Each meets the winner so far, and must be surely faster to win.

    So a tie goes to the earlier in the list. The last pairing has the overall winner.
    """
    works = []
    for done, (backend, precision, mixed) in enumerate(finalists):
        report(done, len(finalists), f"building {backend.name} {precision.name}")
        own = cache_for(mixed, case.device) if mixed else case
        works.append(compile_routine(own, backend, precision).work(own.frozen.input_sets[0]))
    pairings, leader = [], 0
    for other in range(1, len(works)):
        report(other, len(works), "timing")
        timing = time_pair(works[leader], works[other], case.device, _SECONDS, FIRST_LOOK_PAIRS)
        pairings.append(_pairing(timing, leader, other))
        leader = pairings[-1].winner
    return pairings


def _pairing(timing: Timing, leader: int, other: int) -> Pairing:
    low, middle, high = map(math.exp, timing.interval())
    if low > 1:
        return Pairing(other, leader, middle, low, high)
    return Pairing(leader, other, 1 / middle, 1 / high, 1 / low)
