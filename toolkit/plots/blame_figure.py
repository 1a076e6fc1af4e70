"""Draws which modules cause a trial's error, beside their local and accumulated errors."""

import math
import re
from collections.abc import Sequence

import pandas as pd
import plotly.graph_objects as go

from toolkit.analysis.wording import Row, choice_label, counted, error_text
from toolkit.base.errors import UsageError
from toolkit.plots import encoding, panels
from toolkit.plots.encoding import FAILED, NEUTRAL, Trace, plain
from toolkit.plots.scales import Scale, error_scale

_MOST_MODULES, _LINE_PX = 20, 24
_MEASURES = {
    "accumulated": ("accumulated: its output's error", "square-open", NEUTRAL, 9),
    "error": ("local: its own code's error", "diamond-open", "#009E73", 9),
    "cause": ("cause: the model's error from it alone", "circle", "#0072B2", 10),
}


def blame(records: pd.DataFrame) -> go.Figure:
    """Draw a line for each of the worst modules, with its cause, local and accumulated error.

        blame(explain(case))
        blame(load("runs.db", "blame"))

    Of several trials' records, the newest trial's are drawn.
    """
    needed = {"module", "responsible", *_MEASURES}
    if not isinstance(records, pd.DataFrame) or not needed <= set(records.columns):
        raise UsageError('blame takes the result of explain, or that of load(store, "blame").')
    if records.empty:
        return panels.empty("There are no blame records: run opgauge explain.")
    rows, title, notes = records.to_dict("records"), "", []
    if {"run_id", "trial_key"} <= set(records.columns):
        trials = [(row["run_id"], row["trial_key"]) for row in rows]
        rows = [row for row, trial in zip(rows, trials, strict=True) if trial == trials[-1]]
        title = f"{rows[0]['case']}, {choice_label(rows[0])}"
        if len(set(trials)) > 1:
            notes.append(f"The newest of {len(set(trials))} explained trials.")
    if len(rows) > _MOST_MODULES:
        notes.append(f"The worst {_MOST_MODULES} of {counted(len(rows), 'module')}.")
    rows = rows[:_MOST_MODULES]
    events = [plain(_event(row), 100, lines=3) for row in rows if row.get("event")]
    heading = [f"<b>{plain(title, 100, lines=1)}</b>"] * bool(title) + events[:1]
    above = "<br>".join(heading)
    scale = error_scale((_value(row, name) for row in rows for name in _MEASURES), "NaN or Inf")
    names, left = panels.listed([row["module"] + _tag(row) for row in rows])
    blamed = [index for index, row in enumerate(rows) if row["responsible"] is True]
    shade = encoding.tint(FAILED, 0.12)
    layout = {
        "xaxis": panels.FRAME | scale.axis() | {"title": panels.axis_name("relative L2 error")},
        "yaxis": panels.FRAME | names,
        "shapes": [panels.band(index - 0.5, index + 0.5, shade, "y") for index in blamed],
        "annotations": [panels.text_at(above, 0, 1, "bottom")],
    }
    traces = [_markers(rows, name, scale) for name in reversed(_MEASURES)]
    if blamed:
        marker = {"symbol": "square", "size": 12, "color": encoding.tint(FAILED, 0.3)}
        traces.append(encoding.key("responsible", marker=marker))
    height = _LINE_PX * max(3, len(rows))
    top = 8 + 16 * (above.count("<br>") + bool(above))
    return panels.framed(traces, layout, height, top, " ".join(notes), left)


def _value(row: Row, name: str) -> float:
    """A module's local error covers the finite entries only, and after a NaN there may be none."""
    if name != "error":
        return row[name]
    if not pd.isna(row.get("nonfinite")) and row["nonfinite"]:
        return math.inf
    return math.nan if row[name] == 0 and row["accumulated"] == math.inf else row[name]


def _markers(rows: Sequence[Row], name: str, scale: Scale) -> Trace:
    label, symbol, colour, size = _MEASURES[name]
    values = [_value(row, name) for row in rows]
    return {
        "x": [None if math.isnan(value) else scale.place(value) for value in values],
        "y": list(range(len(rows))),
        "mode": "markers",
        "name": label,
        "marker": {"symbol": symbol, "color": colour, "size": size + 4 * ("open" in symbol)},
        "hovertext": [_hover(row) for row in rows],
        "hoverinfo": "text",
    }


def _tag(row: Row) -> str:
    return f" ({tag})" if (tag := row.get("event") or row.get("status")) else ""


def _event(row: Row) -> str:
    where = row["source"] and ", at " + re.sub(r"^.*?([^/]*:\d+(: |$))", r"\1", row["source"])
    return f"{row['module']}: {row['event']} in {row['op']}{where}"


def _hover(row: Row) -> str:
    lines = [
        row.get("type", ""),
        *(f"{name} {error_text(row[name])}" for name in reversed(_MEASURES)),
        row.get("status") and f"compiled alone: {row['status']}",
        row.get("event") and f"{row['event']} in {row['op']}",
        row.get("source"),
    ]
    body = "<br>".join(plain(line, 60, lines=4) for line in lines if line)
    return f"<b>{plain(row['module'], 60, lines=2)}</b><br>{body}"
