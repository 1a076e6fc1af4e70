"""Reads a store's records as Arrow tables.

A *batch* is a table of trials with one more column for each detail table, which holds the list of
each trial's records. Results travel between stores and files in this form.
"""

import contextlib
import math
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from toolkit.base.errors import UsageError, nearest
from toolkit.store import database
from toolkit.store.connection import damaged, transaction
from toolkit.store.schema import DETAILS, TRIALS, Column

ARROW_TYPES = {
    "text": pa.large_string(),
    "json": pa.large_string(),
    "time": pa.timestamp("us", "UTC"),
    "int": pa.int64(),
    "float": pa.float64(),
    "bool": pa.bool_(),
}
_STORED_TYPES = ARROW_TYPES | {"time": pa.large_string(), "bool": pa.int64()}
# This few Python objects at a time stay in the processor's cache.
_ROWS_PER_FETCH = 512
_ROWS_PER_STRING = 2048
_SEPARATOR = "\x1f"
TRIALS_PER_BATCH = 4096
_REQUIRED = ("case", "backend", "precision", "mode", "status", "run_id", "trial_key")


def fields(columns: Mapping[str, Column], types: Mapping[str, Any] = ARROW_TYPES) -> list[pa.Field]:
    return [pa.field(name, types[column.kind]) for name, column in columns.items()]


BATCH_SCHEMA = pa.schema(
    fields(TRIALS)
    + [pa.field(name, pa.list_(pa.struct(fields(columns)))) for name, columns in DETAILS.items()]
)


def read(path: Path, table: str, names: Sequence[str], where: Mapping[str, str]) -> pa.Table:
    """Read a table's records in the order written, for the trials whose columns equal `where`."""
    columns = {name: database.table_columns(table)[name] for name in names}
    equal = " AND ".join(f"{name} = :{name}" for name in where)
    # The inner query reads only the index of runs and keys, whichever of the two is given.
    condition = f"trials.id IN (SELECT id FROM trials WHERE {equal})" if where else "1"
    with transaction(path, write=False) as connection:
        database.version(connection, path)
        whole = _whole_columns(connection, columns) if table == "trials" and not where else {}
        if rest := {name: column for name, column in columns.items() if name not in whole}:
            selected = _select(connection, path, table, rest, condition, where)
            whole |= dict(zip(rest, selected.columns, strict=True))
    return pa.table({name: whole[name] for name in names})


def batches(path: Path, run_id: str | None = None) -> Iterator[pa.Table]:
    """Yield every trial with its details, some thousands at a time."""
    condition = "(:run IS NULL OR run_id = :run)"
    with transaction(path, write=False) as connection:
        if not database.version(connection, path):
            return
        database.require_intact(connection, path)
        query = f"SELECT id FROM trials WHERE {condition} ORDER BY id"
        ids = [trial_id for (trial_id,) in connection.execute(query, {"run": run_id})]
    # A sweep can write between two of these transactions, and never changes a row that it wrote.
    for start in range(0, len(ids), TRIALS_PER_BATCH):
        chunk = ids[start : start + TRIALS_PER_BATCH]
        among = f"{condition} AND trials.id BETWEEN {chunk[0]} AND {chunk[-1]}"
        with transaction(path, write=False) as connection:
            batch = _select(connection, path, "trials", TRIALS, among, {"run": run_id})
            for table, own in DETAILS.items():
                columns = {"trial_id": Column("int", "its trial"), **own}
                records = _select(connection, path, table, columns, among, {"run": run_id})
                batch = batch.append_column(BATCH_SCHEMA.field(table), _grouped(records, chunk))
        yield batch


def require_trial_columns(names: Sequence[str], path: Path) -> None:
    """Refuse a file whose columns cannot say which trials its rows are."""
    if not (missing := [name for name in _REQUIRED if name not in names]):
        return
    for table, own in DETAILS.items():
        if own.keys() <= set(names) and "mode" in missing:
            raise UsageError(
                f"{path} holds `{table}` records without their trials: export as Parquet, which "
                "holds both."
            )
    remedy = "name a file that `opgauge export` wrote"
    if misspelt := nearest(missing[0], set(names) - TRIALS.keys(), cutoff=0.75):
        remedy = f"rename the column {misspelt!r} to {missing[0]!r}"
    raise UsageError(f"{path} has no column {', '.join(missing)}: {remedy}.")


