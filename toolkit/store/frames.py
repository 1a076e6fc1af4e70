"""Loads stored records as flat, typed DataFrames."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from toolkit.base.errors import UsageError, unknown
from toolkit.store import database, parquet, tables
from toolkit.store.connection import NotAStore
from toolkit.store.schema import DETAILS

_NULLABLE = {pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}


def load(
    store: database.StorePath = None,
    table: str = "trials",
    *,
    run_id: str | None = None,
    trial_key: str | None = None,
    columns: Iterable[str] | None = None,
) -> pd.DataFrame:
    """Load the trials of a store or a Parquet export in the order written; by default your own.

    `table` picks detail records instead, such as `outputs` or `samples`. They join their trials on
    `run_id` and `trial_key`. Either of these narrows the result, and fewer `columns` load faster.
    """
    if table not in ("trials", *DETAILS):
        raise unknown("table", table, ["trials", *DETAILS])
    known = database.table_columns(table)
    chosen = known if columns is None else [columns] if isinstance(columns, str) else columns
    if not (names := list(dict.fromkeys(chosen))):
        raise UsageError("No column was given: name at least one, or leave `columns` out.")
    for name in names:
        if name not in known:
            raise unknown(f"{table} column", name, known)
    given = {"run_id": run_id, "trial_key": trial_key}
    where = {name: str(value) for name, value in given.items() if value is not None}
    if (path := existing(store)) is None:
        return to_frame(pa.schema(tables.fields(known)).empty_table().select(names))
    try:
        return to_frame(tables.read(path, table, names, where))
    except NotAStore:
        if not is_parquet(path):
            raise
    return to_frame(parquet.read(path, table, names, where))


def batches(path: Path, run_id: str | None = None) -> Iterator[pa.Table]:
    """Yield the trials of a store or a Parquet export in batches, with their details."""
    try:
        yield from tables.batches(path, run_id)
    except NotAStore:
        if not is_parquet(path):
            raise
        for batch in parquet.batches(path):
            yield batch if run_id is None else batch.filter(pc.field("run_id") == run_id)


def find_run(store: database.StorePath, run: str | None) -> str | None:
    """Return the id that `--run` names. `last` is the run that has the latest row."""
    if run is None:
        return None
    recent = list(dict.fromkeys(load(store, columns=["run_id"])["run_id"][::-1]))
    if run == "last":
        return recent[0] if recent else None
    if run not in recent:
        examples = ", ".join(["last", *recent[:5]])
        raise UsageError(f"The store has no run {run!r}: choose one such as {examples}.")
    return run


def existing(store: database.StorePath) -> Path | None:
    """Return the store's path, or None if it is the default store and does not exist yet."""
    path = database.store_path(store)
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        if store is None:
            return None
        raise UsageError(
            f"There is no store at {path}: check the path, or run a sweep first."
        ) from None
    except OSError:
        pass  # Opening it will say why.
    return path


def is_parquet(path: Path) -> bool:
    """Check the file's first bytes. Never pass a store: opening it would drop its locks."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(parquet.MAGIC)) == parquet.MAGIC


def to_frame(table: pa.Table) -> pd.DataFrame:
    return pd.DataFrame({name: _series(table[name]) for name in table.column_names}, copy=False)


def _series(array: pa.ChunkedArray) -> "pd.Series[Any]":
    if pa.types.is_large_string(array.type):
        return array.fill_null("").to_pandas().astype(str)
    series = array.to_pandas(types_mapper=_NULLABLE.get)
    # What Arrow hands over without a copy is read-only, and callers edit their frames.
    return series.copy() if series.dtype.kind in "fM" else series
