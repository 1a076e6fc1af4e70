"""Recognises the versions of an edited case, whose keys differ, and finds the outdated ones."""

import json
import os
import re

import pandas as pd

from toolkit.analysis.wording import Row, json_value, records
from toolkit.base.rows import SWEEP_TOOLS

CHOICE = ("backend", "options", "precision", "mode", "threads")
"""With its case, these columns make a trial."""
_PLACE = ["machine", "host", "device"]
_TIES = ["lineage", "path", "digest"]
_SEEN = ["case_key", "case", "target", "tool", "run_id", "created_at", *_PLACE, *_TIES]
_DESCRIPTION = ["case_key", "case", "family", "target", "params", "distribution", "seed"]
_DESCRIPTION += ["repaired", "tool"]
_NONE = -1
_NUMBERING = re.compile(r" #\d+$")


def lineage(row: Row, numbering: bool = True, shapes: bool = True) -> str:
    """Return what the versions of a case have in common. It is empty if that is not known.

    A file is known by its path. A `Case` is known by its name, with the `numbering` that a sweep
    gives namesakes, and by its `shapes`, since one name often serves for a series of sizes.
    """
    # Format 1 has no file's folder. The models that a tool makes up are no edits of each other.
    no_path = row["family"] == "file" and not (row["target"] or row["tool"])
    if no_path or row["repaired"] or row["tool"] == "scan" or not row["case_key"]:
        return ""
    params, target = json_value(row["params"], dict), row["target"]
    name = row["case"] if numbering and not target else _NUMBERING.sub("", row["case"])
    # The parameters of a family or a grid were chosen, while a file's follow from its text.
    chosen = {key: params.get(key) for key in ("steps", "lr")} if target else dict(params)
    chosen.pop("dynamic", None)
    chosen.pop("sha256", None)
    if not shapes:
        chosen.pop("inputs", None)
    drawn = row["distribution"], str(row["seed"])
    return json.dumps([name, target and os.path.normpath(target), chosen, drawn], sort_keys=True)


def dated(rows: pd.DataFrame) -> pd.DataFrame:
    """Add when each case was `first_seen`, and whether it is one of several `edited` versions.

    It also adds the numbers that `outdated` reads, so that a change of filter parses nothing.
    """
    first_seen = rows["created_at"].groupby(rows["case_key"]).transform("min")
    rows = rows.assign(first_seen=first_seen, edited=False, **_ties(rows))
    if (rows[_TIES] == _NONE).all(axis=None):
        return rows
    seen = _sightings(rows.loc[(rows[_TIES] != _NONE).any(axis=1), _SEEN])
    edited: set[str] = set()
    for line, version in (("lineage", "case_key"), ("path", "digest")):
        known = seen[seen[line] != _NONE]
        counts = known.groupby([line, "tool"])[[version, "time"]].transform("nunique")
        edited |= set(known.loc[(counts > 1).all(axis=1), "case_key"].tolist())
    return rows.assign(edited=rows["case_key"].isin(edited))


def outdated(rows: pd.DataFrame, among: "pd.Series[bool] | bool" = True) -> "pd.Series[bool]":
    """Mark the `dated` rows of a case that has a newer version `among` the rows of its place."""
    own = rows.loc[rows["edited"] & among, _SEEN]
    marks = pd.Series(False, rows.index)
    if len(own):
        seen = _sightings(own)
        # An edited file also outdates its earlier runs under other seeds and distributions.
        seen["old"] = _replaced(seen, "lineage", "case_key") | _replaced(seen, "path", "digest")
        # One key can have several paths or names. It stays while it is the newest under any.
        old = seen.groupby(["case_key", *_PLACE], as_index=False)["old"].all()
        found = own[["case_key", *_PLACE]].merge(old, how="left")["old"]
        marks[own.index] = found.eq(True).to_numpy()
    return marks


def _ties(rows: pd.DataFrame) -> dict[str, "pd.Series[int]"]:
    """Number each row's lineage, its file's path, and that file's content."""
    own = rows.groupby(["case_key", "case", "target", "tool"], sort=False).ngroup()
    cases = rows.loc[~own.duplicated(), _DESCRIPTION]
    # Few names have several keys, so this spares most tables the reading of their parameters.
    names = cases["case"].str.replace(_NUMBERING.pattern, "", regex=True)
    suspects = cases[cases["case_key"].groupby(names).transform("nunique") > 1]
    found = [(lineage(case), *_file(case)) for case in records(suspects)]
    texts = pd.DataFrame(found, own[suspects.index], _TIES, dtype=object)
    numbers = texts.assign(**{n: texts[n].where(texts[n] != "").factorize()[0] for n in _TIES})
    numbers = numbers.reindex(own, fill_value=_NONE).set_axis(rows.index)
    return {name: numbers[name].astype(int) for name in _TIES}


def _sightings(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the last row of each case in each run and place, with the `time` that counts."""
    swept = rows["tool"].isin(SWEEP_TOOLS)
    # A resumed sweep can hold two versions. The cases of another tool's run belong together.
    ended = rows["created_at"].groupby(rows["run_id"]).transform("max")
    seen = rows.assign(
        time=rows["created_at"].where(swept, ended), tool=rows["tool"].mask(swept, "")
    )
    # Explaining an old version does not make it the newest.
    seen = seen[swept | ~swept.groupby(rows["case_key"]).transform("any")]
    seen = seen.sort_values("time", kind="stable", na_position="first")
    return seen.drop_duplicates(["case_key", "target", "run_id", *_PLACE], keep="last")


def _file(row: Row) -> tuple[str, str]:
    """Return the path of the case's file without its options, and the digest of its content."""
    params = json_value(row["params"], dict) if row["family"] == "file" else {}
    path = re.match(rf".*?{re.escape(os.sep + str(params.get('file')))}(?=$|[:@])", row["target"])
    return (os.path.normpath(path[0]), str(params.get("sha256"))) if path else ("", "")


def _replaced(seen: pd.DataFrame, line: str, version: str) -> "pd.Series[bool]":
    """Mark the sightings whose `version` is not the one that was last seen in their `line`."""
    keys = [seen[name] for name in (line, "tool", *_PLACE)]
    last = seen["time"].groupby([*keys, seen[version]]).transform("max")
    old = (seen[line] != _NONE) & (last < seen["time"].groupby(keys).transform("max"))
    # Namesakes that one sweep numbered apart stay two cases, even if the second later runs alone.
    runs = seen.assign(successor=seen["case_key"].groupby(keys).transform("last"))
    objects = seen.loc[seen["target"] == "", ["case_key", "run_id", "case"]]
    together = runs[old].merge(
        objects, left_on=["successor", "run_id"], right_on=["case_key", "run_id"]
    )
    apart = together.loc[together["case_x"] != together["case_y"], "case_key_x"]
    return old & ~seen["case_key"].isin(apart)
