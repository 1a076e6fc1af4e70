"""Draws how near each trial came to its machine's measured ceilings."""

import math

import pandas as pd
import plotly.graph_objects as go

from toolkit.analysis.groups import PLACE
from toolkit.analysis.wording import Row, conditions, records
from toolkit.plots import encoding
from toolkit.plots.encoding import NEUTRAL, Trace, plain
from toolkit.plots.panels import Panel, figure
from toolkit.plots.points import by, described, last_cases, note
from toolkit.plots.scales import log_scale

MOST_CASES = 100
_MOST_COLUMNS = 3
_NEEDED = ["flops", "bytes", "latency_ms", "peak_gflops", "peak_gbps"]
_ROOF = {"mode": "lines", "line": {"color": NEUTRAL, "width": 2}, "hoverinfo": "skip"}
_LOW_ROOF = _ROOF | {"line": {"color": NEUTRAL, "width": 1, "dash": "dot"}}


def roofline(df: pd.DataFrame) -> go.Figure:
    """Draw achieved GFLOP/s against FLOP per byte, in a panel for each machine and precision.

    Bandwidth depends on which cache a case fits, so the roof has two slopes: the highest and the
    lowest bandwidth measured for these cases. Pointing at a mark gives its share of its own roof.
    """
    rows = described(df, ["status", *_NEEDED])
    total, numbers = len(rows), rows[_NEEDED]
    drawable = ((numbers > 0) & (numbers < math.inf)).all(axis=1) & (rows["status"] == "ok")
    reasons = list(rows.loc[~drawable, "status"].replace("ok", "without a time or a FLOP count"))
    rows, beyond = last_cases(rows[drawable], MOST_CASES)
    rows = rows.assign(
        x=rows["flops"] / rows["bytes"],
        y=rows["flops"] / rows["latency_ms"] / 1e6,
        place=rows.groupby(PLACE, dropna=False, sort=False).ngroup(),
    )
    drawn, places = records(rows), conditions(rows)
    colours, groups = encoding.colours(drawn), by(drawn, "place", "precision")
    panels = []
    if drawn:
        across = log_scale([*rows["x"], *(rows["peak_gflops"] / rows["peak_gbps"])])
        up = log_scale([*rows["y"], *rows["peak_gflops"]])
    for place, precision in sorted(groups, key=lambda g: (g[0], encoding.precision_order(g[1]))):
        own = groups[place, precision]
        peak, rates = max(r["peak_gflops"] for r in own), [r["peak_gbps"] for r in own]
        traces = [
            _roof(peak, min(rates), across.low, across.high) | _LOW_ROOF,
            _roof(peak, max(rates), across.low, across.high) | _ROOF,
            *(_marks(marks, colours[label]) for label, marks in by(own, "label").items()),
        ]
        title = f"{precision}: up to {peak:.3g} GFLOP/s"
        style: Trace = {"y_name": "GFLOP/s", "subtitle": places[place] if len(places) > 1 else ""}
        panels.append(Panel(title, traces, "FLOP per byte", across.axis(), up, [], **style))
    keys = [*encoding.legend(drawn), *encoding.doubts(drawn)]
    keys += [encoding.key("roof") | _ROOF, encoding.key("at the lowest bandwidth") | _LOW_ROOF]
    columns = min(_MOST_COLUMNS, len(panels)) or 1
    return figure(panels, columns, keys, note(reasons + beyond, total, "row"))


def _roof(peak: float, bandwidth: float, start: float, end: float) -> Trace:
    x = sorted([start, peak / bandwidth, end])
    return {"x": x, "y": [min(peak, bandwidth * intensity) for intensity in x]}


def _marks(rows: list[Row], colour: str) -> Trace:
    places = {"x": [row["x"] for row in rows], "y": [row["y"] for row in rows]}
    named = {"name": plain(rows[0]["label"])}
    return places | named | encoding.markers(rows, colour) | encoding.hovers(rows, _share)


def _share(row: Row) -> str:
    by_memory = row["peak_gbps"] * row["x"]
    bound = "compute" if row["peak_gflops"] < by_memory else "memory"
    share = row["y"] / min(row["peak_gflops"], by_memory)
    return f"{row['y']:.3g} GFLOP/s, {100 * share:.3g}% of its {bound} ceiling"
