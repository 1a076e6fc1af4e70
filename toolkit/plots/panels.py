"""Lays out small charts under one legend. Each case gets its own, as cases are not comparable."""

import math
from dataclasses import dataclass, field
from typing import Any

import plotly.graph_objects as go

from toolkit.plots.encoding import FAILED, NEUTRAL, Trace, plain, tint
from toolkit.plots.scales import Scale

Spec = dict[str, Any]
"""A figure's `data` and `layout`, which Plotly has not checked."""

# These are pixels. The gap holds one row's ticks and axis title; the next row's titles add to it.
_HEIGHTS = {1: 380, 2: 205}
_SMALLEST_HEIGHT = 180
_GAP, _BOTTOM, _LINE = 66, 48, 16
_LEGEND = 34
# These are shares of the width. The wider gap holds a panel's own vertical axis.
_COLUMN_GAPS = {True: 0.035, False: 0.085}
_CHARACTERS_ACROSS, _NAME_CHARACTERS, _CHARACTER_PX = 100, 48, 6
FRAME = {"gridcolor": "rgba(127,134,145,0.18)", "showgrid": True, "zeroline": False}
FRAME |= {"showline": True, "linecolor": "rgba(127,134,145,0.5)", "tickfont": {"size": 11}}


@dataclass(frozen=True)
class Panel:
    title: str
    traces: list[Trace]
    x_name: str
    x_axis: dict[str, Any]
    y_scale: Scale
    rules: list[float] = field(default_factory=list)
    """Where to draw dashed vertical lines."""
    y_name: str = "error against float64"
    subtitle: str = ""
    shapes: list[Trace] = field(default_factory=list)
    """Plotly shapes and annotations, placed as if this were the figure's only panel."""
    labels: list[Trace] = field(default_factory=list)


def figure(*arguments: Any, **options: Any) -> go.Figure:
    return go.Figure(grid(*arguments, **options))


def framed(*arguments: Any, **options: Any) -> go.Figure:
    return go.Figure(_framed(*arguments, **options))


def empty(note: str) -> go.Figure:
    return go.Figure(_empty(note))


