"""Draws how large one tensor's errors are, and where in it they lie."""

import itertools
import math
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from toolkit.analysis.wording import Row, counted, error_text, json_value, records
from toolkit.plots.encoding import CROSS, FAILED, GOOD, NEUTRAL, Trace, plain, tint
from toolkit.plots.panels import FRAME, axis_name, empty, framed, text_at
from toolkit.plots.scales import error_scale, log_scale
from toolkit.plots.trial_figures import of_one_trial

_MOST_TENSORS = 8
_PANEL_PX, _GAP_PX, _HEADING_PX = 210, 66, 42
_COLUMNS = ([0, 0.28], [0.36, 0.64], [0.72, 1])
_STRIP_SCALE = [[0, tint(NEUTRAL, 0.08)], [0.5, tint(GOOD, 0.55)], [1, "#E69F00"]]
Axes = tuple[list[Trace], dict[str, Any], dict[str, Any]]


def residuals(df: pd.DataFrame) -> go.Figure:
    """Draw one trial's absolute errors: a histogram, and the largest along one and two axes.

        residuals(load("runs.db", "residuals", run_id=row.run_id, trial_key=row.trial_key))

    Rounding spreads errors evenly. A bright edge, channel or corner points to a fault there.
    """
    df = of_one_trial(df, "residuals", ["dims", "histogram", "profiles"])
    tensors = records(df.head(_MOST_TENSORS))
    if not tensors:
        return empty("The trial has no record of where its errors lie.")
    pitch = _PANEL_PX + _GAP_PX + _HEADING_PX
    height = (len(tensors) - 1) * pitch + _PANEL_PX
    traces: list[Trace] = []
    layout: dict[str, Any] = {"annotations": []}
    numbers = itertools.count(1)
    for line, tensor in enumerate(tensors):
        top, dims = 1 - line * pitch / height, json_value(tensor["dims"], list)
        histogram = json_value(tensor["histogram"], dict)
        layout["annotations"].append(
            text_at(_heading(tensor, dims, histogram), 0, top, "bottom", 4)
        )
        profiles, plane = json_value(tensor["profiles"], list), json_value(tensor["plane"], dict)
        largest = max((v for profile in profiles for v in profile if v is not None), default=0)
        parts = [_histogram(histogram)]
        parts += [_profiles(profiles, dims, largest)] if profiles else []
        parts += [_plane(plane, dims, largest)] if plane else []
        for (own, x_axis, y_axis), across in zip(parts, _COLUMNS, strict=False):
            n = str(number) if (number := next(numbers)) > 1 else ""
            up = [max(0, top - _PANEL_PX / height), top]
            layout[f"xaxis{n}"] = FRAME | x_axis | {"anchor": f"y{n}", "domain": across}
            layout[f"yaxis{n}"] = FRAME | y_axis | {"anchor": f"x{n}", "domain": up}
            traces += [t | {"xaxis": f"x{n}", "yaxis": f"y{n}", "showlegend": False} for t in own]
    note = "Colour is the largest absolute error there: from none, through blue, to the tensor's "
    note += "largest in orange. A cross is NaN or Inf."
    return framed(traces, layout, height, _HEADING_PX, note)


def _heading(tensor: Row, dims: list[int], histogram: dict[str, Any]) -> str:
    exact, nonfinite = histogram.get("exact", 0), histogram.get("nonfinite", 0)
    total = exact + nonfinite + sum(histogram.get("counts", []))
    facts = [f"{exact:,} of {total:,} entries exact", f"{nonfinite:,} NaN or Inf" * bool(nonfinite)]
    if (worst := json_value(tensor["worst_index"], list)) and exact < total:
        facts.append(f"worst at {worst}")
    shape = tensor["shape"]
    name = f"{tensor['tensor']} {dims}" + f" for inputs {shape}" * bool(pd.notna(shape) and shape)
    return f"<b>{plain(name, 110, lines=1)}</b><br>{plain(', '.join(filter(None, facts)))}"


