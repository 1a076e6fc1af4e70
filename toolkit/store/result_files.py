"""Reads and validates a file of results before any of it enters a store."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from toolkit.base.errors import UsageError, nearest
from toolkit.base.precisions import PRECISIONS, find_precision
from toolkit.base.rows import STATUSES
from toolkit.base.settings import MODES
from toolkit.store import parquet, tables
from toolkit.store.connection import NotAStore
from toolkit.store.schema import DETAILS, TRIALS
from toolkit.store.sheets import cell_error, read_sheet

# Old files lack these, and no verdict or ranking depends on them.
_OPTIONAL = {
    *("artifact", "tool", "target", "settings", "resume_key"),
    *("repaired", "format_version", "traceback", "baseline", "quantisation", "calibration"),
    *("segments", "offloaded_share", "host", "data_key"),
}
# Old files lack all of these. A file that has only some has lost the others.
_SCORES = {"metric", "examples", "score", "score_drop", "score_drop_low", "score_drop_high"}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a workbook or a zip archive: save the sheet as CSV, or unpack the archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook: save the sheet as CSV",
    b"\x1f\x8b": "compressed: unpack it first",
    b"\x80": "a pickle, which could run code and is never loaded: export the rows as Parquet",
    b"<": "a web page: export the rows as Parquet or CSV",
}


@dataclass(frozen=True)
class ResultFile:
    batches: list[pa.Table]
    notes: list[str]
    """What the user should know about the file's columns."""


def read_results(path: Path) -> ResultFile:
    """Read a store, a Parquet export, or CSV or JSON rows. The content tells which it is."""
    if not path.is_file():
        what = (
            "is a folder: name the files in it" if path.is_dir() else "is not there: check the path"
        )
        raise UsageError(f"{path} {what}.")
    if path.stat().st_size:  # SQLite takes an empty file for a database.
        try:
            return ResultFile(list(_checked_all(tables.batches(path), path)), [])
        except NotAStore:
            pass
    with path.open("rb") as file:
        start = file.read(4)
    if start == parquet.MAGIC:
        notes = _column_notes(parquet.column_names(path), path)
        return ResultFile(list(_checked_all(parquet.batches(path), path)), notes)
    for magic, what in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise UsageError(f"{path} is {what}.")
    sheet = read_sheet(path)
    notes = _column_notes(list(sheet.columns), path)
    batch = parquet.conformed(sheet.typed(), tables.BATCH_SCHEMA.names, path)
    return ResultFile([_checked(batch, path, sheet.places)], notes)


def _column_notes(names: list[str], path: Path) -> list[str]:
    absent = [name for name in TRIALS if name not in names]
    extra = [name for name in names if name not in tables.BATCH_SCHEMA.names]
    for name in extra:
        if meant := nearest(name, absent, cutoff=0.85):
            raise UsageError(f"{path} has an unknown column {name!r}: did you mean {meant!r}?")
    optional = _OPTIONAL | _SCORES if _SCORES.isdisjoint(names) else _OPTIONAL
    lacking = [name for name in absent if name not in optional]
    return [
        f"{path}: {what}: {', '.join(listed)}."
        for what, listed in (("unknown columns are left out", extra), ("no values for", lacking))
        if listed
    ]


def _checked_all(batches: Iterable[pa.Table], path: Path) -> Iterator[pa.Table]:
    first = 1
    for batch in batches:
        yield _checked(batch, path, [f"row {first + index}" for index in range(len(batch))])
        first += len(batch)


def _checked(batch: pa.Table, path: Path, places: list[str]) -> pa.Table:
    """Normalise the spelling of statuses, modes and the like, and refuse invalid values."""
    for name, check in _CHECKS.items():
        column = _mapped(batch[name].combine_chunks(), check, path, name, places)
        batch = batch.set_column(batch.schema.get_field_index(name), name, column)
    for table, columns in DETAILS.items():
        lists = batch[table].combine_chunks()
        for name in [name for name, column in columns.items() if column.kind == "json"]:
            owners = [places[index] for index in lists.value_parent_indices().to_pylist()]
            _mapped(lists.flatten().field(name), _json, path, f"{table}.{name}", owners)
    return batch


def _mapped(
    array: pa.Array, check: Callable[[Any], Any], path: Path, name: str, places: list[str]
) -> pa.Array:
    values, results = array.to_pylist(), {}
    for value in dict.fromkeys(values):
        try:
            results[value] = check(value)
        except ValueError as error:
            place = places[values.index(value)]
            raise cell_error(path, place, name, value or "", str(error)) from None
    return pa.array([results[value] for value in values], array.type)


def _required(text: str | None) -> str:
    if not text:
        raise ValueError("is empty, and every trial has one: fill it in, or remove the row")
    return text


def _one_of(words: Iterable[str]) -> Callable[[str | None], str]:
    def check(text: str | None) -> str:
        if (word := _required(text).lower()) not in words:
            raise ValueError(f"is unknown: write one of {', '.join(words)}")
        return word

    return check


def _precision(text: str | None) -> str:
    try:
        return find_precision(text).name
    except UsageError:
        return _one_of(PRECISIONS)(text)


def _json(text: str | None, kind: type = object) -> str | None:
    try:
        if not text or isinstance(json.loads(text), kind | None):
            return text or None
    except (ValueError, RecursionError):
        pass
    raise ValueError("is not the JSON that opgauge wrote: restore it from the original file")


_CHECKS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("run_id", "trial_key", "backend"), _required),
    "precision": _precision,
    "device": lambda text: text and text.lower(),
    "status": _one_of(STATUSES),
    "mode": _one_of(MODES),
    **{n: lambda text: _json(text, dict) for n, column in TRIALS.items() if column.kind == "json"},
}
