"""Finds the fastest rows of each case, and those that trade speed for accuracy."""

import math

import pandas as pd

from toolkit.analysis.groups import complete, current
from toolkit.base.errors import UsageError, require_number, unknown

METRICS = ("error", "max_error", "max_abs_error", "excess", "error_vs_eager")
"""The columns in which less is more accurate."""


def best(
    df: pd.DataFrame, budget: float | None = None, metric: str = "error", emulated: bool = False
) -> pd.DataFrame:
    """Return the fastest `ok` row of each case whose `metric` is at most `budget`.

        best(df, budget=1e-3)[["case", "backend", "precision", "speedup"]]

    A case with no such row is left out. Each distribution, mode, machine, device and thread count
    is ranked by itself, on the paired speed-up, or on latency where there is none. Of repeated
    trials the newest counts. Emulated rows take part only with `emulated=True`.
    """
    if budget is not None and budget != math.inf:
        require_number("budget", budget, zero_too=True)
    rows = _candidates(df, metric, emulated, needs_metric=budget is not None)
    if budget is not None:
        rows = rows[rows[metric] <= budget]
    return df.iloc[rows.drop_duplicates("group").index].copy()


def frontier(df: pd.DataFrame, metric: str = "error", emulated: bool = False) -> pd.DataFrame:
    """Return the `ok` rows that no other row of their case beats in both speed and `metric`.

    They come case by case, fastest first. Rows take part and are ranked as in `best`.
    """
    rows = _candidates(df, metric, emulated, needs_metric=True)
    return df.iloc[unbeaten(rows, metric).index].copy()


def ranked(rows: pd.DataFrame, metric: str = "error", emulated: bool = False) -> pd.DataFrame:
    """Return the `current` rows that may be recommended, group by group and fastest first."""
    timed = rows["speedup"].notna() | rows["latency_ms"].notna()
    rows = rows[timed & (rows["status"] == "ok") & (emulated | ~rows["emulated"])]
    # Latencies of different trials were taken at different moments, so they decide only among
    # rows that have no paired ratio, and those rank last.
    rows = rows.assign(unpaired_ms=rows["latency_ms"].where(rows["speedup"].isna(), 0.0))
    order = ["group", "speedup", "unpaired_ms", metric]
    return rows.sort_values(order, ascending=[True, False, True, True], kind="stable")


def unbeaten(rows: pd.DataFrame, metric: str = "error") -> pd.DataFrame:
    """Return the `ranked` rows that are more accurate than every faster one."""
    rows = rows[rows[metric].notna()]
    lowest = rows.groupby("group")[metric].cummin()
    improves = rows[metric] < lowest.groupby(rows["group"]).shift().fillna(math.inf)
    # Rows that are equal in both respects do not beat each other.
    place = [rows[name] for name in ("group", "speedup", "unpaired_ms", metric)]
    return rows[improves.groupby(place, dropna=False).transform("any").astype(bool)]


def _candidates(df: pd.DataFrame, metric: str, emulated: bool, needs_metric: bool) -> pd.DataFrame:
    if metric not in METRICS:
        raise unknown("metric", metric, METRICS)
    if emulated not in (True, False):
        raise UsageError(f"emulated must be True or False, not {emulated!r}.")
    rows = complete(df, ["status", metric] if needs_metric else ["status"])
    if len(df) and "speedup" not in df and "latency_ms" not in df:
        raise UsageError("The frame has no column to rank by: keep 'speedup' or 'latency_ms'.")
    return ranked(current(rows), metric, bool(emulated))
