"""A grid of small charts under one legend. Each case gets its own, as no two are comparable."""

import math
from dataclasses import dataclass, field
from typing import Any

import plotly.graph_objects as go

from toolkit.plots.encoding import NEUTRAL, Trace, plain
from toolkit.plots.scales import Scale

# In pixels. The gap holds one row's ticks and axis title and the next row's two lines of title.
_HEIGHTS = {1: 380, 2: 230}
_SMALLEST_HEIGHT = 180
_GAP, _TOP, _BOTTOM, _NOTE_LINE = 96, 104, 52, 17
_COLUMN_GAP = 0.035
_CHARACTERS_ACROSS = 120
_FRAME = {"gridcolor": "rgba(127,134,145,0.18)", "showgrid": True, "zeroline": False}
_FRAME |= {"showline": True, "linecolor": "rgba(127,134,145,0.5)", "tickfont": {"size": 11}}


@dataclass(frozen=True)
class Panel:
    title: str
    traces: list[Trace]
    x_name: str
    x_axis: dict[str, Any]
    errors: Scale
    """The vertical scale, which the panels of one row share."""
    rules: list[float] = field(default_factory=list)
    """Where to draw dashed vertical lines."""


def figure(panels: list[Panel], columns: int, legend: list[Trace], note: str) -> go.Figure:
    """The panels in rows of `columns`, with the note underneath."""
    if not panels:
        return _empty(note)
    rows = math.ceil(len(panels) / columns)
    panel_height = _HEIGHTS.get(rows, _SMALLEST_HEIGHT)
    height = rows * (panel_height + _GAP) - _GAP
    width = (1 + _COLUMN_GAP) / columns - _COLUMN_GAP
    traces = list(legend)
    layout: dict[str, Any] = {"annotations": [], "shapes": []}
    for index, panel in enumerate(panels):
        row, column = divmod(index, columns)
        left, top = column * (width + _COLUMN_GAP), 1 - row * (panel_height + _GAP) / height
        n = str(index + 1) if index else ""
        x, y = f"x{n}", f"y{n}"
        across, up = [left, min(1, left + width)], [max(0, top - panel_height / height), top]
        layout[f"xaxis{n}"] = _FRAME | panel.x_axis | {"anchor": y, "domain": across}
        layout[f"yaxis{n}"] = _FRAME | panel.errors.axis() | {"anchor": x, "domain": up}
        if column:
            leader = f"y{index - column + 1}" if row else "y"
            layout[f"yaxis{n}"] |= {"showticklabels": False, "matches": leader}
        else:
            layout[f"yaxis{n}"]["title"] = _axis_name("error against float64")
        layout[f"xaxis{n}"]["title"] = _axis_name(panel.x_name)
        title = plain(panel.title, _CHARACTERS_ACROSS // columns, lines=2)
        layout["annotations"].append(_text(f"<b>{title}</b>", left, top, "bottom", yshift=2))
        layout["shapes"] += [_rule(position, x, y) for position in panel.rules]
        traces += [trace | {"xaxis": x, "yaxis": y, "showlegend": False} for trace in panel.traces]
    bottom = _BOTTOM
    if note:
        text = plain(note, _CHARACTERS_ACROSS)
        layout["annotations"].append(_text(text, 0, 0, "top", yshift=-_BOTTOM))
        bottom += _NOTE_LINE * (text.count("<br>") + 2)
    return go.Figure(
        [{"type": "scatter", **trace} for trace in traces],
        layout
        | {
            "template": "plotly_white",
            "height": _TOP + height + bottom,
            "margin": {"t": _TOP, "b": bottom, "l": 64, "r": 12},
            "legend": {"orientation": "h", "x": 0, "y": 1 + 40 / height, "yanchor": "bottom"},
            "hovermode": "closest",
            "hoverlabel": {"align": "left"},
        },
    )


def _empty(note: str) -> go.Figure:
    hidden = {"visible": False}
    text = _text(plain(f"Nothing to draw. {note}".strip(), _CHARACTERS_ACROSS), 0, 0.5, "middle")
    layout = {"template": "plotly_white", "height": 200, "xaxis": hidden, "yaxis": hidden}
    return go.Figure(layout=layout | {"annotations": [text]})


def _axis_name(text: str) -> dict[str, Any]:
    return {"text": text, "font": {"size": 11}, "standoff": 4}


def _text(text: str, x: float, y: float, anchor: str, yshift: int = 0) -> dict[str, Any]:
    place = {"x": x, "y": y, "xref": "paper", "yref": "paper", "yshift": yshift}
    style = {"xanchor": "left", "yanchor": anchor, "align": "left", "font": {"size": 12}}
    return {"text": text, "showarrow": False, **place, **style}


def _rule(position: float, x: str, y: str) -> dict[str, Any]:
    ends = {"x0": position, "x1": position, "y0": 0, "y1": 1, "xref": x, "yref": f"{y} domain"}
    line = {"color": NEUTRAL, "width": 1, "dash": "dash"}
    return {"type": "line", "layer": "below", "line": line, **ends}
