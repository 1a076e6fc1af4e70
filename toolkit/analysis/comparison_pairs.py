"""Pairs the rows of two sets of results that belong to the same trial."""

import functools
import math
import os
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import pandas as pd

from toolkit.analysis.groups import complete, numbered
from toolkit.analysis.old_keys import current_keys, has_old_key
from toolkit.analysis.versions import CHOICE, lineage, outdated
from toolkit.analysis.wording import Row, json_value
from toolkit.base.errors import UsageError
from toolkit.store import database, load
from toolkit.store.frames import to_frame
from toolkit.store.result_files import read_results
from toolkit.store.schema import TRIALS

Results = pd.DataFrame | str | os.PathLike[str]
Runs = list[Row]
"""The rows of one trial in one place, oldest first."""

Identity = Callable[[Row], Hashable]

# A key leaves out where the trial ran. Rows of one place pair first, then the nearest that remain.
_PLACES: tuple[Identity, ...] = (
    lambda row: (row["device"], row["machine"], row["host"]),
    lambda row: (row["device"], row["machine"]),
    lambda row: row["device"].partition(":")[0],
    lambda row: None,
)
_SAME_HOST, _SAME_MACHINE = _PLACES[:2]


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
        return not self.edited and self.old[-1]["trial_key"] != self.new[-1]["trial_key"]

    @property
    def edited(self) -> bool:
        """Whether the sides are two versions of the case."""
        return self.old[-1]["join_key"] != self.new[-1]["join_key"]

    @property
    def same_shapes(self) -> bool:
        old, new = (json_value(runs[-1]["params"], dict) for runs in (self.old, self.new))
        return all(old.get(name) == new.get(name) for name in ("inputs", "dynamic"))

    @property
    def same_work(self) -> bool:
        """Whether the sides do the same work, as far as shapes and counts can show it."""
        counted = all(self.old[-1][name] == self.new[-1][name] for name in ("flops", "bytes"))
        return not self.edited or (counted and self.same_shapes)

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
    before = _trials(old_rows, keys, _SAME_HOST)
    # Where each run gets a new host, as in CI, repeats can only be pooled across hosts.
    known = {row["host"] for row in old_rows}
    after = _trials(
        new_rows,
        keys,
        lambda row: (_SAME_HOST if repeats == 1 or row["host"] in known else _SAME_MACHINE)(row),
    )
    matching = _Matching(before, after)
    matching.match_keys()
    matching.match_edited()
    return [Pair(_newest(a, repeats), _newest(_not_in(a, b), repeats)) for a, b in matching.found()]


class _Matching:
    """Finds the old trials that each new one is compared with. Trials go by their positions."""

    def __init__(self, before: list[Runs], after: list[Runs]) -> None:
        self._before, self._after = before, after
        self._partners: dict[int, list[int]] = {}

    def match_keys(self) -> None:
        wanted = {n: runs[-1]["join_key"] for n, runs in enumerate(self._after)}
        offered = {n: runs[-1]["join_key"] for n, runs in enumerate(self._before)}
        self._pair(wanted, offered)

    def match_edited(self) -> None:
        """Pair what is left by its case's path or name, wherever that leaves no doubt."""
        if not (new := self._unpaired()):
            return
        old = {n: runs[-1] for n, runs in enumerate(self._before) if not runs[-1]["outdated"]}
        copied = {(row["run_id"], row["created_at"]) for runs in self._before for row in runs}
        swept_again = {
            row["case_key"]
            for *_, row in self._after
            if not row["outdated"] and (row["run_id"], row["created_at"]) not in copied
        }
        # A `Case` that is on both sides is no earlier version of its namesake.
        old = {n: r for n, r in old.items() if r["target"] or r["case_key"] not in swept_again}
        for numbering, shapes in ((True, True), (False, True), (True, False)):
            identity = functools.partial(_edited_identity, numbering=numbering, shapes=shapes)
            self._pair(_unambiguous(new, identity), _unambiguous(old, identity))
            new = self._unpaired()
            taken = {index for indices in self._partners.values() for index in indices}
            old = {n: row for n, row in old.items() if n not in taken}

    def found(self) -> list[tuple[Runs, Runs]]:
        found, taken = [], set[int]()
        for index, runs in enumerate(self._after):
            taken.update(partners := self._partners.get(index, []))
            earlier = [row for partner in partners for row in self._before[partner]]
            # An outdated case counts only if both sides measured it, each in a run of its own.
            if not runs[-1]["outdated"] or (earlier and not _is_among(runs[-1], earlier)):
                found.append((earlier, runs))
        left = (runs for index, runs in enumerate(self._before) if index not in taken)
        return found + [(runs, []) for runs in left if not runs[-1]["outdated"]]

    def _unpaired(self) -> dict[int, Row]:
        rows = ((n, runs[-1]) for n, runs in enumerate(self._after) if n not in self._partners)
        return {n: row for n, row in rows if not row["outdated"]}

    def _pair(self, wanted: dict[int, Hashable], offered: dict[int, Hashable]) -> None:
        for place in _PLACES:
            # Any host of the same kind will do, even if several new hosts must share its rows.
            shared = place in (_SAME_HOST, _SAME_MACHINE)
            taken = {index for indices in self._partners.values() for index in indices}
            waiting: dict[Hashable, list[int]] = defaultdict(list)
            for index, identity in offered.items():
                if shared or index not in taken:
                    waiting[identity, place(self._before[index][-1])].append(index)
            for index, identity in reversed(wanted.items()):
                candidates = waiting.get((identity, place(self._after[index][-1])))
                if candidates and index not in self._partners:
                    self._partners[index] = list(candidates) if shared else [candidates.pop()]


