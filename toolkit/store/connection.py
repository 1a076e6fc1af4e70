"""Opens a transaction on a store, and turns each SQLite failure into an error with a remedy."""

import contextlib
import errno
import logging
import os
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path

from toolkit.base.errors import UsageError

# This is long enough for another process to import a large file.
_PATIENCE_SECONDS = 300
# SQLite cannot be interrupted while it waits for a lock, so it waits this long at a time.
_ATTEMPT_SECONDS = 2
_SILENT_SECONDS = 10


class NotAStore(UsageError):
    """The file is not an SQLite database at all."""


@contextlib.contextmanager
def transaction(path: Path, *, write: bool, create: bool = False) -> Iterator[sqlite3.Connection]:
    """Open a consistent view of the file. Its writes all commit at the end, or none does.

    Never open a store in another way: closing any descriptor of a file drops all of this
    process's locks on it, those of other threads included.
    """
    try:
        if path.is_dir():
            example = path / "runs.db"
            raise UsageError(f"The store {path} is a folder: name a file, such as {example}.")
        # SQLite takes a file of one byte for an empty database, and would overwrite it.
        if path.exists() and (not path.is_file() or path.stat().st_size == 1):
            raise _not_a_store(path)
        if create:
            path.parent.mkdir(parents=True, exist_ok=True)
        elif not path.exists():
            raise UsageError(f"The store {path} is no longer there: put it back, or name another.")
        # Readers ask for write access too, to roll back the journal of a writer that was killed.
        # SQLite settles for less where the file is read-only.
        address = f"{path.as_uri()}?mode={'rwc' if create else 'rw'}"
        connection = sqlite3.connect(address, _ATTEMPT_SECONDS, uri=True, isolation_level=None)
        with contextlib.closing(connection):
            connection.execute("PRAGMA trusted_schema = OFF")
            _execute_when_unlocked(connection, "BEGIN IMMEDIATE" if write else "BEGIN", path)
            _execute_when_unlocked(connection, "PRAGMA schema_version", path)
            yield connection
            if connection.in_transaction:
                _execute_when_unlocked(connection, "COMMIT", path)
    except (sqlite3.DatabaseError, OSError) as error:
        raise _usage_error(error, path) from error
    except UnicodeDecodeError as error:  # SQLite's own message quotes the corrupt bytes.
        raise damaged(path, "the description of its tables is unreadable") from error


def damaged(path: Path, symptom: object) -> UsageError:
    return UsageError(
        f"The store {path} is damaged ({symptom}): restore it from a copy, salvage its rows with "
        "the sqlite3 shell's .recover, or name another store."
    )


def _execute_when_unlocked(connection: sqlite3.Connection, statement: str, path: Path) -> None:
    start, warned = time.monotonic(), False
    while True:
        try:
            connection.execute(statement).fetchall()
            return
        except sqlite3.OperationalError as error:
            waited = time.monotonic() - start
            if not _code(error).startswith("SQLITE_BUSY") or waited >= _PATIENCE_SECONDS:
                raise
        if waited >= _SILENT_SECONDS and not warned:
            logging.getLogger(__name__).warning("Waiting for another program to unlock %s.", path)
            warned = True
        time.sleep(0.01)


def _code(error: Exception) -> str:
    if isinstance(error, OSError):
        return errno.errorcode.get(error.errno or 0, "")
    return getattr(error, "sqlite_errorname", "")


def _not_a_store(path: Path) -> NotAStore:
    return NotAStore(
        f"{path} is not a store (it is not a database): name another file, or if it holds "
        "exported results, add them to a store with `opgauge import`."
    )


def _usage_error(error: Exception, path: Path) -> UsageError:
    code = _code(error)
    if code == "SQLITE_NOTADB":
        return _not_a_store(path)
    if code.startswith("SQLITE_CORRUPT") or "decode to UTF-8" in str(error):
        return damaged(path, str(error).partition(" with text")[0])
    if code.startswith("SQLITE_BUSY"):
        return UsageError(
            f"Another program has kept the store {path} locked for {_PATIENCE_SECONDS} seconds: "
            "close that program, or name another store."
        )
    if code in ("SQLITE_FULL", "ENOSPC", "EDQUOT"):
        return UsageError(
            f"The disk is full, so the store {path} keeps its rows but takes no more: free some "
            "space, or name a store on another disk."
        )
    if code in ("SQLITE_IOERR_WRITE", "SQLITE_IOERR_FSYNC"):
        return UsageError(
            f"The disk is full or failing, or a quota or size limit is reached, so the store "
            f"{path} keeps its rows but takes no more: free some space, or name a store on "
            "another disk."
        )
    if code == "SQLITE_READONLY_ROLLBACK":
        return UsageError(
            f"The store {path} is read-only and holds an interrupted write: copy it, together "
            f"with {path.name}-journal, to a folder that you can write to."
        )
    return UsageError(
        _permission_problem(path)
        or f"Cannot use the store {path} ({error}): check the file, or name another."
    )


def _permission_problem(path: Path) -> str:
    """Describe what the file system forbids, or return an empty string."""
    # os.path.exists is false, where Path.exists raises, under a folder that may not be entered.
    present = next(place for place in (path, *path.parents) if os.path.exists(place))  # noqa: PTH110
    folder = path.parent if present == path else present
    if not folder.is_dir():
        return f"Cannot keep a store at {path}, since {folder} is a file: name another place."
    if not os.access(folder, os.X_OK) or (present == path and not os.access(path, os.R_OK)):
        return f"You may not read the store {path}: change its permissions, or name another."
    if present == path and not os.access(path, os.W_OK):
        return f"The store {path} is read-only: make it writable, or name another for new rows."
    if not os.access(folder, os.W_OK):
        return (
            f"The folder {folder} is read-only, so the store {path} takes no rows: make the folder "
            "writable, or name a store elsewhere."
        )
    return ""
