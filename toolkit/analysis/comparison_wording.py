"""Words a comparison, in the same way for the terminal, the chart and the dashboard."""

import math

import pandas as pd

from toolkit.analysis import score_wording
from toolkit.analysis.comparison import compared
from toolkit.analysis.comparison_pairs import changed_versions
from toolkit.analysis.ranking import DROP_COLUMNS
from toolkit.analysis.wording import Row, choice_label, counted, tally
from toolkit.base.texts import visible

_MOST_NAMED = 5
_UNPAIRED = ("added", "missing")
_VERDICTS = {
    "Status": "status_change",
    "Accuracy": "accuracy",
    "Score": "score_change",
    "Speed": "speed",
}


def summary(changes: pd.DataFrame) -> list[str]:
    """Return the sentences that sum up the comparison. The first is its headline."""
    shared = changes[compared(changes)]
    left_out = changes.loc[~compared(changes), "status_change"]
    left_out = left_out.map({"added": "only in the new", "missing": "only in the old"})
    lines = [
        f"{counted(len(shared), 'trial')} compared: "
        f"{counted(int(changes['regression'].sum()), 'regression')}."
    ]
    if shared.empty:
        lines = ["Nothing was compared: no trial ran on both sides."]
    if edited := list(dict.fromkeys(changes.loc[changes["edited"], "title"])):
        more = [f"{len(edited) - _MOST_NAMED} more"] * (len(edited) > _MOST_NAMED)
        names = "; ".join(edited[:_MOST_NAMED] + more)
        lines.append(f"Edited, and compared with the earlier version: {names}.")
    if len(left_out):
        lines.append(f"Not compared: {tally(left_out.fillna('ran on neither side'))}.")
    added, missing = (changes.loc[changes["status_change"] == s, "case"] for s in _UNPAIRED)
    if (added.isin(missing) & ~added.isin(shared["case"])).any():
        lines.append("Cases that share a name but differ in path or settings were not paired.")
    for name, column in _VERDICTS.items():
        if verdicts := tally(filter(None, shared[column])):
            lines.append(f"{name}: {verdicts}.")
    sides = shared[["versions_old", "versions_new"]].drop_duplicates().itertuples(index=False)
    versions = dict.fromkeys(
        f"{name} {before} -> {after}"
        for old, new in sides
        for name, (before, after) in changed_versions(old, new).items()
    )
    if len(shared):
        lines.append(f"Versions: {'; '.join(versions) or 'the same'}.")
    places = shared[["machine_old", "machine_new"]].drop_duplicates().itertuples(index=False)
    lines += [f"Machine: {old} -> {new}." for old, new in places if old != new]
    hosts = shared[["host_old", "host_new"]].drop_duplicates().itertuples(index=False)
    lines += [f"Host: {old} -> {new}." for old, new in hosts if old and new and old != new]
    return [visible(line) for line in (*lines, *_doubts(shared))]


def regression_text(row: Row) -> str:
    """Say in a line which trial regressed, and how."""
    changes = [
        status_text(row) * (row["status_change"] != "same"),
        f"accuracy {accuracy_text(row)}" * (row["accuracy"] == "worse"),
        f"score {score_text(row)}" * (row["score_change"] == "worse"),
        f"speed {speed_text(row)}" * (row["speed"] == "slower"),
    ]
    # A worse status explains the others.
    what = changes[0] or ", ".join(filter(None, changes)) or "now emulated"
    return visible(f"{title_text(row)}, {choice_label(row)}: {what}. {row['note']}".strip())


def title_text(row: Row) -> str:
    return str(row["title"]) + " (edited)" * bool(row.get("edited"))


def status_text(row: Row) -> str:
    if row["status_change"] in _UNPAIRED:
        return str(row["status_change"])
    old, new = row["status_old"], row["status_new"]
    return str(new) if old == new else f"{old} -> {new}"


def accuracy_text(row: Row) -> str:
    """Return text such as `worse 30x`."""
    low, high = sorted((row["error_old"], row["error_new"]))
    if row["accuracy"] not in ("better", "worse") or not 0 < low < high < math.inf:
        return str(row["accuracy"])
    factor = float(f"{high / low:.2g}")
    return f"{row['accuracy']} {factor:g}x"


def score_text(row: Row) -> str:
    """Return text such as `worse 0.910 -> 0.850`, with the digits that tell the two apart."""
    old, new = row["score_old"], row["score_new"]
    if row["score_change"] not in ("better", "worse") or math.isnan(old - new):
        return str(row["score_change"])
    texts = [score_wording.score_text(score) for score in (old, new)]
    if texts[0] == texts[1]:
        texts = [f"{score:.5g}" for score in (old, new)]
    return f"{row['score_change']} {' -> '.join(texts)}"


def drops_text(row: Row) -> str:
    """Return text such as `drop 0 (-0.010 to 0.010) -> 0.060 (0.050 to 0.070)`."""
    texts = []
    for own in (side(row, "old"), side(row, "new")):
        interval = score_wording.drop_interval_text(own)
        texts.append(score_wording.drop_text(own) + (interval and f" ({interval})"))
    return f"drop {' -> '.join(texts)}" if all(texts) else ""


def side(row: Row, which: str) -> Row:
    """Return the row with the score and drop of its `old` or `new` side under a trial's names."""
    return {**row, **{name: row[f"{name}_{which}"] for name in ("score", *DROP_COLUMNS)}}


def speed_text(row: Row) -> str:
    """Return text such as `slower 0.87x (0.80-0.94)`, with the interval rounded outwards."""
    ratio, low, high = (row[f"speed_ratio{end}"] for end in ("", "_low", "_high"))
    if math.isnan(ratio):
        return str(row["speed"])
    decimals = max(2, 1 - math.floor(math.log10(ratio)))
    text, scale = f"{row['speed']} {ratio:.{decimals}f}x", 10**decimals
    if math.isnan(low):
        return text
    low, high = math.floor(low * scale) / scale, math.ceil(high * scale) / scale
    return f"{text} ({low:.{decimals}f}-{high:.{decimals}f})"


def baseline_text(row: Row) -> str:
    return f"baseline {row['baseline_ratio'] - 1:+.0%}" if row["baseline_moved"] else ""


def _doubts(shared: pd.DataFrame) -> list[str]:
    lines = []
    if count := int(shared["by_description"].sum()):
        lines.append(
            f"Paired by description, as their keys cannot be compared: {counted(count, 'trial')}."
        )
    if len(moved := shared.loc[shared["baseline_moved"], "baseline_ratio"] - 1):
        span = " to ".join(dict.fromkeys(f"{end:+.0%}" for end in (moved.min(), moved.max())))
        cause = "the edit, the machine" if shared["edited"][moved.index].any() else "the machine"
        lines.append(
            f"The baseline moved in {counted(len(moved), 'trial')}: its own time changed "
            f"by {span}. That is {cause} or torch, and a speed-up hides what slows both sides."
        )
    wide = (shared["speed"] == "undecided") & (shared["speed_ratio_high"] > 1)
    if count := int((wide & (shared["speed_ratio_low"] < 1)).sum()):
        lines.append(
            f"Noise leaves {counted(count, 'speed')} undecided: sweep several times on each side "
            "and compare with repeats, or use a quieter machine."
        )
    return lines
