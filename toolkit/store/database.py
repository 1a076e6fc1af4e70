"""The SQLite file: its format version, and writing and reading its tables."""

import contextlib
import json
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from toolkit.errors import UsageError
from toolkit.home import default_store
from toolkit.store.schema import DETAIL_CONTEXT, DETAILS, TRIALS, Column, Outcome, Record

FORMAT_VERSION = 2
_APPLICATION_ID = int.from_bytes(b"opga", "big")
_SQL_TYPES = {"int": "INTEGER", "bool": "INTEGER", "float": "REAL"}
_BUSY_SECONDS = 60

StorePath = str | os.PathLike[str] | None


def store_path(store: StorePath) -> Path:
    if store is not None and not isinstance(store, str | os.PathLike):
        raise UsageError(f"store must be the path of a file, not {store!r}.")
    return default_store() if store is None else Path(store).expanduser().absolute()


def prepare(path: Path) -> None:
    """Create or upgrade the store, and fail now if it could not take a row later."""
    with _connect(path, "rwc") as connection:
        connection.execute("BEGIN IMMEDIATE")
        if not _is_store(connection, path):
            connection.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
            connection.execute(f"CREATE TABLE trials (id INTEGER PRIMARY KEY, {_declare(TRIALS)})")
            connection.execute("CREATE UNIQUE INDEX trials_by_run ON trials (run_id, trial_key)")
        _upgrade(connection)
        connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


def append(path: Path, outcome: Outcome) -> None:
    """Commit one row with its details, all or nothing."""
    with _connect(path, "rw") as connection:
        connection.execute("BEGIN IMMEDIATE")
        trial_id = _insert(connection, "trials", _encode(outcome.row, TRIALS))
        for table, records in outcome.details.items():
            for record in records:
                values = {"trial_id": trial_id, **_encode(record, DETAILS[table])}
                _insert(connection, table, values)


def read(path: Path, table: str, run_id: str | None) -> list[tuple[Any, ...]]:
    """A table's records in the order written, with the columns of `table_columns`."""
    own = DETAILS.get(table, {})
    source = f"{table} JOIN trials ON trials.id = trial_id" if own else "trials"
    # Not read-only: after a writer was killed, the next reader must roll its journal back.
    with _connect(path, "rw") as connection:
        if not _is_store(connection, path) or not (present := _stored_columns(connection, table)):
            return []
        # An older format is read as it is, so that a read-only file opens too.
        names = ", ".join(
            f'{table}."{n}"'
            if n in present
            else f'trials."{n}"'
            if own and n not in own
            else "NULL"
            for n in table_columns(table)
        )
        query = f"SELECT {names} FROM {source} WHERE :run IS NULL OR run_id = :run"
        return connection.execute(f"{query} ORDER BY {table}.rowid", {"run": run_id}).fetchall()


def table_columns(table: str) -> dict[str, Column]:
    if table == "trials":
        return TRIALS
    return {name: TRIALS[name] for name in DETAIL_CONTEXT} | DETAILS[table]


@contextlib.contextmanager
def _connect(path: Path, mode: str) -> Iterator[sqlite3.Connection]:
    if path.is_dir():
        raise UsageError(f"The store {path} is a folder: name a file, such as {path / 'runs.db'}.")
    try:
        if mode == "rwc":
            path.parent.mkdir(parents=True, exist_ok=True)
        connection = sqlite3.connect(
            f"{path.as_uri()}?mode={mode}", _BUSY_SECONDS, uri=True, isolation_level=None
        )
        with contextlib.closing(connection), connection:
            yield connection
    except (sqlite3.DatabaseError, OSError) as error:
        raise UsageError(
            f"Cannot use the store {path} ({error}): check the file, or name another."
        ) from error


def _is_store(connection: sqlite3.Connection, path: Path) -> bool:
    """True for a store of this or an older format, False for an empty file. Others are refused."""
    (application,) = connection.execute("PRAGMA application_id").fetchone()
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    if application != _APPLICATION_ID:
        if application or connection.execute("SELECT 1 FROM sqlite_master").fetchone():
            raise UsageError(f"{path} is another program's database: name another store.")
        return False
    if version > FORMAT_VERSION:
        raise UsageError(
            f"{path} has format version {version} and this opgauge reads version "
            f"{FORMAT_VERSION}: upgrade opgauge."
        )
    return True


def _upgrade(connection: sqlite3.Connection) -> None:
    """Every format so far only adds tables and columns to the one before it."""
    for table, columns in {"trials": TRIALS, **DETAILS}.items():
        if not (present := _stored_columns(connection, table)):
            owner = "trial_id INTEGER NOT NULL REFERENCES trials (id)"
            connection.execute(f"CREATE TABLE {table} ({owner}, {_declare(columns)})")
            connection.execute(f"CREATE INDEX {table}_by_trial ON {table} (trial_id)")
            continue
        for name in [name for name in columns if name not in present]:
            connection.execute(f"ALTER TABLE {table} ADD {_declare({name: columns[name]})}")


def _stored_columns(connection: sqlite3.Connection, table: str) -> set[str]:
    return {name for _, name, *_ in connection.execute(f"PRAGMA table_info({table})")}


def _declare(columns: dict[str, Column]) -> str:
    return ", ".join(f'"{n}" {_SQL_TYPES.get(c.kind, "TEXT")}' for n, c in columns.items())


def _insert(connection: sqlite3.Connection, table: str, values: Record) -> int | None:
    names, marks = ", ".join(f'"{name}"' for name in values), ", ".join("?" * len(values))
    query = f"INSERT INTO {table} ({names}) VALUES ({marks})"
    return connection.execute(query, list(values.values())).lastrowid


def _encode(record: Record, columns: dict[str, Column]) -> Record:
    return {name: _to_sql(value, columns[name].kind) for name, value in record.items()}


def _to_sql(value: Any, kind: str) -> Any:
    if value is None:
        return None
    if kind == "json":
        return json.dumps(value, default=str)
    if kind == "time":
        return value.isoformat()
    if kind == "text":  # A file name or an exception can hold bytes that are not UTF-8.
        return str(value).encode(errors="backslashreplace").decode()
    return float(value) if kind == "float" else int(value)
