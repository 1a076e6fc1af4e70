"""Adds other stores' trials to a store, without duplicates."""

import itertools
import re
import sqlite3
from collections import Counter
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np
import pyarrow as pa

from toolkit.base.rows import Record
from toolkit.store import database
from toolkit.store.schema import DETAILS, TRIALS
from toolkit.store.tables import TRIALS_PER_BATCH

_NO_TRIAL = -1
_PLACE = ("machine", "host", "device")
_RANDOM_ID = re.compile(r"[0-9a-f]{12}")


def merge(connection: sqlite3.Connection, batches: Iterable[pa.Table]) -> Counter[str]:
    """Merge the rows, and count those `added`, `completed` with details and already `present`."""
    counts: Counter[str] = Counter()
    for table in batches:
        for batch in table.to_batches(TRIALS_PER_BATCH):
            _merge_batch(connection, batch, counts)
    return counts


def _merge_batch(
    connection: sqlite3.Connection, batch: pa.RecordBatch, counts: Counter[str]
) -> None:
    detailed = np.any(
        [batch[table].value_lengths().fill_null(0).to_numpy() for table in DETAILS], axis=0
    )
    owners, filled = np.full(len(batch), _NO_TRIAL), set()
    for index, row in enumerate(batch.select(list(TRIALS)).to_pylist()):
        trial_id, row["run_id"] = _locate(connection, row)
        if trial_id is None:
            counts["added"] += 1
        elif detailed[index] and trial_id not in filled and not _has_details(connection, trial_id):
            # The stored copy came from a CSV file and may be rounded. This one is complete.
            connection.execute("DELETE FROM trials WHERE id = ?", [trial_id])
            counts["completed"] += 1
        else:
            counts["present"] += 1
            continue
        row["created_at"] = row["created_at"] and row["created_at"].isoformat()
        owners[index] = database.insert_trial(connection, {"id": trial_id, **row})
        if detailed[index]:
            filled.add(int(owners[index]))
    for table, columns in DETAILS.items():
        ids = owners[batch[table].value_parent_indices().to_numpy()]
        records = batch[table].flatten().filter(ids != _NO_TRIAL).flatten()
        rows = zip(ids[ids != _NO_TRIAL].tolist(), *(c.to_pylist() for c in records), strict=True)
        database.insert(connection, table, ["trial_id", *columns], rows)


def _locate(connection: sqlite3.Connection, row: Record) -> tuple[int | None, str]:
    """Return the id of the row's stored copy, if there is one, and the run that it belongs in.

    A trial's key is the same on every machine, and people give runs the same names. So another
    measurement under the run `nightly` goes to `nightly~2`, where the next import finds it again.
    """
    place = ", ".join(_PLACE)
    query = f"SELECT id, created_at, {place} FROM trials WHERE run_id = ? AND trial_key = ?"
    given, free = row["run_id"], []
    base = re.sub(r"~\d+$", "", given)
    numbered = (f"{base}~{number}" for number in itertools.count(2))
    for run_id in itertools.chain(dict.fromkeys([given, base]), numbered):
        if stored := connection.execute(query, [run_id, row["trial_key"]]).fetchone():
            if _is_same_measurement(row, *stored[1:]):
                return stored[0], run_id
            continue
        free.append(run_id)
        if run_id not in (given, base):
            break
    return None, given if given in free else free[-1]


def _is_same_measurement(row: Record, time: Any, *place: str | None) -> bool:
    for ours, theirs in zip(place, (row[name] for name in _PLACE), strict=True):
        if ours and theirs and _plain(ours) != _plain(theirs):
            return False
    if not time or not row["created_at"]:
        return True
    times = [datetime.fromisoformat(time), row["created_at"]]
    first, second = (t if t.tzinfo else t.replace(tzinfo=UTC) for t in times)
    if all(t.microsecond % 10_000 for t in times):
        return abs(first - second) <= timedelta(milliseconds=1)
    # A spreadsheet has rewritten one of them. No two runs draw the same id, so there a rough match
    # will do. A name may be used again within the hour, so there only what was cut off may differ.
    if _RANDOM_ID.fullmatch(row["run_id"]):
        return abs(first - second) <= timedelta(days=1)
    if any(t.time() == datetime.min.time() for t in times):
        return first.date() == second.date()
    to_the_minute = any(t.second == t.microsecond == 0 for t in times)
    return abs(first - second) < timedelta(seconds=60 if to_the_minute else 2)


def _plain(name: str) -> str:
    """Drop the characters that a change of encoding may have altered."""
    return re.sub(r"[^a-z0-9]", "", name.lower())


def _has_details(connection: sqlite3.Connection, trial_id: int) -> bool:
    queries = (f"SELECT 1 FROM {table} WHERE trial_id = ? LIMIT 1" for table in DETAILS)
    return any(connection.execute(query, [trial_id]).fetchone() for query in queries)
