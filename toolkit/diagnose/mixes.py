"""The worker's search for mixes by layer that keep a score, or an error, within a limit.

Scoring a mix takes a pass over the data, and a score moves in steps. So the output's error ranks
the layers, as in `repair`, and the score decides how many of them can stay in the precision.
"""

import bisect
import functools
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Protocol

from torch import nn

from toolkit.backends.contract import Backend
from toolkit.base.precisions import Precision
from toolkit.cases.case import Case
from toolkit.diagnose.mixing import Mixer, mixed_model
from toolkit.diagnose.planning import float32_copy
from toolkit.diagnose.quantised import LayerEvaluator
from toolkit.diagnose.search import Evaluator, Measure, choose, kept_share, loads_of
from toolkit.diagnose.selection import Selection, Unit
from toolkit.judge.modes import Forward
from toolkit.precision.quantised import PLAN, Plan
from toolkit.runner.progress import Progress
from toolkit.trial.case_cache import CaseCache

# The backend rounds differently from the simulation, and other data scores differently. Each mix
# has this share of the error of the one before it.
_SAFER, _MIXES = 0.6, 3
_MARGIN = 0.9
_MOST_RETURNED = 3


@dataclass(frozen=True)
class Aim:
    limit: float
    drop: str = ""
    """The column of a score that the limit binds. If it is empty, the limit is on the error."""
    most_kept: float = 0.9
    """A mix that keeps a larger share of the work in float32 is too slow to want."""


@dataclass(frozen=True)
class Mix:
    kept: tuple[str, ...]
    """The modules that stay in float32."""
    keep_low: tuple[str, ...]
    """Submodules of those that do not."""
    share: float
    """The kept modules' share of the floating-point operations."""

    @classmethod
    def read(cls, saved: dict[str, Any]) -> "Mix":
        return cls(tuple(saved["kept"]), tuple(saved["keep_low"]), saved["share"])


class _Mixes(Protocol):
    work: dict[Unit, int]

    def error(self, low: Collection[Unit]) -> float: ...

    def routine(self, low: Collection[Unit]) -> Forward: ...

    def selection(self, low: Collection[Unit]) -> Selection: ...


def model_of(case: Case, precision: Precision, mix: Mix) -> nn.Module:
    """A copy of the case's model. A quantised one needs the case's calibration too."""
    if not precision.quantised:
        return mixed_model(case, precision, Selection(mix.kept, mix.keep_low))
    model = float32_copy(case)
    vars(model)[PLAN] = Plan(precision.name, mix.kept, b"")
    return model


def find_mixes(
    case: CaseCache,
    report: Progress,
    backend: Backend,
    precision: Precision,
    aim: Aim,
) -> list[Mix]:
    """Return the mix that keeps the least work in float32, and then safer ones."""
    mixes: _Mixes
    if precision.quantised:
        mixes = LayerEvaluator(case.frozen, case.device, report, precision, backend, case.quantiser)
    else:
        mixes = Evaluator(Mixer(case.frozen, precision, case.device), math.inf, None, report)
    work = mixes.work

    @functools.cache
    def passes(low: frozenset[Unit]) -> bool:
        def announce() -> None:
            report(0, 1, f"scoring {len(low)} of {len(work)} modules in {precision.name}")

        if math.isinf(mixes.error(low)):
            return False
        score = case.scorer(announce).score(mixes.routine(low), announce)
        return not score.nonfinite_batches and getattr(score, aim.drop) <= aim.limit

    if aim.drop:
        lows = choose_by_score(work, mixes.error, passes, aim.most_kept)
    else:
        lows = [choose(work, mixes.error, _MARGIN * aim.limit * _SAFER**n) for n in range(_MIXES)]
    found = []
    for low in lows:
        selection, share = mixes.selection(low), kept_share(work, low)
        if len(low) < len(work) and share <= aim.most_kept:
            found.append(Mix(selection.keep_fp32, selection.keep_low, share))
    return list(dict.fromkeys(found))


def choose_by_score(
    work: dict[Unit, int],
    error: Measure,
    passes: Callable[[frozenset[Unit]], bool],
    most_kept: float,
) -> list[set[Unit]]:
    """Return the units to leave in the precision, and then ever fewer of them.

    All of them together are known to fail, if only on the backend or on other data.
    """
    loads = loads_of(list(work), error)
    order = sorted(work, key=lambda unit: loads[unit] / max(1, work[unit]))
    sizes = [n for n in range(1, len(order)) if kept_share(work, order[:n]) <= most_kept]
    if not sizes or not passes(frozenset(order[: sizes[0]])):
        return []
    size = sizes[bisect.bisect(sizes, False, 1, key=lambda n: not passes(frozenset(order[:n]))) - 1]
    low, (offender, *later) = frozenset(order[:size]), order[size:]
    # A small unit ranks last with a modest load, so it may be kept only for its place in the order.
    harmless = [unit for unit in later if loads[unit] < loads[offender]]
    for unit in sorted(harmless, key=lambda unit: -work[unit])[:_MOST_RETURNED]:
        low = low | {unit} if passes(low | {unit}) else low
    lows = [[unit for unit in order if unit in low]]
    while len(lows) < _MIXES:
        safer, room = list(lows[-1]), _SAFER**2 * sum(loads[unit] for unit in lows[-1])
        while sum(loads[unit] for unit in safer) > room:
            safer.pop()
        lows.append(safer)
    return [set(units) for units in lows]