def _histogram(histogram: dict[str, Any]) -> Axes:
    edges, counts = histogram.get("log10_edges", []), histogram.get("counts", [])
    bins = list(itertools.pairwise(edges))
    spans = [f"{error_text(10.0**low)} to {error_text(10.0**high)}" for low, high in bins]
    bars = {
        "type": "bar",
        "x": [(low + high) / 2 for low, high in bins],
        "y": counts,
        "width": [0.94 * (high - low) for low, high in bins],
        "marker": {"color": GOOD},
        "hovertext": [f"{s}: {counted(n, 'value')}" for s, n in zip(spans, counts, strict=False)],
        "hoverinfo": "text",
    }
    # Bars have no even width on Plotly's log axis, so this one is linear in the exponent.
    scale = error_scale(10.0**edge for edge in edges)
    x_axis = scale.axis() | {"type": "linear", "tickvals": [math.log10(t) for t in scale.ticks]}
    y_axis = log_scale([1, 10, *counts]).axis()
    y_axis["title"] = axis_name("entries")
    y_axis["range"][0] = math.log10(0.5)  # A single wrong entry must still have a bar.
    return [bars], x_axis | {"title": axis_name("absolute error")}, y_axis


def _profiles(profiles: list[list[float | None]], dims: list[int], largest: float) -> Axes:
    traces = []
    for axis, (values, size) in enumerate(zip(profiles, dims, strict=False)):
        places = [[f"axis {axis}, {stretch}" for stretch in _stretches(size, len(values))]]
        edges = [n / max(1, len(values)) for n in range(len(values) + 1)]
        traces += _heat([values], places, edges, [axis - 0.4, axis + 0.4], largest)
    names = [f"{axis} ({size})" for axis, size in enumerate(dims)]
    x_axis = {"tickvals": [0, 1], "ticktext": ["first", "last"], "range": [0, 1], "showgrid": False}
    y_axis = {"tickvals": list(range(len(dims))), "ticktext": names, "showgrid": False}
    y_axis |= {"range": [len(dims) - 0.5, -0.5], "title": axis_name("axis (size)")}
    return traces, x_axis | {"title": axis_name("position along the axis")}, y_axis


def _plane(plane: dict[str, Any], dims: list[int], largest: float) -> Axes:
    (down, across), values = plane["axes"], plane["values"]
    counts = {down: len(values), across: len(values[0]) if values else 0}
    places = [
        [f"axis {down}, {a}; axis {across}, {b}" for b in _stretches(dims[across], counts[across])]
        for a in _stretches(dims[down], counts[down])
    ]
    y, x = (
        [n * dims[axis] / max(1, counts[axis]) - 0.5 for n in range(counts[axis] + 1)]
        for axis in (down, across)
    )
    x_axis, y_axis = (
        {"title": axis_name(f"axis {axis}"), "showgrid": False, "range": [edges[0], edges[-1]]}
        | {"dtick": 1 if dims[axis] <= 8 else None}
        for axis, edges in ((across, x), (down, y[::-1]))
    )
    return _heat(values, places, x, y, largest), x_axis, y_axis


def _stretches(size: int, count: int) -> list[str]:
    if count >= size:
        return [f"index {n}" for n in range(count)]
    starts = [math.ceil(n * size / count) for n in range(count + 1)]
    return [f"indices {start} to {end - 1}" for start, end in itertools.pairwise(starts)]


def _heat(
    values: list[list[float | None]],
    places: list[list[str]],
    x: list[float],
    y: list[float],
    largest: float,
) -> list[Trace]:
    """Draw cells between the edges `x` and `y`, with crosses on those that are not finite."""
    hovers = [
        [f"{p}: {'NaN or Inf' if v is None else error_text(v)}" for p, v in zip(*line, strict=True)]
        for line in zip(places, values, strict=True)
    ]
    heat = {"type": "heatmap", "z": values, "x": x, "y": y, "zmin": 0, "zmax": largest or 1}
    heat |= {"colorscale": _STRIP_SCALE, "showscale": False, "hovertext": hovers}
    broken = [(i, j) for i, line in enumerate(values) for j, v in enumerate(line) if v is None]
    crosses = {
        "x": [(x[j] + x[j + 1]) / 2 for _, j in broken],
        "y": [(y[i] + y[i + 1]) / 2 for i, _ in broken],
        "mode": "markers",
        "marker": CROSS | {"size": 6, "color": FAILED},
    }
    return [heat | {"hoverinfo": "text"}] + [crosses | {"hoverinfo": "skip"}] * bool(broken)
