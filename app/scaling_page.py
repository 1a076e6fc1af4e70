"""The Scaling page shows parameters, dynamic shapes, the roofline, payback and training drift."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import address
import charts
import pandas as pd
import result_tables
import sidebar
import streamlit as st

from toolkit import plots
from toolkit.analysis.parameters import Series, swept, with_trial_faults
from toolkit.analysis.payback import break_even
from toolkit.analysis.selection import KEY
from toolkit.analysis.wording import json_value
from toolkit.base.texts import visible
from toolkit.plots.points import labelled
from toolkit.plots.scaling_figure import COLUMNS, series_figure

_VIEWS = {
    "parameters": "Parameters",
    "shapes": "Dynamic shapes",
    "roofline": "Roofline",
    "payback": "Payback",
    "drift": "Training drift",
}
_PANEL_ROWS, _LISTED_CASES, _MOST_SEARCHED = 3, 40, 2000


def stop_with_advice(advice: str, command: str, language: str = "bash") -> NoReturn:
    st.info(f"{advice} Remove a filter, or sweep some:")
    st.code(command, language=language)
    address.link("run", "Start a sweep")
    st.stop()


def series_rank(series: Series) -> tuple[bool, int]:
    """Rank a series: many sizes say more about scaling than a few sizes, or than names."""
    return all(value.size for value in series.values.values()), len(series.values)


def paged(groups: list[int], size: int) -> list[int]:
    with bar, st.container(horizontal_alignment="right"):
        return groups[address.page_of(len(groups), size)]


view = sidebar.view("flops", "bytes", "peak_gflops", "peak_gbps", "compile_s", "baseline_ms")
selection = view.select()
rows, cases = selection.rows, selection.cases
bar = st.container(horizontal=True, vertical_alignment="bottom")
with bar:
    style: dict[str, Any] = {
        "format_func": _VIEWS.get,
        "required": True,
        "label_visibility": "collapsed",
    }
    default = "drift" if cases["mode"].iloc[0] == "train" else None
    shown = address.select_one(
        st.segmented_control, "Show", "view", [*_VIEWS], default, ["page"], **style
    )
download: Callable[[], pd.DataFrame] = functools.partial(view.source.in_full, rows)

if shown == "parameters":
    if len(cases) > _MOST_SEARCHED:
        st.caption(f"Among the first {_MOST_SEARCHED} cases. Filter to reach the others.")
    if not (parameters := swept(cases.head(_MOST_SEARCHED))):
        example = 'tk.sweep(tk.grid("softmax_linear", hidden=[64, 256, 1024], batch=256))'
        stop_with_advice("No two of these cases differ in one parameter alone.", example, "python")
    names = sorted(
        parameters, key=lambda name: max(map(series_rank, parameters[name])), reverse=True
    )
    with bar:
        x = address.select_one(
            st.selectbox, "Against", "x", names, None, ["page"], format_func=visible, width=170
        )
    found = [parameters[x][n] for n in paged(list(range(len(parameters[x]))), _PANEL_ROWS)]
    own = selection.of([group for series in found for group in series.values])
    columns = [*COLUMNS, *["score_drop"] * bool(own["score_drop"].notna().any())]
    charts.show(series_figure(labelled(own), found, x, columns), "parameters")
    st.caption("A line joins cases that differ in this parameter alone. Shapes are placed by size.")
elif shown == "shapes":
    ranged = [text for text in cases["params"].unique() if "dynamic" in json_value(text, dict)]
    dynamic = cases[cases["params"].isin(ranged)]
    if not (groups := paged(dynamic["group"].tolist(), _PANEL_ROWS)):
        stop_with_advice(
            "None of these cases has a range of shapes.", "opgauge sweep conv3d/dynamic"
        )
    own = selection.of(groups)
    charts.show(plots.scaling(with_trial_faults(view.source.details("shapes", own), own)), "shapes")
    st.caption("One compiled model, judged and timed at points across its range of shapes.")
    download = functools.partial(
        view.source.details, "shapes", rows[[*KEY, "mode", "machine", "host"]]
    )
elif shown == "roofline":
    measured = (rows["status"] == "ok") & (rows["flops"] > 0) & (rows["peak_gflops"] > 0)
    if not (groups := paged(sorted(set(rows.loc[measured, "group"])), _LISTED_CASES)):
        stop_with_advice("None of these trials has a time and a FLOP count.", "opgauge sweep quick")
    charts.show(plots.roofline(selection.of(groups)), "roofline")
    st.caption("Under the slope a case is limited by memory, under the flat roof by arithmetic.")
elif shown == "payback":
    if not (groups := paged(sorted(set(break_even(rows)["group"])), _LISTED_CASES)):
        stop_with_advice(
            "None of these trials was compiled and timed.", "opgauge sweep quick -b inductor"
        )
    charts.show(plots.payback(selection.of(groups)), "payback")
    st.caption("The compile time, over the time that one call saves against the baseline.")
    download = lambda: break_even(view.source.in_full(rows))  # noqa: E731
else:
    if not (groups := paged(cases.loc[cases["mode"] == "train", "group"].tolist(), _PANEL_ROWS)):
        stop_with_advice(
            "None of these cases was trained.", "opgauge sweep conv_norm_pool --mode train"
        )
    charts.show(plots.drift(view.source.details("steps", selection.of(groups))), "drift")
    st.caption("Each training step against the same step in float64.")
    download = functools.partial(view.source.details, "steps", rows[[*KEY, "machine", "host"]])
if cases["edited"].any() and not view.filters["run_id"]:
    st.caption("An edited case is drawn in its newest version. Pick a run to see an earlier one.")
result_tables.downloads(shown, download)
