"""Which rows may be compared with each other, and what to call each such group."""

from collections import defaultdict
from collections.abc import Iterable

import pandas as pd

from toolkit.analysis.wording import visible
from toolkit.errors import UsageError
from toolkit.store.schema import TRIALS

# A speed-up means something only beside others that were measured under the same conditions.
_CONDITIONS = ["distribution", "mode", "machine", "device", "threads"]
_CASE_WITHOUT_KEY = ["case", "family", "params", "seed"]
_CHOICE = ["backend", "options", "precision"]


def complete(df: pd.DataFrame, needed: Iterable[str] = ()) -> pd.DataFrame:
    """A working copy, indexed by position, that has every column of a trial and no NA flag.

    A user's frame may have lost columns, and its dtypes on the way through CSV or JSON.
    """
    if not isinstance(df, pd.DataFrame):
        raise UsageError(
            f"Expected a DataFrame, not a {type(df).__name__}: pass what sweep or load returns."
        )
    for name in needed:
        if name not in df and len(df):
            raise UsageError(f"The frame has no column {name!r}: keep it from sweep or load.")
    rows = df.reset_index(drop=True).reindex(columns=list(TRIALS))
    return pd.DataFrame({name: _typed(rows[name], c.kind) for name, c in TRIALS.items()})


def current(rows: pd.DataFrame) -> pd.DataFrame:
    """Of `complete` rows, the newest of each trial, with its `group` numbered from 0.

    The newest counts whatever its status: an old success does not outlive a new failure.
    """
    keyless = rows[_CASE_WITHOUT_KEY].where(rows["case_key"] == "")
    identity = pd.concat([rows[["case_key", *_CONDITIONS]], keyless], axis=1)
    numbers = identity.groupby(list(identity), dropna=False, sort=False).ngroup()
    rows = rows.assign(group=numbers)
    by_age = rows.sort_values("created_at", kind="stable", na_position="first")
    repeated = by_age.duplicated(["group", "trial_key", *_CHOICE], keep="last")
    # Rows that say neither which trial they are nor when they ran are not known to be repeats.
    dated = by_age["created_at"].notna() & (by_age["backend"] != "") & (by_age["precision"] != "")
    return by_age[~(repeated & (dated | (by_age["trial_key"] != "")))].sort_index()


def titles(rows: pd.DataFrame) -> dict[int, str]:
    """For each group of `current` rows, the case's name and whatever tells it from the others."""
    cases = rows.drop_duplicates("group", keep="last").set_index("group").sort_index()
    names = cases["case"]
    parts = [cases["mode"].where(cases["mode"] != "forward", "")]
    for column, prefix in (("distribution", ""), ("seed", "seed ")):
        varies = cases[column].groupby(names).transform("nunique") > 1
        parts.append((prefix + cases[column].astype(str)).where(varies, ""))
    for column, prefix in (("device", ""), ("threads", "threads="), ("machine", "")):
        if cases[column].nunique() > 1:
            parts.append(prefix + cases[column].astype(str))
    namesakes: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for group, *words in zip(cases.index, names, *parts, strict=True):
        namesakes[tuple(word if isinstance(word, str) else "" for word in words)].append(group)
    found = {}
    for (name, *words), groups in namesakes.items():
        for number, group in enumerate(groups, start=1):
            variant = f"variant {number}" if len(groups) > 1 else ""
            detail = ", ".join(filter(None, [*words, variant]))
            found[group] = visible((name or "unnamed") + (f" ({detail})" if detail else ""))
    return dict(sorted(found.items()))


def _typed(values: pd.Series, kind: str) -> pd.Series:
    if kind in ("text", "json"):
        return values.astype(object).where(values.notna(), "").astype(str)
    if kind == "time":
        return pd.to_datetime(values, utc=True, errors="coerce", format="ISO8601")
    try:
        if kind != "bool":
            return values.astype("float64").astype("Int64" if kind == "int" else "float64")
        # No tolerance was given, no tolerance was missed.
        return values.astype("boolean").fillna(values.name == "within_tolerance").astype(bool)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"The column {values.name!r} must hold {kind} values: convert it with astype."
        ) from error