def _whole_columns(connection: sqlite3.Connection, columns: Mapping[str, Column]) -> dict[str, Any]:
    """Read whole columns of the trials as long joined strings, where that is possible.

    This takes a third of the time of making a Python object for each value. It leaves out floats,
    which it would round, and any column whose own text holds the separator.
    """
    stored = database.stored_columns(connection, "trials")
    if not (
        names := [n for n, column in columns.items() if column.kind != "float" and n in stored]
    ):
        return {}
    joined = (f"CAST(group_concat(ifnull(\"{n}\", ''), '{_SEPARATOR}') AS BLOB)" for n in names)
    query = f"SELECT count(*), {', '.join(joined)} FROM trials NOT INDEXED WHERE id BETWEEN ? AND ?"
    following = "SELECT min(id) FROM trials WHERE id > ?"
    total, last, stretches = 0, -math.inf, []
    while (first := connection.execute(following, [last]).fetchone()[0]) is not None:
        last = first + _ROWS_PER_STRING
        count, *texts = connection.execute(query, [first, last]).fetchone()
        total += count
        strings = pa.array([text or b"" for text in texts], pa.large_binary())
        stretches.append(pc.split_pattern(strings, _SEPARATOR))
    found = {}
    for index, name in enumerate(names):
        with contextlib.suppress(ValueError, TypeError):  # Reading it by value will name the fault.
            cells = pa.chunked_array([s[index].values for s in stretches], pa.large_binary())
            if stretches and len(cells) == total:
                kind, values = columns[name].kind, cells.cast(pa.large_string())
                if kind not in ("text", "json"):
                    values = pc.if_else(pc.equal(values, ""), None, values)
                found[name] = _cast(values.cast(_STORED_TYPES[kind]), ARROW_TYPES[kind])
    return found


def _select(
    connection: sqlite3.Connection,
    path: Path,
    table: str,
    columns: Mapping[str, Column],
    condition: str,
    values: Mapping[str, Any],
) -> pa.Table:
    schema = pa.schema(fields(columns))
    if not (present := database.stored_columns(connection, table)):
        return schema.empty_table()
    # An older format is read as it is, so that a read-only file opens too.
    places = {name: f'{table}."{name}"' for name in present}
    places |= database.derived_columns(connection)
    source, order = "trials", "trials.id"
    if table != "trials":
        inherited = database.stored_columns(connection, "trials") - DETAILS[table].keys()
        places |= {name: f'trials."{name}"' for name in inherited}
        source = f"trials CROSS JOIN {table} ON trials.id = trial_id"
        order = f"trials.id, {table}.rowid"
    listing = ", ".join(places.get(name, "NULL") for name in columns)
    query = f"SELECT {listing} FROM {source} WHERE {condition} ORDER BY {order}"
    cursor, stored = connection.execute(query, values), pa.struct(fields(columns, _STORED_TYPES))
    try:
        chunks = []
        while rows := cursor.fetchmany(_ROWS_PER_FETCH):
            chunks.append(pa.array(rows, stored))
        arrays = pa.chunked_array(chunks, stored).flatten()
        return pa.table(
            [_cast(a, f.type) for a, f in zip(arrays, schema, strict=True)], schema=schema
        )
    except (ValueError, TypeError) as error:
        raise damaged(path, f"{table} holds a value of the wrong type: {error}") from error


def _cast(array: pa.ChunkedArray, wanted: pa.DataType) -> Any:
    try:
        return array.cast(wanted)
    except pa.ArrowInvalid:  # Arrow insists on a time zone; a time without one is UTC.
        times = pd.to_datetime(array.to_pylist(), utc=True, format="ISO8601")
        return pa.array(times.as_unit("us"), wanted)


def _grouped(records: pa.Table, ids: list[int]) -> pa.Array:
    """Split the records, which are in the order of `ids`, into one list for each id."""
    starts = np.searchsorted(records["trial_id"].to_numpy(), ids)
    own = records.drop_columns("trial_id")
    values = pa.StructArray.from_arrays([c.combine_chunks() for c in own.columns], own.column_names)
    return pa.ListArray.from_arrays(pa.array([*starts, len(records)], pa.int32()), values)
