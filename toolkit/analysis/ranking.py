"""Finds the fastest rows of each case, and those that trade speed for accuracy."""

import math
from typing import Any

import pandas as pd

from toolkit.analysis.groups import complete, current
from toolkit.base.errors import UsageError, unknown
from toolkit.base.precisions import FP32

BASELINE_BACKEND = "eager"
METRICS = ("error", "max_error", "max_abs_error", "excess", "error_vs_eager")
"""The columns in which less is more accurate."""


def frontier(df: pd.DataFrame, metric: str = "error", emulated: bool = False) -> pd.DataFrame:
    """Return the `ok` rows that no other row of their case beats in both speed and `metric`.

    They come case by case, fastest first. Rows take part as in `best`. Speeds count as measured,
    whatever their intervals, but eager fp32 counts as 1.
    """
    rows = ranked(rankable(df, metric, emulated, needs_metric=True), metric, bool(emulated))
    return df.iloc[unbeaten(rows, metric).index].copy()


def ranked(rows: pd.DataFrame, metric: str = "error", emulated: bool = False) -> pd.DataFrame:
    """Return the `current` rows that may be recommended, group by group and fastest first.

    Eager fp32 gets a speed-up of exactly 1. Its measured one only shows how noisy the machine was.
    """
    timed = rows["speedup"].notna() | rows["latency_ms"].notna()
    rows = rows[timed & (rows["status"] == "ok") & (emulated | ~rows["emulated"])]
    paired = rows["speedup"].notna()
    exact = paired & is_baseline(rows)
    rows = rows.assign(
        speedup=rows["speedup"].mask(exact, 1.0),
        speedup_low=rows["speedup_low"].mask(exact),
        speedup_high=rows["speedup_high"].mask(exact),
        inconclusive=rows["inconclusive"] & ~exact,
        # Latencies of different trials were taken at different moments, so they decide only among
        # rows that have no paired ratio, and those rank last.
        unpaired_ms=rows["latency_ms"].mask(paired, 0.0),
    )
    order = ["group", "speedup", "unpaired_ms", metric]
    return rows.sort_values(order, ascending=[True, False, True, True], kind="stable")


def winners_first(rows: pd.DataFrame, metric: str = "error") -> pd.DataFrame:
    """Put the winner first in each group of `ranked` rows, and add `low` and `high`.

    The leader is the row whose interval has the highest lower end, and each row whose interval
    reaches that is tied with it. The most accurate of those that surely beat eager fp32 wins. If
    none does, eager fp32 wins, or without it the most accurate of the tied rows.
    """
    unbounded = rows["inconclusive"] & rows["speedup"].notna()  # One pair gives no interval.
    low = rows["speedup_low"].fillna(rows["speedup"].mask(unbounded, 0.0))
    high = rows["speedup_high"].fillna(rows["speedup"].mask(unbounded, math.inf))
    tied = high >= low.groupby(rows["group"]).transform("max")
    merit = tied * (1 + is_baseline(rows) + 2 * (low > 1))
    keys = {"group": rows["group"], "merit": -merit, "metric": rows[metric].where(tied)}
    order = pd.DataFrame(keys).sort_values(list(keys), kind="stable").index
    return rows.assign(low=low, high=high).loc[order]


def is_baseline(rows: Any) -> Any:
    """Whether a row, or each row of a frame, is plain eager fp32."""
    plain = (rows["options"] == "") | (rows["options"] == "{}")
    return plain & (rows["backend"] == BASELINE_BACKEND) & (rows["precision"] == FP32.name)


def unbeaten(rows: pd.DataFrame, metric: str = "error") -> pd.DataFrame:
    """Return the `ranked` rows that are more accurate than every faster one."""
    rows = rows[rows[metric].notna()]
    lowest = rows.groupby("group")[metric].cummin()
    improves = rows[metric] < lowest.groupby(rows["group"]).shift().fillna(math.inf)
    # Rows that are equal in both respects do not beat each other.
    place = [rows[name] for name in ("group", "speedup", "unpaired_ms", metric)]
    return rows[improves.groupby(place, dropna=False).transform("any").astype(bool)]


def rankable(df: pd.DataFrame, metric: str, emulated: bool, needs_metric: bool) -> pd.DataFrame:
    """Check a user's frame and arguments, and return its `current` rows."""
    if metric not in METRICS:
        raise unknown("metric", metric, METRICS)
    if emulated not in (True, False):
        raise UsageError(f"emulated must be True or False, not {emulated!r}.")
    rows = complete(df, ["status", metric] if needs_metric else ["status"])
    if len(df) and "speedup" not in df and "latency_ms" not in df:
        raise UsageError("The frame has no column to rank by: keep 'speedup' or 'latency_ms'.")
    return current(rows)
