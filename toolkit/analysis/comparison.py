"""Compares two sets of results trial by trial, such as before and after an upgrade."""

import math
from typing import Any

import pandas as pd

from toolkit.analysis import comparison_speed as speeds
from toolkit.analysis.comparison_pairs import Pair, Results, pairs
from toolkit.analysis.comparison_score import judge_score
from toolkit.analysis.groups import complete, numbered, titles
from toolkit.analysis.ranking import DROP_COLUMNS
from toolkit.analysis.wording import Row, is_quantised, precision_of
from toolkit.base.errors import require_count
from toolkit.base.rows import FAILURES, Record
from toolkit.store.schema import TRIALS, Column

# Another order of summation alone moves a rounding error by up to about this factor.
ERROR_FACTOR = 2.0
# An edit may add some layers, and so some rounding. It does not add this much by the way.
EDIT_ERROR_FACTOR = 10.0
# A more useful outcome ranks higher. Refusals rank 1, and the other failures 0.
_STATUS_RANKS = {"ok": 3, "built": 2, "ill_conditioned": 2, "fallback": 2}
_REFUSALS = ("unsupported", "unavailable")
_IDENTITY = ("case", "backend", "options", "precision", "mode")
_PLACE = ("distribution", "threads", "device", "trial_key")


def _sides(name: str) -> dict[str, Column]:
    return {f"{name}_{side}": TRIALS[name] for side in ("old", "new")}


SCORE_COLUMNS = {
    "score_change": Column("text", "better, worse, same or undecided; empty without scores"),
    "metric": TRIALS["metric"],
    **{n: column for name in ("score", *DROP_COLUMNS) for n, column in _sides(name).items()},
}
EDIT_COLUMNS = {
    "edited": Column("bool", "the case changed between the sides"),
    **_sides("trial_key"),
    **_sides("host"),
}
COMPARISON = {
    **{name: TRIALS[name] for name in _IDENTITY},
    "regression": Column("bool", "it fails `opgauge compare --check`"),
    "status_change": Column("text", "same, better, worse, changed, added or missing"),
    "accuracy": Column("text", "better, worse, same or undecided; empty without two errors"),
    "speed": Column("text", "faster, slower, same or undecided; empty where it was not timed"),
    "baseline_moved": Column("bool", "the baseline itself changed by more than 10%"),
    "versions": Column("text", "those that differ, such as `torch 2.12.0 -> 2.13.0`"),
    "note": Column("text", "anything else to know about the verdicts"),
    **_sides("status"),
    **_sides("error"),
    **_sides("speedup"),
    "speed_ratio": Column("float", "the new speed-up over the old; under 1 is slower"),
    "speed_ratio_low": Column("float", "lower end of its 99.9% interval between runs"),
    "speed_ratio_high": Column("float", "upper end of that interval"),
    "baseline_ratio": Column("float", "the new latency of the baseline over the old"),
    **_sides("latency_ms"),
    **_sides("machine"),
    **_sides("run_id"),
    **{name: TRIALS[name] for name in _PLACE},
    "title": Column("text", "the case's name, with whatever tells it from its namesakes"),
    **_sides("versions"),
    "by_description": Column("bool", "the rows were paired by description, not by their keys"),
    **SCORE_COLUMNS,
    **EDIT_COLUMNS,
}
_BY_DESCRIPTION = (
    "Paired by name, shapes and settings, since an earlier opgauge stored one side under another "
    "kind of key: check that both sides ran the same model."
)
_ERROR_AFTER_EDIT = "The edit may account for the change in error."


def compare(old: Results, new: Results, *, repeats: int = 1) -> pd.DataFrame:
    """Return what changed from `old` to `new`, with one row for each trial that either has.

        changes = compare("before.db", "after.db")
        changes[changes["regression"]][["case", "backend", "status_change", "accuracy", "speed"]]

    Each side is a DataFrame, or the path of a store or an export. Trials join on `trial_key`. Of
    repeated trials the newest counts; `repeats=5` pools the speed-ups of the newest five, which
    decides smaller changes on a noisy machine.

    An edited case has new keys. It joins its earlier self by its file's path or its `Case`'s name,
    and the pair is marked `edited`. Speed is then judged only if the work is the same.

    The keys of `Case` objects changed in store format 3. An older row of one joins a newer row by
    its name, shapes and settings instead, and the pair is marked `by_description`.
    """
    require_count("repeats", repeats)
    found = pairs(old, new, repeats)
    scatter = speeds.unsteadiness(pair for pair in found if pair.old and pair.new)
    records = [
        _facts(pair) | _verdicts(pair, scatter) | {"title": title}
        for pair, title in zip(found, _titles(found), strict=True)
    ]
    return pd.DataFrame(
        {name: _typed([r.get(name) for r in records], c.kind) for name, c in COMPARISON.items()}
    )


def compared(changes: pd.DataFrame) -> "pd.Series[bool]":
    """Mark the rows of a comparison whose trial is on both sides, and was tried on at least one."""
    untried = changes["status_old"].isin(_REFUSALS) & changes["status_new"].isin(_REFUSALS)
    return ~(untried | changes["status_change"].isin(["added", "missing"]))


def _facts(pair: Pair) -> Record:
    newest = (pair.new or pair.old)[-1]
    record = {name: newest[name] for name in (*_IDENTITY, *_PLACE)}
    for side, runs in (("old", pair.old), ("new", pair.new)):
        if runs:
            names = ["status", "error", "machine", "host", "run_id", "trial_key", "versions"]
            names += ["score", *DROP_COLUMNS]
            record["metric"] = runs[-1]["metric"] or record.get("metric")
            record |= {f"{name}_{side}": runs[-1][name] for name in names}
            record |= {f"{n}_{side}": speeds.typical(runs, n) for n in ("speedup", "latency_ms")}
    return record


