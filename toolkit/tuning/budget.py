"""The accuracy that a choice may cost, and what a row says about it."""

import math
from dataclasses import dataclass

from toolkit.analysis.ranking import DROPS, METRICS, is_baseline
from toolkit.analysis.wording import Row
from toolkit.base.errors import UsageError, require_number, unknown
from toolkit.cases.data import METRICS as SCORERS

# If no example differs, an interval ends at this over the count, for scores of right or wrong.
_UNSEEN = 1.96**2
_FEWEST_TO_SEARCH, _MOST_TO_SEARCH = 128, 1024
# A budget on the interval's end needs room for a few examples that differ.
_MORE_FOR_AN_INTERVAL = 4


@dataclass(frozen=True)
class Budget:
    value: float
    metric: str
    """The column that it binds."""

    @classmethod
    def of(cls, value: float, metric: str | None, has_data: bool) -> "Budget":
        require_budget(value, metric)
        if metric in DROPS and not has_data:
            raise UsageError(
                f"A budget on {metric} needs data to score: give the case some, or use "
                "metric='error'."
            )
        return cls(float(value), metric or (DROPS[0] if has_data else "error"))

    @property
    def is_on_score(self) -> bool:
        return self.metric in DROPS

    @property
    def examples_to_search(self) -> int:
        """More would slow every candidate down, and are better kept to confirm the choice."""
        enough = _UNSEEN / self.value if self.value else math.inf
        usual = math.ceil(min(max(enough, _FEWEST_TO_SEARCH), _MOST_TO_SEARCH))
        return usual * (_MORE_FOR_AN_INTERVAL if self.metric == "score_drop_high" else 1)

    def cost(self, row: Row) -> float:
        """It is infinite for a row that lacks the figure."""
        if self.is_on_score and is_baseline(row) and not math.isnan(row[self.metric]):
            return 0.0  # Its interval only shows the size of the data.
        return math.inf if math.isnan(row[self.metric]) else float(row[self.metric])

    def is_unsettled(self, row: Row) -> bool:
        """Whether the drop is within the budget, but its interval reaches past it."""
        within = self.is_on_score and row["score_drop"] <= self.value and not is_baseline(row)
        return bool(within and row["score_drop_high"] > self.value)

    def examples_to_settle(self, row: Row) -> float:
        """How many would bring the interval within the budget, if the drop stayed as it is."""
        drop, count = max(0.0, row["score_drop"]), row["examples"]
        below, above = row["score_drop"] - row["score_drop_low"], row["score_drop_high"] - drop
        if (room := self.value - drop) <= 0 or not math.isfinite(above):
            return math.inf
        # The part for differences not yet seen shrinks with the count, and the rest with its root.
        if row["score_drop"] == 0 and math.isclose(below, above) and count * above < _UNSEEN:
            return float((count + _UNSEEN) * above / room - _UNSEEN)
        return float(count * (above / room) ** 2)


def require_budget(value: float, metric: str | None) -> None:
    require_number("budget", value, zero_too=True)
    if callable(metric) or metric in SCORERS:
        raise UsageError(
            f"Here metric names the column that the budget binds, such as score_drop or error: "
            f"give the scorer to the case, as in tk.Case(..., metric={metric!r}) or tk.load_case."
        )
    if metric is not None and metric not in METRICS:
        raise unknown("metric", metric, METRICS)
