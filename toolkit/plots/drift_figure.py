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

    Each case has a row of panels, and the newest run of each trial has a line. The loss has
    one more point, `trained`, which is after the last step.
    """
    points = drift_points(steps)
    colours = encoding.colours(points.rows)
    panels = []
    for title, rows in points.panels.items():
        trials = by(rows, "trial")
        errors = error_scale(row[name] for row in rows for name in DRIFTS)
        for name in DRIFTS:
            lines = [_line(trial, name, errors, colours) for trial in trials.values()]
            heading = f"{title}: {name.removesuffix('_error')}"
            panels.append(Panel(heading, lines, "step", _steps_axis(rows, name), errors))
    return figure(panels, len(DRIFTS), encoding.legend(points.rows), points.note, panel_height=230)


def _steps_axis(rows: list[Row], name: str) -> Trace:
    """The last record is no step: it holds only the loss of the trained model."""
    steps = int(max((row["step"] for row in rows if not _is_after(row)), default=1))
    every = math.ceil(steps / _MOST_STEP_TICKS)
    ticks = {step: str(step) for step in range(1, steps + 1, every)}
    if name == "loss_error" and _is_after(rows[-1]):
        ticks = {step: text for step, text in ticks.items() if step + every <= steps + 1}
        steps += 1
        ticks[steps] = "trained"
    return {"range": [0.5, steps + 0.5], "tickvals": [*ticks], "ticktext": [*ticks.values()]}


def _is_after(row: Row) -> bool:
    return row["step"] > 1 and math.isnan(row["grad_error"]) and math.isnan(row["update_error"])


def _moment(row: Row) -> str:
    return "after training" if _is_after(row) else f"step {row['step']:g}"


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
        "hovertext": [f"<b>{label}</b><br>{_moment(row)}: {error_text(row[name])}" for row in rows],
        "hoverinfo": "text",
    } | encoding.hideable(rows)