def _edited_identity(row: Row, numbering: bool, shapes: bool) -> Hashable:
    choice = (str(row[name]) for name in CHOICE)
    # Keys of two kinds differ without any edit, so only `current_keys` may pair them.
    return (line, has_old_key(row), *choice) if (line := lineage(row, numbering, shapes)) else None


def _unambiguous(rows: dict[int, Row], identity: Identity) -> dict[int, Hashable]:
    """Return each row's identity, unless it has none or shares it with another case."""
    identities = {index: identity(row) for index, row in rows.items()}
    cases: dict[Hashable, set[str]] = defaultdict(set)
    for index, own in identities.items():
        cases[own].add(lineage(rows[index]))
    return {index: own for index, own in identities.items() if own and len(cases[own]) == 1}


def _is_among(row: Row, others: Runs) -> bool:
    return any(all(row[n] == other[n] for n in ("run_id", "created_at")) for other in others)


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
    rows = numbered(rows)
    rows = rows.assign(outdated=outdated(rows))
    # A path shows that a file was replaced. A `Case` may only share its name with a later one.
    rows = rows[~rows["outdated"] | (rows["target"] == "")]
    rows = rows.sort_values("created_at", kind="stable", na_position="first")
    return list(rows.to_dict("records"))


def _trials(rows: list[Row], keys: dict[str, str], place: Identity) -> list[Runs]:
    """Group the rows by trial and place. The groups are in the order of their newest rows."""
    trials: dict[Hashable, Runs] = {}
    for stored in rows:
        row = {**stored, "join_key": keys.get(stored["trial_key"], stored["trial_key"])}
        trial = row["join_key"], place(row)
        trials[trial] = [*trials.pop(trial, []), row]
    return list(trials.values())


def _not_in(old: Runs, new: Runs) -> Runs:
    """Drop the new rows that `old` has too, as when one store began as a copy of the other."""
    shared = {row["run_id"] for row in old} - {""}
    return [row for row in new if row["run_id"] not in shared] or new


def _newest(runs: Runs, count: int) -> Runs:
    """Return the newest row, which decides the status, and up to `count - 1` repeats of it."""
    if not runs:
        return []
    same = ("join_key", "status", "versions")
    alike = [row for row in runs if all(row[name] == runs[-1][name] for name in same)]
    # `scan` and `explain` store untimed rows, which do not outdate a sweep's timing.
    timed = [row for row in alike if not math.isnan(row["latency_ms"])]
    # A row that was imported twice is still one measurement.
    distinct = {row["run_id"] or id(row): row for row in timed or alike}
    return list(distinct.values())[-count:]
