"""Draws one trial's detail records: the error of each tensor, and the timing samples."""

import math
from collections.abc import Iterable

import pandas as pd
import plotly.graph_objects as go

from toolkit.analysis.wording import Row, error_text, excess_text, records
from toolkit.base.errors import UsageError
from toolkit.base.rows import STATUSES
from toolkit.plots import encoding
from toolkit.plots.encoding import NEUTRAL, Trace, plain, status_colour
from toolkit.plots.panels import (
    FRAME,
    Panel,
    axis_name,
    empty,
    figure,
    framed,
    listed,
    rule,
    slower,
)
from toolkit.plots.points import by, described
from toolkit.plots.scales import error_scale, log_scale, speedup_scale
from toolkit.store.schema import DETAILS

_MOST_TENSORS, _MOST_PAIRS, _ROW_PX = 40, 1000, 24
_FLOOR = {"symbol": "line-ns", "size": 14, "line": {"color": NEUTRAL, "width": 2}}


def of_one_trial(df: pd.DataFrame, table: str, needed: Iterable[str]) -> pd.DataFrame:
    """Check that the records belong to one trial, and add the table's missing columns."""
    if not isinstance(df, pd.DataFrame) or (len(df) and not set(needed) <= set(df)):
        raise UsageError(f'This figure needs detail records: pass load(store, "{table}").')
    trials = len(df[df.columns.intersection(["run_id", "trial_key"])].drop_duplicates())
    if "trial_key" in df and trials > 1:
        raise UsageError(
            f"These records are of {trials} trials and the figure shows one: pass "
            f'load(store, "{table}", run_id=row.run_id, trial_key=row.trial_key).'
        )
    return df.reindex(columns=list(dict.fromkeys([*df, *DETAILS[table]])))


def outputs(df: pd.DataFrame) -> go.Figure:
    """Draw the error of each output, gradient and update of one trial, beside its rounding floor.

    outputs(load("runs.db", "outputs", run_id=row.run_id, trial_key=row.trial_key))
    """
    df = of_one_trial(df, "outputs", ["tensor", "status", "error"])
    if df.empty:
        return empty("The trial gave no result to judge.")
    severity = df["status"].map({status: n for n, status in enumerate(STATUSES)})
    ranking = df.assign(severity=severity).sort_values(["severity", "excess"], ascending=False)
    kept = ranking if len(df) > _MOST_TENSORS else df
    rows = [{**row, "line": n} for n, row in enumerate(records(kept.head(_MOST_TENSORS)))]
    several = df["shape"].nunique() > 1
    names = [f"{row['tensor']} at {row['shape']}" if several else row["tensor"] for row in rows]
    floors = [row for row in rows if math.isfinite(row["floor"])]
    scale = error_scale([*map(_error, rows), *(row["floor"] for row in floors)], "NaN or Inf")
    traces: list[Trace] = [
        {"x": [scale.place(r["floor"]) for r in floors], "y": [r["line"] for r in floors]}
        | {"mode": "markers", "marker": _FLOOR, "name": "floor: the typical error of rounding"}
        | {"hoverinfo": "skip"}
    ]
    for status, own in by(rows, "status").items():
        finite = [math.isfinite(row["error"]) for row in own]
        symbols = ["circle" if status == "ok" else "x" if f else "triangle-right" for f in finite]
        x = [scale.place(_error(row)) for row in own]
        marker = {"color": status_colour(status), "size": 10, "symbol": symbols}
        traces.append(
            {"x": x, "y": [row["line"] for row in own], "mode": "markers", "marker": marker}
            | {"name": plain(status), "hovertext": [*map(_hover, own)], "hoverinfo": "text"}
            | {"cliponaxis": False}
        )
    y_axis, left = listed(names)
    x_axis = scale.axis() | {"title": axis_name("relative L2 error against float64")}
    note = f"The worst {len(rows)} of {len(df)} tensors." if len(rows) < len(df) else ""
    layout = {"xaxis": FRAME | x_axis, "yaxis": FRAME | y_axis}
    return framed(traces, layout, _ROW_PX * max(2, len(rows)), 6, note, left)


def _error(row: Row) -> float:
    return float(row["error"]) if math.isfinite(row["error"]) else math.inf


def _hover(row: Row) -> str:
    numbers = f"error {error_text(row['error'])}, floor {error_text(row['floor'])}"
    lines = [row["tensor"], row["status"], numbers, f"excess {excess_text(row['excess'])}"]
    return "<br>".join(plain(line, 60, lines=3) for line in lines)


def samples(df: pd.DataFrame) -> go.Figure:
    """Draw one trial's timed blocks beside those of its baseline, and the ratio of each pair.

    samples(load("runs.db", "samples", run_id=row.run_id, trial_key=row.trial_key))
    """
    df = of_one_trial(df, "samples", ["pair", "latency_ms"])
    if df.empty:
        return empty("The trial was not timed.")
    trial = records(described(df.head(1)))[0]
    colour, name = encoding.colours([trial])[trial["label"]], "this trial"
    panels, thinned = [], False
    for shape, pairs in df.groupby("shape", sort=False, dropna=False):
        ratio = pairs["baseline_ms"] / pairs["latency_ms"]
        shown = pairs.assign(ratio=ratio)[:: math.ceil(len(pairs) / _MOST_PAIRS)]
        thinned |= len(shown) < len(pairs)
        times = log_scale([*shown["baseline_ms"], *shown["latency_ms"]])
        blocks = [_dots(shown, "baseline_ms", NEUTRAL), _dots(shown, "latency_ms", colour)]
        title = "" if pd.isna(shape) else f"at {shape!s}"
        panels.append(Panel(title, blocks, "pair of blocks", {}, times, y_name="latency (ms)"))
        ratios, dots = speedup_scale(shown["ratio"]), [_dots(shown, "ratio", colour)]
        shapes = [rule(1, "y"), slower(ratios, "y")]
        if ratio.notna().any():
            shapes.append(rule(ratio.median(), "y") | {"line": {"color": colour, "width": 1.5}})
        panels.append(Panel("", dots, "pair of blocks", {}, ratios, [], "speed-up", shapes=shapes))
    keys = [
        encoding.key(n, marker={"color": c}) for n, c in ((name, colour), ("baseline", NEUTRAL))
    ]
    keys.append(encoding.key("median", "lines", line={"color": colour, "width": 1.5}))
    note = f"At most {_MOST_PAIRS} evenly spaced pairs are drawn." * thinned
    return figure(
        panels, 2, keys, note, share_y=False, panel_height=190 if len(panels) == 2 else 130
    )


def _dots(pairs: pd.DataFrame, column: str, colour: str) -> Trace:
    return {
        "x": pairs["pair"].tolist(),
        "y": pairs[column].tolist(),
        "name": column,
        "mode": "markers",
        "marker": {"color": colour, "size": 4 if len(pairs) > 60 else 7, "opacity": 0.8},
        "hovertemplate": "pair %{x}: %{y:.3g}<extra></extra>",
    }
