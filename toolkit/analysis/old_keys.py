"""Matches the trials of `Case` objects across the change of their keys in store format 3.

Earlier formats hashed a `Case`'s bytecode, and their keys cannot be computed again. Such a row can
only be matched by its description. The keys of families and case files did not change.
"""

import json
import math
from collections.abc import Hashable, Iterable

import pandas as pd

from toolkit.analysis.commands import target
from toolkit.analysis.groups import complete
from toolkit.analysis.versions import CHOICE, lineage
from toolkit.analysis.wording import Row, json_value, records

COLUMNS = ("format_version",)
"""The columns that matching reads, besides `selection.COLUMNS`."""
_PLAIN = ("case", "family", "distribution", "seed", "backend", "precision", "mode", "threads")
# The floor follows from the weights and the inputs. Another processor moves only its last digits.
_FLOOR_TOLERANCE = 1e-4
_SIZE_TOLERANCE = 0.01


def current_keys(rows: Iterable[Row]) -> dict[str, str]:
    """Map each old `trial_key` to the current key of the same trial, if the rows show which it is.

    Different models can share a description. An old trial therefore gets the only candidate that
    has its rounding floor. Failing that, neither it nor its candidate may have an alternative.
    """
    groups: dict[Hashable, tuple[dict[str, Row], dict[str, Row]]] = {}
    for row in rows:
        if not target(row):
            old, new = groups.setdefault(_description(row), ({}, {}))
            (old if _is_old(row) else new)[row["trial_key"]] = row
    found = {}
    for old, new in groups.values():
        for key in old.keys() - new.keys():
            candidates = _of_similar_size(old[key], new.values())
            same_floor = [row for row in candidates if _has_same_floor(old[key], row)]
            if len(same_floor) == 1:
                found[key] = same_floor[0]["trial_key"]
            elif len(candidates) == 1 and len(_of_similar_size(candidates[0], old.values())) == 1:
                found[key] = candidates[0]["trial_key"]
    return found


def runs_sharing_a_trial(rows: pd.DataFrame, run: pd.DataFrame) -> set[str]:
    """Return the ids of the runs in `rows` that may have a trial in common with `run`.

    An edit to its case leaves a trial the same one.
    """
    shared = set(rows.loc[rows["trial_key"].isin(run["trial_key"]), "run_id"].unique())
    related = rows["case"].isin(run["case"]) | rows["target"].isin(set(run["target"]) - {""})
    if (others := rows[related & ~rows["run_id"].isin(shared)]).empty:
        return shared
    wanted = set(map(_rough_identity, records(complete(run)))) - {None}
    alike = (row for row in records(complete(others)) if _rough_identity(row) in wanted)
    return shared | {row["run_id"] for row in alike}


def _rough_identity(row: Row) -> Hashable:
    if line := lineage(row, numbering=False, shapes=False):
        return line, *(str(row[name]) for name in CHOICE)
    return None if target(row) else _description(row)


def has_old_key(row: Row) -> bool:
    return _is_old(row) and not target(row)


def _is_old(row: Row) -> bool:
    return bool(pd.isna(row["format_version"]))


def _description(row: Row) -> Hashable:
    nested = [json_value(row[name], dict) for name in ("params", "options")]
    nested[0].pop("repair", None)  # Earlier formats did not record it.
    plain = (None if pd.isna(row[name]) else row[name] for name in _PLAIN)
    return (*plain, json.dumps(nested, sort_keys=True))


def _of_similar_size(row: Row, others: Iterable[Row]) -> list[Row]:
    """Leave out models that are plainly different: they differ in arithmetic and in memory too.

    One count alone can change with the way that a release of torch or opgauge takes it.
    """
    return [
        other
        for other in others
        if not all(abs(other[n] - row[n]) > _SIZE_TOLERANCE * row[n] for n in ("flops", "bytes"))
    ]


def _has_same_floor(one: Row, other: Row) -> bool:
    return one["floor"] > 0 and math.isclose(one["floor"], other["floor"], rel_tol=_FLOOR_TOLERANCE)
