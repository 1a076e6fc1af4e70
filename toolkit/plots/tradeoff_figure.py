"""Draws error, or the drop in a score, against speed-up."""

import math
from dataclasses import dataclass

import pandas as pd
import plotly.graph_objects as go

from toolkit.analysis import score_wording, wording
from toolkit.analysis.groups import TITLE
from toolkit.analysis.ranking import DROP_COLUMNS, DROPS, baseline_name, checked_budget
from toolkit.analysis.recommendations import Recommendation, recommend
from toolkit.analysis.wording import Row
from toolkit.plots import encoding
from toolkit.plots.encoding import CROSS, NEUTRAL, Trace, plain, tint
from toolkit.plots.panels import Panel, Spec, band, grid, rule, slower
from toolkit.plots.points import Points, by, described, tradeoff_points
from toolkit.plots.scales import Scale, drop_scale, error_scale, speedup_scale

_MOST_COLUMNS = 3
_Y_NAMES = {
    "error": "error against float64",
    "score_drop": "{} drop from {}",
    "score_drop_high": "{} drop, upper end",
}
_FRONTIER = {
    "mode": "lines+markers",
    "legendgroup": "frontier of trusted rows",
    "line": {"color": NEUTRAL, "width": 1, "shape": "vh"},
    "marker": {"symbol": "circle-open", "size": 20, "color": NEUTRAL},
}


@dataclass(frozen=True)
class _Axis:
    """A panel's vertical axis."""

    metric: str
    scale: Scale
    name: str

    def place(self, row: Row) -> float:
        return self.scale.place(row[self.metric])


def tradeoff(df: pd.DataFrame, budget: float | None = None, metric: str = "error") -> go.Figure:
    """Draw error against speed-up and its 95% interval, case by case. Lower right is best.

    Colour is the backend and shape the precision. Only trusted rows are solid and can be on the
    ringed frontier: emulated, weakly checked and inconclusive ones are hollow, and those that are
    not `ok` are crosses. Rows with no speed-up or no finite error are counted under the chart.
    Each panel names what `best` picks within the `budget`, and shades what exceeds it.

    `metric` is the vertical axis, and is as in `best`. A drop in score has its interval too.
    """
    budget = checked_budget(budget, metric)
    rows = described(df, ["status", metric, "speedup"])
    points = tradeoff_points(rows, len(df), metric)
    # Among fewer cases a title could come out shorter, so these keep the ones that they have.
    drawn = rows.assign(**{TITLE: rows["title"]})[rows["title"].isin(points.panels)]
    found = recommend(drawn, budget, metric)
    return go.Figure(tradeoff_spec(points, found, budget, metric))


def tradeoff_spec(
    points: Points, found: list[Recommendation], budget: float | None, metric: str = "error"
) -> Spec:
    picks = {pick.title: pick for pick in found}
    colours, cases = encoding.colours(points.rows), list(points.panels.items())
    columns = min(_MOST_COLUMNS, math.ceil(math.sqrt(len(cases)))) or 1
    # Each row of panels has its own scale, or one huge error would flatten them all. Each case's
    # drops do, since a cosine and a Dice have no unit in common.
    sharing = 1 if metric in DROPS else columns
    panels = []
    for start in range(0, len(cases), sharing):
        line = cases[start : start + sharing]
        axis = _axis([row for _, shown in line for row in shown], budget, metric)
        panels += [_panel(picks[title], shown, axis, colours, budget) for title, shown in line]
    return grid(panels, columns, _legend(points.rows), points.note, share_y=metric not in DROPS)


def _axis(rows: list[Row], budget: float | None, metric: str) -> _Axis:
    names, scale = (DROP_COLUMNS, drop_scale) if metric in DROPS else ([metric], error_scale)
    values = [row[name] for row in rows for name in names] + ([] if budget is None else [budget])
    name = _Y_NAMES.get(metric, metric).format(
        score_wording.metric_name(rows[0]), baseline_name(rows)
    )
    return _Axis(metric, scale(values), plain(name, 48, lines=1))


