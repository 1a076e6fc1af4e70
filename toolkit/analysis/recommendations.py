"""Recommends the fastest choice for each case, and lists the reasons to doubt it."""

from dataclasses import dataclass

import pandas as pd

from toolkit.analysis.groups import titles
from toolkit.analysis.ranking import ranked
from toolkit.analysis.wording import Row, choice_label, marks, records, tally
from toolkit.base.precisions import FP32

BASELINE_BACKEND = "eager"
BASELINE = f"{BASELINE_BACKEND} {FP32.name}"


@dataclass(frozen=True)
class Caveat:
    """A reason to doubt a recommendation."""

    brief: str
    """A word or two, for a chart."""
    detail: str = ""
    """What follows them where there is room."""

    def __str__(self) -> str:
        return self.brief + self.detail


_CAVEATS = {
    "weak": Caveat("weak check", ": a wrong answer would have passed too"),
    "inconclusive": Caveat("inconclusive timing"),
    "mutates": Caveat("changes its inputs"),
    "launch-bound": Caveat("launch-bound"),
}


@dataclass(frozen=True)
class Recommendation:
    title: str
    row: Row | None
    """The row that `best` picks for the case, if any."""
    caveats: list[Caveat]
    """If there is no row, these say why."""

    @property
    def caveats_text(self) -> str:
        return "; ".join(map(str, self.caveats))


def recommend(rows: pd.DataFrame, budget: float | None = None) -> list[Recommendation]:
    """Return a recommendation for each group of `current` rows."""
    candidates = ranked(rows)
    if budget is not None:
        candidates = candidates[candidates["error"] <= budget]
    ranks: dict[int, list[Row]] = {}
    for row in records(candidates):
        ranks.setdefault(row["group"], []).append(row)
    exclusions = _exclusions(rows[~rows["group"].isin(ranks)], budget)
    return [
        Recommendation(title, ranks[group][0], _ties(ranks[group]) + _doubts(ranks[group]))
        if group in ranks
        else Recommendation(title, None, [Caveat(tally(exclusions[group]))])
        for group, title in titles(rows).items()
    ]


def _ties(ranking: list[Row]) -> list[Caveat]:
    winner, *others = ranking
    if pd.isna(winner["speedup"]):
        return [Caveat("no speed-up to rank by, so ranked by latency")]
    # Eager fp32 is 1 by definition. Its own row shows only how noisy the machine was.
    low, high = winner["speedup_low"], winner["speedup_high"]
    if is_baseline(winner):
        low = high = 1.0
    rivals = [BASELINE] if low <= 1 <= high and not is_baseline(winner) else []
    runner_up = next((row for row in others if not is_baseline(row)), None)
    if runner_up and runner_up["speedup_high"] >= low:
        rivals.append(choice_label(runner_up))
    found = [Caveat("tied", f" with {' and '.join(rivals)}")] if rivals else []
    return [*found, Caveat(f"slower than {BASELINE}")] if high < 1 else found


def _doubts(ranking: list[Row]) -> list[Caveat]:
    winner = ranking[0]
    found = [_CAVEATS[mark] for mark in marks(winner) if mark in _CAVEATS]
    if not winner["within_tolerance"]:
        within = next((choice_label(row) for row in ranking if row["within_tolerance"]), None)
        other = f"{within} is the fastest to meet it" if within else "no ok choice meets it"
        found.append(Caveat("misses your tolerance", f" ({other})"))
    return found


def is_baseline(row: Row) -> bool:
    plain = row["backend"] == BASELINE_BACKEND and row["options"] in ("", "{}")
    return plain and row["precision"] == FP32.name


def _exclusions(rows: pd.DataFrame, budget: float | None) -> dict[int, list[str]]:
    """Return, for each group, the reason why each of its rows is not recommended."""
    excluded = "not timed" if budget is None else "over the error budget"
    reasons = rows["emulated"].map({True: "emulated", False: excluded})
    reasons = reasons.mask(rows["speedup"].isna() & rows["latency_ms"].isna(), "not timed")
    found: dict[int, list[str]] = {}
    words = rows["status"].where(rows["status"] != "ok", reasons)
    for group, word in zip(rows["group"], words, strict=True):
        found.setdefault(group, []).append(word)
    return found
