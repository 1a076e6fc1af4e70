"""Groups the rows that may be compared with each other, and gives each group a title."""

import functools
import os
from collections import defaultdict
from collections.abc import Iterable

import pandas as pd

from toolkit.analysis import versions
from toolkit.analysis.wording import when
from toolkit.base.errors import UsageError
from toolkit.base.rows import SWEEP_TOOLS
from toolkit.base.texts import visible
from toolkit.store.schema import TRIALS

# A speed-up means something only beside others that were measured under the same conditions.
PLACE = ["machine", "host", "device", "threads"]
CONDITIONS = ["distribution", "mode", *PLACE]
TITLE = "case_title"
"""A column that a part of a larger table may carry, so that its cases keep their titles."""
AGE = ["trial", "created_at", "status", "tool", "latency_ms"]
"""The columns that `newest` reads."""
_CASE_WITHOUT_KEY = ["case", "family", "params", "seed"]
_CHOICE = ["backend", "options", "precision"]


def complete(df: pd.DataFrame, needed: Iterable[str] = ()) -> pd.DataFrame:
    """Return a copy, indexed by position, that has every column of a trial and no NA flag.

    A user's frame may have lost columns, and its dtypes on the way through CSV or JSON.
    """
    if not isinstance(df, pd.DataFrame):
        raise UsageError(
            f"Expected a DataFrame, not a {type(df).__name__}: pass what sweep or load returns."
        )
    for name in needed:
        if name not in df and len(df):
            raise UsageError(f"The frame has no column {name!r}: keep it from sweep or load.")
    given = typed(df)
    absent = _blank().drop(columns=list(given), errors="ignore").iloc[[0] * len(given)]
    rows = pd.concat([given, absent.reset_index(drop=True)], axis=1)
    return rows[[*TRIALS, *[TITLE] * (TITLE in df)]]


def typed(df: pd.DataFrame) -> pd.DataFrame:
    """Convert the columns as `complete` does, without adding any."""
    kinds = {name: column.kind for name, column in TRIALS.items()} | {TITLE: "text"}
    rows = df.reset_index(drop=True)
    columns = {name: _typed(rows[name], kinds[name]) for name in rows if name in kinds}
    return pd.DataFrame(columns, rows.index)


def current(rows: pd.DataFrame) -> pd.DataFrame:
    """Keep the newest `complete` row of each trial, and number their groups from 0.

    The newest counts whatever its status: an old success does not outlive a new failure. Nor
    does an edited case's earlier version outlive its new one.
    """
    rows = numbered(rows)
    # Titled rows were picked from a larger table, which knew more about their versions.
    return newest(rows if TITLE in rows else rows[~versions.outdated(rows)])


def numbered(rows: pd.DataFrame) -> pd.DataFrame:
    """Add the columns `group`, which comparable rows share, and `trial`, which repeats share.

    It also fills in empty hosts, and adds the columns of `versions.dated`.
    """
    rows = rows.assign(host=_hosts(rows))
    keyless = rows["case_key"] == ""
    names = [rows[name].where(keyless) for name in _CASE_WITHOUT_KEY if name in rows]
    group = _numbers(
        [rows[name] for name in ("case_key", *CONDITIONS)] + names * int(keyless.any())
    )
    trial = _numbers([group, *(rows[name] for name in ("trial_key", *_CHOICE))])
    # Rows that say neither which trial they are nor when they ran are not known to be repeats.
    dated = rows["created_at"].notna() & (rows["backend"] != "") & (rows["precision"] != "")
    unique = pd.Series(range(len(rows), 2 * len(rows)), rows.index)
    trial = trial.where(dated | (rows["trial_key"] != ""), unique)
    return versions.dated(rows.assign(group=group, trial=trial))


def newest(rows: pd.DataFrame) -> pd.DataFrame:
    """Keep the one `numbered` row that counts for each trial."""
    by_age = rows[AGE].sort_values("created_at", kind="stable", na_position="first")
    untimed = ~by_age["tool"].isin(SWEEP_TOOLS) & by_age["latency_ms"].isna()
    if untimed.any():
        # `explain` repeats a trial without timing it. Its row counts only if the status changed.
        measured = by_age["status"].where(~untimed).groupby(by_age["trial"]).transform("last")
        changed = (by_age["status"] != measured) & ~by_age["trial"].duplicated(keep="last")
        by_age = by_age[~untimed | changed]
    return rows.loc[by_age.index[~by_age["trial"].duplicated(keep="last")].sort_values()]


