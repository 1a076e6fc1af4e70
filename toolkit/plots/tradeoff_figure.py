"""Error against speed-up."""

import math

import pandas as pd
import plotly.graph_objects as go

from toolkit.analysis import wording
from toolkit.analysis.wording import Row
from toolkit.plots import encoding
from toolkit.plots.encoding import FAILED, NEUTRAL, Trace, plain
from toolkit.plots.panels import Panel, figure
from toolkit.plots.points import tradeoff_points
from toolkit.plots.scales import Scale, error_scale, speedup_scale

_MOST_COLUMNS = 4
_CROSS = {"symbol": "x-thin", "size": 9, "color": FAILED, "line": {"color": FAILED, "width": 2}}
_FRONTIER = {
    "mode": "lines+markers",
    "legendgroup": "frontier of trusted rows",
    "line": {"color": NEUTRAL, "width": 1, "shape": "vh"},
    "marker": {"symbol": "circle-open", "size": 20, "color": NEUTRAL},
}


def tradeoff(df: pd.DataFrame) -> go.Figure:
    """Error against speed-up with its 95% interval, a panel for each case. Lower right is best.

    Colour is the backend and shape the precision. Only trusted rows are solid and can be on the
    ringed frontier: emulated, weakly checked and inconclusive ones are hollow, and those that are
    not `ok` are crosses. Rows with no speed-up or no finite error are counted under the chart.
    """
    points = tradeoff_points(df)
    colours, cases = encoding.colours(points.rows), list(points.panels.items())
    columns = min(_MOST_COLUMNS, math.ceil(math.sqrt(len(cases)))) or 1
    panels = []
    for start in range(0, len(cases), columns):
        # A scale for each row of panels, or one wild error would flatten them all.
        line = cases[start : start + columns]
        errors = error_scale(row["error"] for _, rows in line for row in rows)
        panels += [_panel(title, rows, errors, colours) for title, rows in line]
    return figure(panels, columns, _legend(points.rows), points.note)


def _panel(title: str, rows: list[Row], errors: Scale, colours: dict[str, str]) -> Panel:
    traces = []
    if frontier := [row for row in rows if row["on_frontier"]]:
        traces.append(_places(frontier, errors) | _FRONTIER | {"hoverinfo": "skip"})
    for label, colour in colours.items():
        if passed := [row for row in rows if row["label"] == label and row["status"] == "ok"]:
            marker = {
                "symbol": [_symbol(row) for row in passed],
                "opacity": [0.95 if row["trusted"] else 0.7 for row in passed],
                "size": [encoding.size(row["precision"]) for row in passed],
                "color": colour,
                "line": {"color": colour, "width": 1.2},
            }
            traces.append(_markers(passed, errors, label, marker, title))
    if failed := [row for row in rows if row["status"] != "ok"]:
        traces.append(_markers(failed, errors, "not ok", _CROSS, title))
    ends = (row[name] for row in rows for name in ("speedup_low", "speedup", "speedup_high"))
    x_axis = speedup_scale(ends).axis()
    return Panel(title, traces, "speed-up over eager fp32", x_axis, errors, rules=[1])


def _symbol(row: Row) -> str:
    return encoding.symbol(row["precision"]) + ("" if row["trusted"] else "-open")


def _places(rows: list[Row], errors: Scale) -> Trace:
    return {"x": [r["speedup"] for r in rows], "y": [errors.place(r["error"]) for r in rows]}


def _markers(rows: list[Row], errors: Scale, name: str, marker: Trace, title: str) -> Trace:
    def reach(end: str) -> list[float | None]:
        distances = (abs(row[end] - row["speedup"]) for row in rows)
        return [distance if math.isfinite(distance) else None for distance in distances]

    interval = {"array": reach("speedup_high"), "arrayminus": reach("speedup_low")}
    return _places(rows, errors) | {
        "mode": "markers",
        "name": plain(name),
        "legendgroup": name,
        "marker": marker,
        "error_x": interval | {"color": marker["color"], "thickness": 1, "width": 0},
        "hovertext": [_hover(row, title) for row in rows],
        "hoverinfo": "text",
    }


def _hover(row: Row, title: str) -> str:
    interval, latency = wording.interval_text(row), wording.latency_text(row)
    lines = [
        title,
        ", ".join([row["status"], *wording.marks(row)]),
        f"speed-up {wording.speedup_text(row)}" + (f" ({interval})" if interval else ""),
        f"latency {latency} ms" if latency else "",
        f"error {wording.error_text(row['error'])}",
        row["message"],
    ]
    body = "<br>".join(plain(line, 60, lines=6) for line in lines if line)
    return f"<b>{plain(wording.choice_label(row))}</b><br>{body}"


def _legend(rows: list[Row]) -> list[Trace]:
    keys = encoding.legend(rows)
    if any(row["status"] == "ok" and not row["trusted"] for row in rows):
        hollow = {"symbol": "circle-open", "size": 9, "color": NEUTRAL}
        keys.append(encoding.key("hollow: emulated, weak or inconclusive", marker=hollow))
    if any(row["status"] != "ok" for row in rows):
        keys.append(encoding.key("not ok", marker=_CROSS, legendgroup="not ok"))
    if any(row["on_frontier"] for row in rows):
        keys.append(encoding.key("frontier") | _FRONTIER)
    dashed = {"color": NEUTRAL, "width": 1, "dash": "dash"}
    return [*keys, encoding.key("eager fp32", "lines", line=dashed)]
