"""Stored records as flat, typed DataFrames."""

from typing import Any

import pandas as pd

from toolkit.errors import UsageError, unknown
from toolkit.store import database
from toolkit.store.schema import DETAILS


def load(
    store: database.StorePath = None, table: str = "trials", *, run_id: str | None = None
) -> pd.DataFrame:
    """Every trial in a store, oldest first; by default the user's own store.

    `table` picks detail records instead: `outputs`, `shapes`, `steps` or `samples`. They join
    their trials on `run_id` and `trial_key`.
    """
    if table != "trials" and table not in DETAILS:
        raise unknown("table", table, ["trials", *DETAILS])
    path = database.store_path(store)
    if not path.exists() and store is not None:
        raise UsageError(f"There is no store at {path}: check the path, or run a sweep first.")
    records = database.read(path, table, run_id) if path.exists() else []
    columns = database.table_columns(table).items()
    return pd.DataFrame(
        {
            name: _typed([record[index] for record in records], column.kind)
            for index, (name, column) in enumerate(columns)
        }
    )


def _typed(values: list[Any], kind: str) -> "pd.Series[Any]":
    if kind in ("text", "json"):
        return pd.Series([value or "" for value in values], dtype=str)
    if kind == "time":
        times = pd.to_datetime(pd.Series(values, dtype=object), utc=True, format="ISO8601")
        return times.dt.as_unit("us")
    return pd.Series(values, dtype={"int": "Int64", "bool": "boolean", "float": "float64"}[kind])
