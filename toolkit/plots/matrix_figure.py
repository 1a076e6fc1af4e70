"""Draws every trial in one grid: cases down, backends and precisions across."""

import math
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from toolkit.analysis import score_wording, wording
from toolkit.analysis.wording import Row, records
from toolkit.base.errors import unknown
from toolkit.plots import encoding
from toolkit.plots.encoding import FAILED, GOOD, NEUTRAL, Trace, plain, status_colour, tint
from toolkit.plots.panels import empty, framed, listed, text_at
from toolkit.plots.points import by, described, last_cases, note

VALUES = {"status": "status", "speedup": "speed-up", "excess": "excess", "score_drop": "score drop"}
MOST_CASES = 100
# More columns than this leave no room for a cell's text, so further backends go underneath.
_FEWEST_COLUMNS, MOST_COLUMNS = 8, 16
_ROW_PX, _HEADER_PX = 24, 58
_SHORT = {"inaccurate": "wrong", "nonfinite": "NaN/Inf", "ill_conditioned": "ill-cond."}
_SHORT |= {"unsupported": "unsupp.", "unavailable": "unavail."}
_SHORT_PRECISIONS = {"calibrator=": "", "percentile": "pct", "dynamic": "dyn"}
_FULL_SPEEDUP, _FULL_EXCESS = 8, 64
# A drop's colour starts to deepen at the first share of the score, and is full at the second.
_FAINT_DROP, _FULL_DROP = 1e-3, 0.1
_LEGENDS = {
    "status": {},
    "speedup": {"faster": tint(GOOD, 0.6), "slower": tint(encoding.SLOWER, 0.6)},
    "excess": {"ok; deeper is more excess": tint(GOOD, 0.45)},
    "score_drop": {"higher score": tint(GOOD, 0.6), "lower score": tint(encoding.SLOWER, 0.6)},
}
Choice = tuple[str, str]


def matrix(df: pd.DataFrame, value: str = "status") -> go.Figure:
    """Draw a heat map of each trial's `status`, `speedup`, `excess` or `score_drop`.

    A trial that is not `ok` shows its status whatever the value: a wrong answer has no speed-up
    worth reading. An asterisk marks an emulated, weakly checked or inconclusive one.
    """
    return matrix_in_blocks(df, value, MOST_COLUMNS)


def matrix_in_blocks(df: pd.DataFrame, value: str, most_columns: int) -> go.Figure:
    if value not in VALUES:
        raise unknown("value", value, VALUES)
    shown, reasons = last_cases(described(df, ["status", value]), MOST_CASES)
    rows = records(shown.sort_values("group", kind="stable"))
    if not rows:
        return empty("")
    blocks = [block for own in by(rows, "mode").values() for block in _blocks(own, most_columns)]
    widest = max(_FEWEST_COLUMNS, *(len(_choices(block)) for block in blocks))
    height = sum(_ROW_PX * len(by(block, "title")) + _HEADER_PX for block in blocks) - _HEADER_PX
    layout: dict[str, Any] = {"annotations": []}
    traces, top = _legend(rows, value), 1.0
    for index, block in enumerate(blocks):
        n, titles, choices = str(index + 1) if index else "", [*by(block, "title")], _choices(block)
        width, bottom = len(choices) / widest, max(0, top - _ROW_PX * len(titles) / height)
        layout[f"xaxis{n}"] = _axis([_heading(p) for _, p in choices], f"y{n}", [0, width])
        layout[f"xaxis{n}"] |= {"side": "top", "tickangle": 0}
        layout[f"yaxis{n}"] = _axis([], f"x{n}", [bottom, top]) | listed(titles)[0]
        layout["annotations"] += _backend_names(choices, width, top)
        cells = _cells(block, titles, choices, value)
        traces += [cell | {"xaxis": f"x{n}", "yaxis": f"y{n}"} for cell in cells]
        top = bottom - _HEADER_PX / height
    left = listed([*by(rows, "title")])[1]
    doubtful = any(row["status"] == "ok" and not row["trusted"] for row in rows)
    notes = ["* emulated, weak or inconclusive." * doubtful, note(reasons, len(df), "row")]
    return framed(traces, layout, height, _HEADER_PX - 12, " ".join(filter(None, notes)), left)


def _blocks(rows: list[Row], most_columns: int) -> list[list[Row]]:
    """Split the rows into blocks that are not too wide, between backends where that is enough."""
    blocks: list[list[Choice]] = [[]]
    for _, own in sorted(by(rows, "label").items()):
        choices = _choices(own)
        for start in range(0, len(choices), most_columns):
            part = choices[start : start + most_columns]
            if len(blocks[-1]) + len(part) > most_columns:
                blocks.append([])
            blocks[-1] += part
    return [[row for row in rows if (row["label"], row["precision"]) in own] for own in blocks]


def _choices(rows: list[Row]) -> list[Choice]:
    choices = by(rows, "label", "precision")
    return sorted(choices, key=lambda choice: (choice[0], encoding.precision_order(choice[1])))


def _heading(precision: str) -> str:
    for word, short in _SHORT_PRECISIONS.items():
        precision = precision.replace(word, short)
    return plain(precision, 10, 1)


def _axis(names: list[str], anchor: str, domain: list[float]) -> dict[str, Any]:
    ticks = {"tickvals": list(range(len(names))), "ticktext": names, "tickfont": {"size": 11}}
    bare = {"showgrid": False, "zeroline": False, "fixedrange": True, "ticks": ""}
    return ticks | bare | {"range": [-0.5, len(names) - 0.5], "anchor": anchor, "domain": domain}


