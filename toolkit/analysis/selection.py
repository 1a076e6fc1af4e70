"""Groups a large table of trials once, so that filtering and paging it are cheap."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pandas as pd
import pyarrow as pa

from toolkit.analysis.groups import AGE, PLACE, TITLE, newest, numbered, titles, typed
from toolkit.analysis.versions import outdated
from toolkit.analysis.wording import counted, records, when
from toolkit.base.rows import SWEEP_TOOLS
from toolkit.base.texts import visible

KEY = ["run_id", "trial_key"]
COLUMNS = (
    *(*KEY, "case_key", "created_at", "tool", *PLACE),
    *("case", "family", "params", "distribution", "seed", "target"),
    *("backend", "options", "precision", "mode"),
    *("status", "message", "error", "excess", "latency_ms"),
    *("speedup", "speedup_low", "speedup_high", "inconclusive", "launch_bound"),
    *("emulated", "weak_check", "mutates_inputs", "within_tolerance", "repaired", "baseline"),
    *("metric", "examples", "score", "score_drop", "score_drop_low", "score_drop_high"),
)
"""The columns that are needed to filter, rank and describe trials."""


class Results:
    """Holds rows that have at least `COLUMNS`. Cases are in the order of their first runs."""

    def __init__(self, df: pd.DataFrame, newest_run_first: bool = False) -> None:
        rows = numbered(pd.DataFrame({name: _joined(own) for name, own in typed(df).items()}))
        if newest_run_first:
            ended = rows.groupby("run_id", sort=False)["created_at"].transform("max")
            # A scan's many untimed cases would otherwise fill the first pages with empty charts.
            latest = ended.where(rows["tool"].isin(SWEEP_TOOLS)).groupby(rows["group"]).max()
            order = latest.rank(method="first", ascending=False, na_option="bottom")
            rows["group"] = rows["group"].map(order.astype(int) - 1)
        self.rows = rows
        self._values: dict[str, list[str]] = {}
        self._last: tuple[object, Selection] | None = None

    def values(self, column: str) -> list[str]:
        """Return the column's distinct values as text, for a filter to offer."""
        if column not in self._values:
            found = self.rows[column].dropna().unique().tolist()
            self._values[column] = [str(value) for value in found if value != ""]
        return self._values[column]

    @functools.cached_property
    def runs(self) -> dict[str, str]:
        """Map each run's id to a label, newest first."""
        runs = self.rows.groupby("run_id", sort=False).agg(
            began=("created_at", "min"),
            case=("case", "first"),
            cases=("group", "nunique"),
            tool=("tool", "first"),
        )
        labels = {}
        for run in records(runs.sort_values("began", ascending=False).reset_index()):
            what = run["case"][:40] if run["cases"] == 1 else counted(run["cases"], "case")
            if run["tool"] not in SWEEP_TOOLS:
                what = f"{run['tool']} of {what}"
            labels[run["run_id"]] = visible(f"{when(run['began'])}, {what} ({run['run_id']})")
        return labels

    def matching(self, filters: Mapping[str, Sequence[str]]) -> "pd.Series[bool]":
        """Mark the rows that have a wanted value in each column. An empty list allows any."""
        keep = pd.Series(True, index=self.rows.index)
        for column, wanted in filters.items():
            if wanted:
                values = self.rows[column]
                keep &= (values.astype(str) if values.dtype == "Int64" else values).isin(wanted)
        return keep

    def select(self, filters: Mapping[str, Sequence[str]]) -> "Selection":
        """Apply the filters. The last result is cached, as most clicks leave them unchanged."""
        wanted = {column: list(values) for column, values in filters.items() if values}
        if (last := self._last) is None or last[0] != wanted:
            keep = self.matching(wanted)
            shown = keep & ~outdated(self.rows, keep)
            rows = self.rows.loc[newest(self.rows.loc[shown, AGE]).index]
            last = self._last = wanted, Selection(rows, int(keep.sum()) - len(rows))
        return last[1]


@dataclass(frozen=True, eq=False)
class Selection:
    rows: pd.DataFrame
    """The newest row of each trial, of each case's newest version."""
    superseded: int = 0

    @functools.cached_property
    def cases(self) -> pd.DataFrame:
        """Return one row of each group, in order."""
        return self.rows.drop_duplicates("group", keep="last").sort_values("group")

    @property
    def groups(self) -> list[int]:
        return self.cases["group"].tolist()

    @functools.cached_property
    def scored(self) -> "Selection":
        """Return the cases that have a score, with all their rows."""
        groups = self.rows.loc[self.rows["score_drop"].notna(), "group"]
        return Selection(self.rows[self.rows["group"].isin(groups)])

    def of(self, groups: Sequence[int]) -> pd.DataFrame:
        """Return the rows of these groups, with their titles."""
        return self.titled(self.rows[self.rows["group"].isin(groups)])

    def in_order(self) -> pd.DataFrame:
        return self.rows.sort_values("group", kind="stable")

    def titled(self, rows: pd.DataFrame, sort: bool = True) -> pd.DataFrame:
        """Add to some of the rows the titles that their cases have in the whole selection."""
        # A title depends only on the case's namesakes, and on whether places differ.
        cases = self.cases
        own = cases.loc[cases["group"].isin(rows["group"]), "case"].unique()
        names = titles(cases[cases["case"].isin(own) | ~cases.duplicated(PLACE)])
        rows = rows.sort_values("group", kind="stable") if sort else rows
        return rows.assign(**{TITLE: rows["group"].map(names)})


def _joined(values: pd.Series) -> pd.Series:
    """Join a text column's chunks once, or Arrow would do so each time that rows are picked."""
    if values.dtype != "str" or not isinstance(values.dtype, pd.StringDtype):
        return values
    return pa.table({"text": values}).combine_chunks()["text"].to_pandas().astype(values.dtype)