def titles(rows: pd.DataFrame) -> dict[int, str]:
    """Return a title for each group of `current` rows: its case's name, made unique if needed."""
    if TITLE in rows:
        return dict(sorted(zip(rows["group"], rows[TITLE], strict=True)))
    cases = rows.drop_duplicates("group", keep="last").set_index("group").sort_index()
    names = cases["case"]
    parts = [cases["mode"].where(cases["mode"] != "forward", "")]
    for column, prefix in (("distribution", ""), ("seed", "seed ")):
        varies = cases[column].groupby(names).transform("nunique") > 1
        parts.append((prefix + cases[column].astype(str)).where(varies, ""))
    for column, prefix in (("device", ""), ("threads", "threads="), ("machine", "")):
        if cases[column].nunique() > 1:
            parts.append(prefix + cases[column].astype(str))
    hosts = cases["host"].where(cases["host"] != "")
    parts.append(("host " + hosts).where(hosts.groupby(cases["machine"]).transform("nunique") > 1))
    parts.append(cases["first_seen"][cases["edited"]].map(version_name).reindex(cases.index))
    namesakes: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for group, *words in zip(cases.index, names, *parts, strict=True):
        namesakes[tuple(word if isinstance(word, str) else "" for word in words)].append(group)
    found = {}
    for (name, *words), groups in namesakes.items():
        marks = _told_apart(cases.loc[groups]) if len(groups) > 1 else {groups[0]: ""}
        for group, mark in marks.items():
            detail = ", ".join(filter(None, [*words, mark]))
            found[group] = visible((name or "unnamed") + (f" ({detail})" if detail else ""))
    return dict(sorted(found.items()))


def version_name(first_seen: pd.Timestamp) -> str:
    return f"version of {when(first_seen)}"


def _told_apart(cases: pd.DataFrame) -> dict[int, str]:
    """Mark namesakes by their paths or their times, whatever the order in which they are listed."""
    cases = cases.sort_values(["first_seen", "case_key"], kind="stable")
    steps = [target.split(os.sep) for target in cases["target"]]  # noqa: PTH206  It may have options too.
    shared = next((n for n, own in enumerate(zip(*steps, strict=False)) if len(set(own)) > 1), 0)
    paths = [os.sep.join(own[shared:]) for own in steps]  # noqa: PTH118
    marks = [f"variant {number + 1}" for number in range(len(cases))]
    for better in (list(map(version_name, cases["first_seen"])), paths):
        if all(better) and len(set(better)) == len(cases):
            marks = better
    return dict(zip(cases.index, marks, strict=True))


def _hosts(rows: pd.DataFrame) -> "pd.Series[str]":
    """An empty host joins the first one that ran its case, or else its machine's only one."""
    named = rows["host"] != ""
    if named.all() or not named.any():
        return rows["host"]
    by_age = rows[["host", "machine", "case_key", "case", "created_at"]]
    by_age = by_age.sort_values("created_at", kind="stable")
    known, machines = by_age["host"].where(named), by_age["machine"]
    hosts = known
    for name in ("case_key", "case"):
        hosts = hosts.fillna(known.groupby([machines, by_age[name]]).transform("first"))
    alike = known.groupby(machines)
    hosts = hosts.fillna(alike.transform("first").where(alike.transform("nunique") == 1))
    return hosts.fillna("").reindex(rows.index)


@functools.cache
def _blank() -> pd.DataFrame:
    return typed(pd.DataFrame(index=[0], columns=list(TRIALS), dtype=float))


def _numbers(columns: list[pd.Series]) -> pd.Series:
    return columns[0].groupby(columns, dropna=False, sort=False).ngroup()


def _typed(values: pd.Series, kind: str) -> pd.Series:
    if kind in ("text", "json"):
        if values.dtype == "str":
            return values.fillna("")
        return values.astype(object).where(values.notna(), "").astype(str)
    if kind == "time":
        if isinstance(values.dtype, pd.DatetimeTZDtype):
            return values.dt.tz_convert("UTC")
        return pd.to_datetime(values, utc=True, errors="coerce", format="ISO8601")
    try:
        if kind != "bool":
            return values.astype("float64").astype("Int64" if kind == "int" else "float64")
        # A row without a tolerance has not missed one.
        return values.astype("boolean").fillna(values.name == "within_tolerance").astype(bool)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"The column {values.name!r} must hold {kind} values: convert it with astype."
        ) from error
