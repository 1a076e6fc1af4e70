"""Pairs the rows of two sets of results that belong to the same trial."""

import math
import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import pandas as pd

from toolkit.analysis.groups import complete
from toolkit.analysis.old_keys import current_keys
from toolkit.analysis.wording import Row, json_value
from toolkit.base.errors import UsageError
from toolkit.store import database, load
from toolkit.store.frames import to_frame
from toolkit.store.result_files import read_results
from toolkit.store.schema import TRIALS

Results = pd.DataFrame | str | os.PathLike[str]
Runs = list[Row]
"""The rows of one trial in one place, oldest first."""

# A key leaves out where the trial ran. Rows of one place pair first, then the nearest that remain.
_MATCH_KEYS: tuple[Callable[[Row], Hashable], ...] = (
    lambda row: (row["join_key"], row["device"], row["machine"]),
    lambda row: (row["join_key"], row["device"].partition(":")[0]),
    lambda row: row["join_key"],
)


@dataclass(frozen=True)
class Pair:
    """One trial's runs on each side. A side that lacks the trial has none."""

    old: Runs
    new: Runs

    @property
    def same_machine(self) -> bool:
        return self.old[-1]["machine"] == self.new[-1]["machine"]

    @property
    def by_description(self) -> bool:
        return self.old[-1]["trial_key"] != self.new[-1]["trial_key"]

    @property
    def changed_versions(self) -> dict[str, tuple[str, str]]:
        return changed_versions(self.old[-1]["versions"], self.new[-1]["versions"])


def changed_versions(old_json: str, new_json: str) -> dict[str, tuple[str, str]]:
    """Return the old and the new version of each library that changed."""
    old, new = json_value(old_json, dict), json_value(new_json, dict)
    both = {name: (str(old.get(name, "none")), str(new.get(name, "none"))) for name in old | new}
    return {name: pair for name, pair in both.items() if pair[0] != pair[1]}


def pairs(old: Results, new: Results, repeats: int) -> list[Pair]:
    """Return the pairs in the order of `new`, followed by the trials that only `old` has."""
    old_rows, new_rows = _rows("old", old), _rows("new", new)
    keys = current_keys([*old_rows, *new_rows])
    before, after = _trials(old_rows, keys), _trials(new_rows, keys)
    partners: dict[int, Runs] = {}
    for match_key in _MATCH_KEYS:
        waiting: dict[Hashable, list[Runs]] = {}
        for runs in before:
            waiting.setdefault(match_key(runs[-1]), []).append(runs)
        for index, runs in reversed(list(enumerate(after))):
            if index not in partners and (candidates := waiting.get(match_key(runs[-1]))):
                partners[index] = candidates.pop()
        before = [runs for group in waiting.values() for runs in group]
    found = [(partners.get(index, []), runs) for index, runs in enumerate(after)]
    found += [(runs, []) for runs in before]
    return [Pair(_newest(a, repeats), _newest(_not_in(a, b), repeats)) for a, b in found]


def read(path: str | os.PathLike[str]) -> pd.DataFrame:
    """Read the trials of a store, or of an export in any format."""
    if (file := database.store_path(path)).suffix.lower() not in (".csv", ".json"):
        return load(file)
    try:
        batches = read_results(file).batches
    except OSError as error:
        raise UsageError(f"Cannot read {file} ({error.strerror}): check the path.") from error
    return pd.concat([to_frame(batch.select(list(TRIALS))) for batch in batches])


def _rows(side: str, results: Results) -> list[Row]:
    """Return one side's rows, oldest first."""
    if isinstance(results, str | os.PathLike):
        results = read(results)
    elif not isinstance(results, pd.DataFrame):
        raise UsageError(
            f"{side} must be a DataFrame or the path of a store or an export, not a "
            f"{type(results).__name__}."
        )
    rows = complete(results, ["trial_key", "status"])
    if rows.empty:
        raise UsageError(f"The {side} results hold no trial: run a sweep into them first.")
    if (rows["trial_key"] == "").any():
        raise UsageError(f"Some {side} rows have no trial_key: keep it from sweep or load.")
    return list(
        rows.sort_values("created_at", kind="stable", na_position="first").to_dict("records")
    )


def _trials(rows: list[Row], keys: dict[str, str]) -> list[Runs]:
    """Group the rows by trial and place. The groups are in the order of their newest rows."""
    trials: dict[Hashable, Runs] = {}
    for stored in rows:
        row = {**stored, "join_key": keys.get(stored["trial_key"], stored["trial_key"])}
        place = _MATCH_KEYS[0](row)
        trials[place] = [*trials.pop(place, []), row]
    return list(trials.values())


def _not_in(old: Runs, new: Runs) -> Runs:
    """Drop the new rows that `old` has too, as when one store began as a copy of the other."""
    shared = {row["run_id"] for row in old} - {""}
    return [row for row in new if row["run_id"] not in shared] or new


def _newest(runs: Runs, count: int) -> Runs:
    """Return the newest row, which decides the status, and up to `count - 1` repeats of it."""
    if not runs:
        return []
    alike = [row for row in runs if all(row[n] == runs[-1][n] for n in ("status", "versions"))]
    # `scan` and `explain` store untimed rows, which do not outdate a sweep's timing.
    timed = [row for row in alike if not math.isnan(row["latency_ms"])]
    # A row that was imported twice is still one measurement.
    distinct = {row["run_id"] or id(row): row for row in timed or alike}
    return list(distinct.values())[-count:]
