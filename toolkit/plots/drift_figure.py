"""Draws how training moves away from float64, step by step."""

import math

import pandas as pd
import plotly.graph_objects as go

from toolkit.analysis.wording import Row, choice_label, error_text
from toolkit.plots import encoding
from toolkit.plots.encoding import Trace, plain
from toolkit.plots.panels import Panel, figure
from toolkit.plots.points import DRIFTS, by, drift_points
from toolkit.plots.scales import Scale, error_scale

_MOST_STEP_TICKS = 8


def drift(steps: pd.DataFrame) -> go.Figure:
    """Draw the error of the loss, the gradients and the weight updates at each training step.

        drift(load("runs.db", "steps"))

    Each case has a row of panels, and the newest run of each trial has a line.
    """
    points = drift_points(steps)
    colours = encoding.colours(points.rows)
    panels = []
    for title, rows in points.panels.items():
        trials = by(rows, "trial")
        errors = error_scale(row[name] for row in rows for name in DRIFTS)
        last = rows[-1]["step"]
        x_axis = {
            "range": [0.5, last + 0.5],
            "dtick": 1 if last <= _MOST_STEP_TICKS else None,
        }
        for name in DRIFTS:
            lines = [_line(trial, name, errors, colours) for trial in trials.values()]
            heading = f"{title}: {name.removesuffix('_error')}"
            panels.append(Panel(heading, lines, "step", x_axis, errors))
    return figure(panels, len(DRIFTS), encoding.legend(points.rows), points.note, panel_height=230)


def _line(rows: list[Row], name: str, errors: Scale, colours: dict[str, str]) -> Trace:
    first = rows[0]
    label, colour = plain(choice_label(first)), colours[first["label"]]
    return {
        "x": [row["step"] for row in rows],
        "y": [errors.place(row[name]) if math.isfinite(row[name]) else None for row in rows],
        "mode": "lines+markers",
        "name": label,
        "legendgroup": first["label"],
        "line": {"color": colour, "width": 1.5},
        "marker": {
            "symbol": encoding.symbol(first["precision"]),
            "size": encoding.size(first["precision"]),
            "color": colour,
        },
        "hovertext": [
            f"<b>{label}</b><br>step {row['step']:g}: {error_text(row[name])}" for row in rows
        ],
        "hoverinfo": "text",
    }
