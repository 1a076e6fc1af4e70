"""Exports results to files, and imports such files into a store."""

import contextlib
import io
import math
import os
import secrets
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import pandas as pd
import pyarrow as pa

from toolkit.base.errors import UsageError
from toolkit.store import database, frames, parquet
from toolkit.store.escaping import escape
from toolkit.store.merge import merge
from toolkit.store.result_files import read_results

_SQLITE_MAGIC = b"SQLite format 3\0"


@dataclass(frozen=True)
class Imported:
    path: Path
    counts: Counter[str]
    """How many rows were `added`, `completed` with their details, and already `present`."""
    notes: list[str]


def csv_bytes(df: pd.DataFrame) -> bytes:
    """Write any table as UTF-8 CSV, with every digit and no cell that a spreadsheet would run."""
    safe = pd.DataFrame(
        {index: _escaped(df.iloc[:, index], str(name)) for index, name in enumerate(df.columns)}
    )
    header = [escape(str(name)) for name in df.columns]
    return safe.to_csv(index=False, header=header, lineterminator="\n").encode()


def parquet_bytes(df: pd.DataFrame) -> bytes:
    """Write any table as Parquet. If it holds whole rows of trials, it can be imported."""
    table = pa.Table.from_pandas(df, preserve_index=False).replace_schema_metadata()
    sink = io.BytesIO()
    parquet.write([table], sink, table.schema)
    return sink.getvalue()


def export_file(
    store: database.StorePath,
    path: str | os.PathLike[str],
    run_id: str | None = None,
    more_formats: Mapping[str, Callable[[pd.DataFrame], bytes]] | None = None,
) -> int:
    """Write the trials in the format that the suffix names, and return how many there were.

    Parquet also holds their detail records. `more_formats` maps suffixes other than .parquet
    and .csv to their writers. The file appears whole or not at all.
    """
    file = database.store_path(path)
    writers = {".csv": csv_bytes, **(more_formats or {})}
    if (suffix := file.suffix.lower()) not in (suffixes := [".parquet", *writers]):
        raise UsageError(
            f"Cannot tell the format of {file}: end its name in {', '.join(suffixes)}."
        )
    source = frames.existing(store)
    df = frames.load(store, run_id=run_id, columns=["run_id"] if suffix == ".parquet" else None)
    with _replacing(file, database.store_path(store)) as sink:
        if df.empty and file.exists():
            raise UsageError(f"There are no rows to replace {file} with: run a sweep first.")
        if suffix == ".parquet":
            return parquet.write(frames.batches(source, run_id) if source else [], sink)
        sink.write(writers[suffix](df))
    return len(df)


def import_files(
    store: database.StorePath, paths: Iterable[str | os.PathLike[str]]
) -> list[Imported]:
    """Add the rows of all the files that the store lacks. If one file is refused, none is added."""
    files = [database.store_path(path) for path in paths]
    try:
        contents = [read_results(file) for file in files]
    except OSError as error:
        raise UsageError(
            f"Cannot read {error.filename} ({error.strerror}): check the path."
        ) from error
    with database.writing(database.store_path(store)) as connection:
        return [
            Imported(file, merge(connection, content.batches), content.notes)
            for file, content in zip(files, contents, strict=True)
        ]


def _escaped(column: "pd.Series[Any]", name: str) -> "pd.Series[Any]":
    column = column.reset_index(drop=True)
    if column.dtype.kind in "biuM" or (column.dtype.kind == "f" and -math.inf not in set(column)):
        return column

    def cell(value: Any) -> Any:
        if value is None or value is pd.NA or isinstance(value, int | float):
            return "'-inf" if value is not pd.NA and value == -math.inf else value
        text = str(value)
        if text not in known:
            known[text] = escape(text, name)
        return known[text]

    known: dict[str, str] = {}
    return pd.Series([cell(value) for value in column.tolist()], dtype=object)


@contextlib.contextmanager
def _replacing(file: Path, source: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `file` once it is complete."""
    try:
        file = file.resolve()
        _require_replaceable(file, source)
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_name(f".opgauge-{secrets.token_hex(4)}.part")
        try:
            with draft.open("xb") as sink:
                yield sink
                sink.flush()
                os.fsync(sink.fileno())
            if file.exists():
                shutil.copymode(file, draft)
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(
            f"Cannot write {file} ({error.strerror or error}): free some space, or name a place "
            "that you can write to."
        ) from error


def _require_replaceable(file: Path, source: Path) -> None:
    if not file.exists():
        return
    if not file.is_file():
        raise UsageError(f"{file} is a folder or a device: name a file.")
    if not os.access(file, os.W_OK):
        raise UsageError(f"{file} is read-only: make it writable, or name another file.")
    if source.exists() and file.samefile(source):
        raise UsageError(f"{file} is the store that you are exporting: name another file.")
    with file.open("rb") as existing:
        if existing.read(len(_SQLITE_MAGIC)) == _SQLITE_MAGIC:
            raise UsageError(f"{file} is a store, which this would destroy: name another file.")