def _panel(
    pick: Recommendation,
    rows: list[Row],
    axis: _Axis,
    colours: dict[str, str],
    budget: float | None,
) -> Panel:
    traces = []
    if frontier := [row for row in rows if row["on_frontier"]]:
        traces.append(_places(frontier, axis) | _FRONTIER | {"hoverinfo": "skip"})
    for label, passed in sorted(by((r for r in rows if r["status"] == "ok"), "label").items()):
        traces.append(_marks(passed, axis, label, encoding.markers(passed, colours[label])))
    if failed := [row for row in rows if row["status"] != "ok"]:
        crosses = {"mode": "markers", "marker": CROSS, "legendgroup": "not ok"}
        traces.append(_marks(failed, axis, "not ok", crosses))
    speedups = speedup_scale(r[n] for r in rows for n in ("speedup_low", "speedup", "speedup_high"))
    shapes, labels = [slower(speedups)], [_corner("slower", 0, "bottom")]
    if axis.metric in DROPS:
        shapes.append(rule(0, "y"))
    if budget is not None:
        shapes.append(band(axis.scale.place(budget), axis.scale.high, tint(NEUTRAL, 0.2), "y"))
        labels.append(_corner("over budget", 1, "top"))
    if pick.row and wording.speedup_text(pick.row) and math.isfinite(pick.row[axis.metric]):
        labels.append(_arrow(pick.row, axis))
    return Panel(
        pick.title,
        traces,
        f"speed-up over {baseline_name(rows)}",
        speedups.axis(),
        axis.scale,
        rules=[1],
        y_name=axis.name,
        subtitle=_verdict(pick, budget),
        shapes=shapes,
        labels=labels,
    )


def _verdict(pick: Recommendation, budget: float | None) -> str:
    if not pick.row:
        return "no ok choice" + ("" if budget is None else " within the budget")
    words = [wording.choice_label(pick.row), wording.speedup_text(pick.row)]
    words += [f"drop {score_wording.drop_text(pick.row)}"] * score_wording.is_scored(pick.row)
    doubts = [caveat.brief for caveat in pick.caveats]
    return "fastest: " + ", ".join(filter(None, [*words, *doubts]))


def _corner(text: str, y: int, anchor: str) -> Trace:
    place = {"x": 0, "y": y, "xref": "x domain", "yref": "y domain"}
    style = {"xanchor": "left", "yanchor": anchor, "font": {"size": 10, "color": NEUTRAL}}
    return {"text": text, "showarrow": False, **place, **style}


def _arrow(row: Row, axis: _Axis) -> Trace:
    x, y = math.log10(row["speedup"]), axis.scale.along(axis.place(row))
    low, high = axis.scale.axis()["range"]
    is_low = y < low + (high - low) / 4
    # Choices that it beat mostly lie above it, so the label goes below wherever there is room.
    place = {"x": x, "y": y, "xref": "x", "yref": "y", "ax": -30, "ay": -34 if is_low else 34}
    style = {"arrowcolor": NEUTRAL, "arrowwidth": 1.2, "arrowhead": 2, "standoff": 9}
    return {"text": "<b>fastest</b>", "font": {"size": 11}, **place, **style}


def _places(rows: list[Row], axis: _Axis) -> Trace:
    places = {"x": [r["speedup"] for r in rows], "y": [axis.place(r) for r in rows]}
    return places | encoding.hideable(rows)


def _marks(rows: list[Row], axis: _Axis, name: str, style: Trace) -> Trace:
    colour = style["marker"]["color"]
    named = {"name": plain(name), "error_x": encoding.intervals(rows, colour)}
    if axis.metric in DROPS:
        named["error_y"] = encoding.drop_intervals(rows, colour, axis.scale, axis.metric)
    return _places(rows, axis) | style | encoding.hovers(rows) | named


def _legend(rows: list[Row]) -> list[Trace]:
    keys = [*encoding.legend(rows), *encoding.doubts(rows)]
    if any(row["on_frontier"] for row in rows):
        keys.append(encoding.key("frontier") | _FRONTIER)
    return keys
