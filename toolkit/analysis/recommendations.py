"""Recommends the fastest choice for each case, and lists the reasons to doubt it."""

from dataclasses import dataclass

import pandas as pd

from toolkit.analysis.groups import titles
from toolkit.analysis.ranking import (
    DROPS,
    baseline_of,
    checked_budget,
    is_baseline,
    rankable,
    ranked,
    winners_first,
)
from toolkit.analysis.score_wording import drop_phrase
from toolkit.analysis.wording import (
    Row,
    choice_label,
    error_text,
    interval_text,
    latency_text,
    marks,
    records,
    speedup_text,
    tally,
)

_MOST_RIVALS = 3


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
    """The `ranked` row that wins the case, if any."""
    caveats: list[Caveat]
    """If there is no row, these say why."""

    @property
    def caveats_text(self) -> str:
        return "; ".join(map(str, self.caveats))

    def sentence(self, budget: float | None = None, metric: str = "error") -> str:
        """Give the choice, its speed-up and its cost."""
        kind = "a drop" if metric in DROPS else "an error"
        within = "" if budget is None else f" within {kind} of {budget:g}"
        if not (row := self.row):
            return f"{self.title}: no choice qualifies{within} ({self.caveats_text})."
        speedup, interval = speedup_text(row), interval_text(row)
        if is_baseline(row):
            speed = "which is the baseline"
        elif speedup:
            speed = f"at {speedup}{interval and f' ({interval})'} the speed of {baseline_of(row)}"
        else:
            speed = f"at {latency_text(row)} ms a call"
        error = error_text(row["error"])
        costs = [drop_phrase(row), error and f"error {error}"]
        cost = " and ".join(filter(None, costs[:1] if metric in DROPS else costs[::-1]))
        choice = f"{self.title}: the fastest choice{within} is {choice_label(row)}"
        return f"{choice}, {speed}{cost and f', with {cost}'}."

    def __str__(self) -> str:
        choice = choice_label(self.row) if self.row else "none"
        if self.row and (drop := drop_phrase(self.row)):
            doubts = self.caveats_text and f"; {self.caveats_text}"
            return f"{self.title}: {choice}, {drop}{doubts}"
        return f"{self.title}: {choice}" + (f" ({self.caveats_text})" if self.caveats else "")


def best(
    df: pd.DataFrame, budget: float | None = None, metric: str = "error", emulated: bool = False
) -> pd.DataFrame:
    """Return the fastest `ok` row of each case whose `metric` is at most `budget`.

        choice = best(df, budget=1e-3)
        print(choice.attrs["summary"])  # Each choice, with its ties and other doubts.

    Where the intervals of the fastest rows overlap, the most accurate of them wins. Where no row
    is surely faster than eager fp32, that wins. A case with no row in the budget is left out.

    For a case with data, `metric="score_drop"` bounds the loss of its score, and "score_drop_high"
    the upper end of that loss's interval. Eager fp32 counts as 0. Rows with no score are left out.

    Each distribution, mode, machine, device and thread count is ranked by itself, on the paired
    speed-up, or on latency where there is none. Of repeated trials the newest counts. Emulated
    rows take part only with `emulated=True`.
    """
    checked_budget(budget, metric)
    rows = rankable(df, metric, emulated, needs_metric=budget is not None)
    picks = recommend(rows, budget, metric, bool(emulated))
    chosen = df.iloc[[pick.row["position"] for pick in picks if pick.row]].copy()
    chosen.attrs["summary"] = "\n".join(map(str, picks))
    return chosen


def recommend(
    rows: pd.DataFrame, budget: float | None = None, metric: str = "error", emulated: bool = False
) -> list[Recommendation]:
    """Return a recommendation for each group of `current` rows."""
    candidates = ranked(rows, metric, emulated)
    if budget is not None:
        candidates = candidates[candidates[metric] <= budget]
    ranks: dict[int, list[Row]] = {}
    for row in records(winners_first(candidates, metric).reset_index(names="position")):
        ranks.setdefault(row["group"], []).append(row)
    exclusions = _exclusions(rows[~rows["group"].isin(ranks)], budget, metric, emulated)
    return [
        Recommendation(title, ranks[group][0], _caveats(ranks[group], budget, metric))
        if group in ranks
        else Recommendation(title, None, [Caveat(tally(exclusions[group]))])
        for group, title in titles(rows).items()
    ]


def _caveats(ranking: list[Row], budget: float | None, metric: str) -> list[Caveat]:
    found = _ties(ranking) + _doubts(ranking)
    if metric in DROPS and budget is not None and ranking[0]["score_drop_high"] > budget:
        detail = f": the drop's interval reaches past {budget:g}"
        return [Caveat("may be over budget", detail), *found]
    return found


def _ties(ranking: list[Row]) -> list[Caveat]:
    winner, *others = ranking
    if pd.isna(winner["speedup"]):
        return [Caveat("no speed-up to rank by, so ranked by latency")]
    low, high, baseline = winner["low"], winner["high"], baseline_of(winner)
    rivals = [baseline] if low <= 1 <= high and not is_baseline(winner) else []
    rivals += [choice_label(row) for row in others if row["high"] >= low and not is_baseline(row)]
    if len(rivals) > _MOST_RIVALS:
        rivals[_MOST_RIVALS - 1 :] = [f"{len(rivals) - _MOST_RIVALS + 1} others"]
    found = [Caveat("tied", f" with {' and '.join(rivals)}")] if rivals else []
    if high < 1:
        return [*found, Caveat(f"slower than {baseline}")]
    if low <= 1 and (others or not is_baseline(winner)):
        return [Caveat(f"nothing surely beats {baseline}"), *found]
    return found


def _doubts(ranking: list[Row]) -> list[Caveat]:
    winner = ranking[0]
    found = [_CAVEATS[mark] for mark in marks(winner) if mark in _CAVEATS]
    if not winner["within_tolerance"]:
        within = next((choice_label(row) for row in ranking if row["within_tolerance"]), None)
        other = f"{within} is the fastest to meet it" if within else "no ok choice meets it"
        found.append(Caveat("misses your tolerance", f" ({other})"))
    return found


def _exclusions(
    rows: pd.DataFrame, budget: float | None, metric: str, emulated: bool
) -> dict[int, list[str]]:
    """Return, for each group, the reason why each of its rows is not recommended."""
    kind = "drop" if metric in DROPS else "error"
    excluded = "not timed" if budget is None else f"over the {kind} budget"
    reasons = (rows["emulated"] & (not emulated)).map({True: "emulated", False: excluded})
    reasons = reasons.mask(rows["speedup"].isna() & rows["latency_ms"].isna(), "not timed")
    if metric in DROPS:
        reasons = reasons.mask(rows[metric].isna(), "without a score")
    found: dict[int, list[str]] = {}
    words = rows["status"].where(rows["status"] != "ok", reasons)
    for group, word in zip(rows["group"], words, strict=True):
        found.setdefault(group, []).append(word)
    return found
