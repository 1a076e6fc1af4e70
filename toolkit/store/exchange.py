"""Results as files to hand on, and such files merged into a store."""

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
from toolkit.store.intake import read_results
from toolkit.store.merging import merge

_SQLITE_MAGIC = b"SQLite format 3\0"


@dataclass(frozen=True)
class Imported:
    path: Path
    counts: Counter[str]
    """How many rows were `added`, `completed` with their details, and already `present`."""
    notes: list[str]


def csv_bytes(df: pd.DataFrame) -> bytes:
    """Any table as UTF-8 CSV, with every digit and with no cell that a spreadsheet would run."""
    safe = pd.DataFrame(
        {index: _inert(df.iloc[:, index], str(name)) for index, name in enumerate(df.columns)}
    )
    header = [escape(str(name)) for name in df.columns]
    return safe.to_csv(index=False, header=header, lineterminator="\n").encode()


def parquet_bytes(df: pd.DataFrame) -> bytes:
    """Any table as Parquet. Whole rows of trials can be imported again."""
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
            return parquet.write(frames.bundles(source, run_id) if source else [], sink)
        sink.write(writers[suffix](df))
    return len(df)


def import_files(
    store: database.StorePath, paths: Iterable[str | os.PathLike[str]]
) -> list[Imported]:
    """Add the rows of all the files that the store lacks. If one file is refused, none is added."""
    files = [database.store_path(path) for path in paths]
    try:
        intakes = [read_results(file) for file in files]
    except OSError as error:
        raise UsageError(
            f"Cannot read {error.filename} ({error.strerror}): check the path."
        ) from error
    with database.writing(database.store_path(store)) as connection:
        return [
            Imported(file, merge(connection, intake.bundles), intake.notes)
            for file, intake in zip(files, intakes, strict=True)
        ]


def _inert(column: "pd.Series[Any]", name: str) -> "pd.Series[Any]":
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
    """A new file beside this one, which takes its place once it is complete."""
    try:
        file = file.resolve()
        _refuse_precious(file, source)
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


def _refuse_precious(file: Path, source: Path) -> None:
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