def _backend_names(choices: list[Choice], width: float, top: float) -> list[Trace]:
    labels = [label for label, _ in choices]
    found = []
    for label in dict.fromkeys(labels):
        count = labels.count(label)
        middle = width * (labels.index(label) + count / 2) / len(labels)
        name = text_at(
            f"<b>{plain(label, max(11, 9 * count), lines=1)}</b>", middle, top, "bottom", 20
        )
        found.append(name | {"xanchor": "center", "hovertext": plain(label)})
    return found


def _cells(rows: list[Row], titles: list[str], choices: list[Choice], value: str) -> list[Trace]:
    across = {choice: place for place, choice in enumerate(choices)}
    down = {title: place for place, title in enumerate(titles)}
    x = [across[row["label"], row["precision"]] for row in rows]
    y = [down[row["title"]] for row in rows]
    texts, fills = zip(*(_look(row, value) for row in rows), strict=True)
    # One heat map holds both the ramp and the statuses, so each colour is a step of its scale.
    steps = {fill: step for step, fill in enumerate(dict.fromkeys(fills))}
    z: list[list[float | None]] = [[None] * len(choices) for _ in titles]
    for column, line, fill in zip(x, y, fills, strict=True):
        z[line][column] = steps[fill] + 0.5
    scale = [[(step + end) / len(steps), fill] for fill, step in steps.items() for end in (0, 1)]
    heat = {"type": "heatmap", "z": z, "zmin": 0, "zmax": len(steps), "colorscale": scale}
    heat |= {"xgap": 2, "ygap": 2, "showscale": False, "hoverinfo": "skip", "showlegend": False}
    # A heat map's cells cannot be clicked, but unseen markers on them can.
    unseen = {"symbol": "square", "size": _ROW_PX - 4, "color": tint(NEUTRAL, 0)}
    words: Trace = {"x": x, "y": y, "text": texts, "mode": "markers+text", "marker": unseen}
    words |= {"textfont": {"size": 11}, "showlegend": False}
    edges = [n - 0.5 for n in range(1, len(choices)) if choices[n][0] != choices[n - 1][0]]
    lines = {
        "x": [place for edge in edges for place in (edge, edge, None)],
        "y": [-0.5, len(titles) - 0.5, None] * len(edges),
        "mode": "lines",
        "line": {"color": NEUTRAL, "width": 1.5},
    }
    hovers = encoding.hovers(rows, _excess)
    return [heat, lines | {"hoverinfo": "skip", "showlegend": False}, words | hovers]


def _look(row: Row, value: str) -> tuple[str, str]:
    """Return a cell's text and colour."""
    status, number = str(row["status"]), row[value]
    if status != "ok":
        shows_excess = value == "excess" and status == "inaccurate" and not math.isnan(number)
        word = wording.excess_text(number) if shows_excess else _SHORT.get(status, status)
        return plain(word, 10, lines=1), _status_fill(status)
    doubt = "" if row["trusted"] else "*"
    if value == "status":
        return f"ok{doubt}", _status_fill(status)
    if value == "score_drop":
        text = score_wording.drop_text(row)
        return text + doubt if text else "no score", _drop_fill(row)
    if not 0 <= number < math.inf or (value == "speedup" and not number):
        return "untimed" if value == "speedup" else "ok", tint(NEUTRAL, 0.06)
    if value == "excess":
        return plain(wording.excess_text(number)) + doubt, _ramp(GOOD, 1 + number, _FULL_EXCESS)
    colour = GOOD if number > 1 else encoding.SLOWER
    tied = row["speedup_low"] <= 1 <= row["speedup_high"]
    ratio = 1 if tied else max(number, 1 / number)
    return wording.speedup_text(row) + doubt, _ramp(colour, ratio, _FULL_SPEEDUP)


def _drop_fill(row: Row) -> str:
    drop = row["score_drop"]
    if not (row["score_drop_low"] > 0 or row["score_drop_high"] < 0):
        return tint(NEUTRAL, 0.06)
    whole = abs(row["score"] + drop)
    share = abs(drop) / whole if 0 < whole < math.inf else abs(drop)
    colour = encoding.SLOWER if drop > 0 else GOOD
    return _ramp(colour, 1 + share / _FAINT_DROP, _FULL_DROP / _FAINT_DROP)


def _ramp(colour: str, ratio: float, full: float) -> str:
    depth = math.sqrt(min(1, math.log(ratio) / math.log(full)))
    return tint(colour, round(0.08 + 0.52 * depth, 2)) if depth else tint(NEUTRAL, 0.06)


def _status_fill(status: str) -> str:
    colour = status_colour(status)
    return tint(colour, {FAILED: 0.85, NEUTRAL: 0.18}.get(colour, 0.4))


def _excess(row: Row) -> str:
    return "" if math.isnan(row["excess"]) else f"excess {wording.excess_text(row['excess'])}"


def _legend(rows: list[Row], value: str) -> list[Trace]:
    statuses = [status for status in by(rows, "status") if status != "ok" or value == "status"]
    fills = _LEGENDS[value] | {status: _status_fill(status) for status in statuses}
    return [
        encoding.key(name, marker={"symbol": "square", "size": 14, "color": fill})
        for name, fill in fills.items()
    ]
