"""Draws error against speed-up."""

import math

import pandas as pd
import plotly.graph_objects as go

from toolkit.analysis import wording
from toolkit.analysis.groups import TITLE
from toolkit.analysis.recommendations import Recommendation, recommend
from toolkit.analysis.wording import Row
from toolkit.base.errors import require_number
from toolkit.plots import encoding
from toolkit.plots.encoding import CROSS, NEUTRAL, Trace, plain, tint
from toolkit.plots.panels import Panel, Spec, band, grid, slower
from toolkit.plots.points import Points, by, described, tradeoff_points
from toolkit.plots.scales import Scale, error_scale, speedup_scale

_MOST_COLUMNS = 3
_FRONTIER = {
    "mode": "lines+markers",
    "legendgroup": "frontier of trusted rows",
    "line": {"color": NEUTRAL, "width": 1, "shape": "vh"},
    "marker": {"symbol": "circle-open", "size": 20, "color": NEUTRAL},
}


def tradeoff(df: pd.DataFrame, budget: float | None = None) -> go.Figure:
    """Draw error against speed-up and its 95% interval, case by case. Lower right is best.

    Colour is the backend and shape the precision. Only trusted rows are solid and can be on the
    ringed frontier: emulated, weakly checked and inconclusive ones are hollow, and those that are
    not `ok` are crosses. Rows with no speed-up or no finite error are counted under the chart.
    Each panel names what `best` picks within the error `budget`, and shades what exceeds it.
    """
    if budget == math.inf:
        budget = None
    if budget is not None:
        require_number("budget", budget, zero_too=True)
    rows = described(df, ["status", "error", "speedup"])
    points = tradeoff_points(rows, len(df))
    # Among fewer cases a title could come out shorter, so these keep the ones that they have.
    drawn = rows.assign(**{TITLE: rows["title"]})[rows["title"].isin(points.panels)]
    found = recommend(drawn, budget)
    return go.Figure(tradeoff_spec(points, found, budget))


def tradeoff_spec(points: Points, found: list[Recommendation], budget: float | None) -> Spec:
    picks = {pick.title: pick for pick in found}
    colours, cases = encoding.colours(points.rows), list(points.panels.items())
    columns = min(_MOST_COLUMNS, math.ceil(math.sqrt(len(cases)))) or 1
    panels = []
    for start in range(0, len(cases), columns):
        # Each row of panels has its own scale, or one huge error would flatten them all.
        line = cases[start : start + columns]
        values = [row["error"] for _, shown in line for row in shown]
        errors = error_scale(values if budget is None else [*values, budget])
        panels += [_panel(picks[title], shown, errors, colours, budget) for title, shown in line]
    return grid(panels, columns, _legend(points.rows), points.note)


def _panel(
    pick: Recommendation,
    rows: list[Row],
    errors: Scale,
    colours: dict[str, str],
    budget: float | None,
) -> Panel:
    traces = []
    if frontier := [row for row in rows if row["on_frontier"]]:
        traces.append(_places(frontier, errors) | _FRONTIER | {"hoverinfo": "skip"})
    for label, passed in sorted(by((r for r in rows if r["status"] == "ok"), "label").items()):
        traces.append(_marks(passed, errors, label, encoding.markers(passed, colours[label])))
    if failed := [row for row in rows if row["status"] != "ok"]:
        crosses = {"mode": "markers", "marker": CROSS, "legendgroup": "not ok"}
        traces.append(_marks(failed, errors, "not ok", crosses))
    speedups = speedup_scale(r[n] for r in rows for n in ("speedup_low", "speedup", "speedup_high"))
    shapes, labels = [slower(speedups)], [_corner("slower", 0, "bottom")]
    if budget is not None:
        shapes.append(band(errors.place(budget), errors.high, tint(NEUTRAL, 0.2), "y"))
        labels.append(_corner("over budget", 1, "top"))
    if pick.row and wording.speedup_text(pick.row) and math.isfinite(pick.row["error"]):
        labels.append(_arrow(pick.row, errors))
    return Panel(
        pick.title,
        traces,
        "speed-up over eager fp32",
        speedups.axis(),
        errors,
        rules=[1],
        subtitle=_verdict(pick, budget),
        shapes=shapes,
        labels=labels,
    )


def _verdict(pick: Recommendation, budget: float | None) -> str:
    if not pick.row:
        return "no ok choice" + ("" if budget is None else " within the budget")
    words = [wording.choice_label(pick.row), wording.speedup_text(pick.row)]
    doubts = [caveat.brief for caveat in pick.caveats]
    return "fastest: " + ", ".join(filter(None, [*words, *doubts]))


def _corner(text: str, y: int, anchor: str) -> Trace:
    place = {"x": 0, "y": y, "xref": "x domain", "yref": "y domain"}
    style = {"xanchor": "left", "yanchor": anchor, "font": {"size": 10, "color": NEUTRAL}}
    return {"text": text, "showarrow": False, **place, **style}


def _arrow(row: Row, errors: Scale) -> Trace:
    x, y = math.log10(row["speedup"]), math.log10(errors.place(row["error"]))
    is_low = 2 * y < math.log10(errors.low) + math.log10(errors.high)
    place = {"x": x, "y": y, "xref": "x", "yref": "y", "ax": -12, "ay": -34 if is_low else 34}
    style = {"arrowcolor": NEUTRAL, "arrowwidth": 1.2, "arrowhead": 2, "standoff": 9}
    return {"text": "<b>fastest</b>", "font": {"size": 11}, **place, **style}


def _places(rows: list[Row], errors: Scale) -> Trace:
    return {"x": [r["speedup"] for r in rows], "y": [errors.place(r["error"]) for r in rows]}


def _marks(rows: list[Row], errors: Scale, name: str, style: Trace) -> Trace:
    bars = encoding.intervals(rows, style["marker"]["color"])
    named = {"name": plain(name), "error_x": bars}
    return _places(rows, errors) | style | encoding.hovers(rows) | named


def _legend(rows: list[Row]) -> list[Trace]:
    keys = [*encoding.legend(rows), *encoding.doubts(rows)]
    if any(row["on_frontier"] for row in rows):
        keys.append(encoding.key("frontier") | _FRONTIER)
    return keys