def grid(
    panels: list[Panel],
    columns: int,
    legend: list[Trace],
    note: str,
    share_y: bool = True,
    panel_height: int | None = None,
) -> Spec:
    """Lay out the panels in rows of `columns`, with the note underneath.

    With `share_y` the panels of a row have one scale. Without, a title may span its row.
    """
    if not panels:
        return _empty(note)
    rows = math.ceil(len(panels) / columns)
    spanning = not any(panel.title for n, panel in enumerate(panels) if n % columns)
    headings = [_heading(p, _CHARACTERS_ACROSS // (1 if spanning else columns)) for p in panels]
    heading = _LINE * max(text.count("<br>") + 1 for text in headings)
    panel_height = panel_height or _HEIGHTS.get(rows, _SMALLEST_HEIGHT)
    slant = 0 if share_y else _LINE  # For slanted ticks.
    pitch = panel_height + _GAP + heading + slant
    height = (rows - 1) * pitch + panel_height
    gap = _COLUMN_GAPS[share_y]
    width = (1 + gap) / columns - gap
    traces = list(legend)
    layout: dict[str, Any] = {"annotations": [], "shapes": []}
    for index, panel in enumerate(panels):
        row, column = divmod(index, columns)
        left, top = column * (width + gap), 1 - row * pitch / height
        n = str(index + 1) if index else ""
        x, y = f"x{n}", f"y{n}"
        across, up = [left, min(1, left + width)], [max(0, top - panel_height / height), top]
        layout[f"xaxis{n}"] = FRAME | panel.x_axis | {"anchor": y, "domain": across}
        layout[f"yaxis{n}"] = FRAME | panel.y_scale.axis() | {"anchor": x, "domain": up}
        if column and share_y:
            leader = f"y{index - column + 1}" if row else "y"
            layout[f"yaxis{n}"] |= {"showticklabels": False, "matches": leader}
        else:
            layout[f"yaxis{n}"]["title"] = axis_name(panel.y_name)
        layout[f"xaxis{n}"]["title"] = axis_name(panel.x_name)
        above = text_at(headings[index], left, top, "bottom", yshift=2)
        is_cut = plain(panel.title) not in headings[index].replace("<br>", " ")
        layout["annotations"].append(
            above | ({"hovertext": plain(panel.title, 50)} if is_cut else {})
        )
        layout["annotations"] += [_moved(label, n) for label in panel.labels]
        layout["shapes"] += [_moved(s, n) for s in [*map(rule, panel.rules), *panel.shapes]]
        traces += [trace | {"xaxis": x, "yaxis": y, "showlegend": False} for trace in panel.traces]
    return _framed(traces, layout, height, heading + 12, note, bottom=_BOTTOM + slant)


def _framed(
    traces: list[Trace],
    layout: dict[str, Any],
    height: int,
    top: int,
    note: str,
    left: int = 56,
    bottom: int = _BOTTOM,
) -> Spec:
    """Build a figure with `height` pixels of charts, `top` for their titles, and a legend above."""
    if note:
        text = plain(note, _CHARACTERS_ACROSS)
        notes = [*layout.get("annotations", []), text_at(text, 0, 0, "top", yshift=-bottom)]
        layout = layout | {"annotations": notes}
        bottom += _LINE * (text.count("<br>") + 1) + 8
    # A legend that wraps takes its second line from the charts.
    above = top + _LEGEND * any(trace.get("showlegend", True) for trace in traces)
    legend = {"orientation": "h", "x": 0, "y": 1 + top / height, "yanchor": "bottom"}
    # A double click on a precision would hide every backend, and so every mark.
    legend["itemdoubleclick"] = False
    return {
        "data": [{"type": "scatter", **trace} for trace in traces],
        "layout": {
            "template": "plotly_white",
            "height": above + height + bottom,
            "margin": {"t": above, "b": bottom, "l": left, "r": 12},
            "legend": legend | {"font": {"size": 11}, "tracegroupgap": 0},
            "hovermode": "closest",
            "hoverlabel": {"align": "left"},
        }
        | layout,
    }


def _empty(note: str) -> Spec:
    hidden = {"visible": False}
    text = text_at(plain(f"Nothing to draw. {note}".strip(), _CHARACTERS_ACROSS), 0, 0.5, "middle")
    layout = {"template": "plotly_white", "height": 200, "xaxis": hidden, "yaxis": hidden}
    return {"data": [], "layout": layout | {"annotations": [text]}}


def _heading(panel: Panel, characters: int) -> str:
    title = f"<b>{plain(panel.title, characters, lines=2)}</b>"
    return title + (panel.subtitle and f"<br>{plain(panel.subtitle, characters, lines=2)}")


def _moved(item: Trace, n: str) -> Trace:
    return item | {ref: item[ref][0] + n + item[ref][1:] for ref in ("xref", "yref")}


def axis_name(text: str) -> dict[str, Any]:
    return {"text": text, "font": {"size": 11}, "standoff": 9}


def text_at(text: str, x: float, y: float, anchor: str, yshift: int = 0) -> dict[str, Any]:
    place = {"x": x, "y": y, "xref": "paper", "yref": "paper", "yshift": yshift}
    style = {"xanchor": "left", "yanchor": anchor, "align": "left", "font": {"size": 12}}
    return {"text": text, "showarrow": False, **place, **style}


def rule(position: float, axis: str = "x") -> Trace:
    """Return a dashed line across a panel."""
    line = {"color": NEUTRAL, "width": 1, "dash": "dash"}
    return {"type": "line", "layer": "below", "line": line, **_span(axis, position, position)}


def band(start: float, end: float, fill: str, axis: str = "x") -> Trace:
    """Return a shaded stretch of one axis."""
    style = {"type": "rect", "layer": "below", "line": {"width": 0}, "fillcolor": fill}
    return style | _span(axis, start, end)


def slower(scale: Scale, axis: str = "x") -> Trace:
    """Shade the speed-ups below 1, so that a loss shows as readily as a win."""
    return band(scale.low, 1, tint(FAILED, 0.07), axis)


def _span(axis: str, start: float, end: float) -> Trace:
    other = "y" if axis == "x" else "x"
    ends = {f"{axis}0": start, f"{axis}1": end, f"{other}0": 0, f"{other}1": 1}
    return ends | {f"{axis}ref": axis, f"{other}ref": f"{other} domain"}


def listed(names: list[str]) -> tuple[dict[str, Any], int]:
    """Return a vertical axis that lists the names from the top down, and the margin it needs."""
    axis = {
        "tickvals": list(range(len(names))),
        "ticktext": [plain(name, _NAME_CHARACTERS, lines=1) for name in names],
        "range": [len(names) - 0.5, -0.5],
    }
    return axis, 16 + _CHARACTER_PX * min(_NAME_CHARACTERS, max(map(len, names)))