def _verdicts(pair: Pair, scatter: float) -> Record:
    if not pair.new:
        return {"status_change": "missing"}
    new = pair.new[-1]
    if not pair.old:
        # A case file that dies as it loads has no inputs to give its trials their usual keys.
        unloaded = new["stage"] == "setup" and new["status"] in ("crash", "timeout")
        note = new["message"] if unloaded else ""
        return {"status_change": "added", "regression": unloaded, "note": note}
    old = pair.old[-1]
    status = _status_change(old["status"], new["status"])
    accuracy = _edited_accuracy(pair) if pair.edited else _accuracy(old, new)
    same_data = not pair.edited or old["data_key"] == new["data_key"] != ""
    score, score_note = judge_score(old, new, same_data)
    if score in ("better", "worse") and _incomparable(old, new):
        score = "undecided"
    speed, baseline = speeds.judge_speed(pair, scatter), speeds.baseline_change(pair)
    moved = abs(baseline) > speeds.BASELINE_MOVE
    both_ok = old["status"] == new["status"] == "ok"
    # Becoming right may cost time, so speed counts only between two right answers.
    costlier = both_ok and (speed.verdict == "slower" or (new["emulated"] and not old["emulated"]))
    notes = [new["message"] if status in ("worse", "changed") else "", _emulation(old, new)]
    notes += [_ERROR_AFTER_EDIT * (pair.edited and accuracy == "undecided" and both_ok)]
    notes += [score_note, speed.note, _BY_DESCRIPTION * pair.by_description]
    versions = pair.changed_versions.items()
    return {
        "regression": "worse" in (status, accuracy, score) or costlier,
        "status_change": status,
        "accuracy": accuracy,
        "score_change": score,
        "speed": speed.verdict,
        "speed_ratio": math.exp(speed.change),
        "speed_ratio_low": math.exp(speed.change - speed.margin),
        "speed_ratio_high": math.exp(speed.change + speed.margin),
        "baseline_ratio": math.exp(baseline),
        "baseline_moved": moved,
        "versions": "; ".join(f"{name} {before} -> {after}" for name, (before, after) in versions),
        "note": " ".join(filter(None, notes)),
        "by_description": pair.by_description,
        "edited": pair.edited,
    }


def _status_change(old: str, new: str) -> str:
    if old == new:
        return "same"
    before, after = (_STATUS_RANKS.get(status, int(status in _REFUSALS)) for status in (old, new))
    if after < before or (new in FAILURES and old not in FAILURES):
        return "worse"
    # A failure that is now refused, or no longer installed, was not fixed.
    return "better" if after > before and new in _STATUS_RANKS else "changed"


def _accuracy(old: Row, new: Row) -> str:
    if math.isnan(old["error"]) or math.isnan(new["error"]):
        return ""
    if old["error"] == new["error"]:
        return "same"
    if _incomparable(old, new):
        return "undecided"
    low, high = sorted((old, new), key=lambda row: row["error"])
    # Under the floor an error is luck: exactly zero in one run, and a rounding in the next.
    if high["error"] <= max(ERROR_FACTOR * low["error"], _floor(high)):
        return "same"
    return "worse" if high is new else "better"


def _edited_accuracy(pair: Pair) -> str:
    """Each version has its own reference and floor, so its error may differ for a good reason."""
    old, new = pair.old[-1], pair.new[-1]
    low, high = sorted((old, new), key=lambda row: row["error"])
    if (plain := _accuracy(old, new)) in ("", "undecided") or high["status"] != "ok":
        return plain
    usual = max(low["error"], _floor(low))
    if high["error"] <= ERROR_FACTOR * usual:
        return "same"
    beyond_floor = plain != "same" and high["excess"] > ERROR_FACTOR * low["excess"]
    if beyond_floor or (pair.same_shapes and high["error"] > EDIT_ERROR_FACTOR * usual):
        return "worse" if high is new else "better"
    return "undecided"


def _incomparable(old: Row, new: Row) -> bool:
    """An emulated row has the error of a wider type, and an ill-conditioned one has only noise."""
    statuses = {old["status"], new["status"]}
    # A backend that only simulates quantising still has its error.
    widened = old["emulated"] != new["emulated"] and not is_quantised(new)
    return "ill_conditioned" in statuses or (statuses == {"ok"} and widened)


def _floor(row: Row) -> float:
    """Return the error that rounding explains, or 0 for a failed row, which already exceeds it."""
    precision = precision_of(row)
    rounding = precision.unit_roundoff if precision else 0.0
    if row["error"] == math.inf or row["status"] != "ok":
        return 0.0
    # What quantising costs is the same in every run, so no floor excuses its growth.
    return row["floor"] if row["floor"] > 0 and not is_quantised(row) else rounding


def _emulation(old: Row, new: Row) -> str:
    if math.isnan(old["error"]) or math.isnan(new["error"]):
        return ""
    return {
        (False, False): "",
        (False, True): "It now computes in another precision than asked.",
        (True, False): "It no longer computes in another precision than asked.",
        (True, True): "Both sides compute in another precision than asked.",
    }[old["emulated"], new["emulated"]]


def _titles(found: list[Pair]) -> list[str]:
    rows = complete(pd.DataFrame([(pair.new or pair.old)[-1] for pair in found]))
    rows = numbered(rows)
    names = titles(rows)
    return [names[group] for group in rows["group"]]


def _typed(values: list[Any], kind: str) -> "pd.Series[Any]":
    if kind in ("text", "json"):
        return pd.Series([value or "" for value in values], dtype=str)
    if kind == "bool":
        return pd.Series([bool(value) for value in values], dtype=bool)
    return pd.Series(values, dtype="Int64" if kind == "int" else "float64")
