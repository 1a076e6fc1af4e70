"""The Trial page shows one row's verdict, and all the evidence for it."""

import functools
from collections.abc import Callable

import charts
import pandas as pd
import plotly.graph_objects as go
import result_tables
import sidebar
import streamlit as st
import trial_diagnosis
import trial_facts
import trial_picker

from toolkit import plots
from toolkit.analysis.groups import newest
from toolkit.analysis.verdict import verdict
from toolkit.analysis.wording import is_quantised
from toolkit.base.texts import visible_lines

view = sidebar.view()
row = trial_picker.pick(view)
details = functools.partial(view.source.read, run_id=row["run_id"], trial_key=row["trial_key"])


def section(title: str, table: str, draw: Callable[[pd.DataFrame], go.Figure]) -> bool:
    """Draw a table's figure, and return whether the trial has such records."""
    if (records := details(table)).empty:
        return False
    result_tables.heading(title, table, records.copy)
    charts.show(draw(records), table)
    return True


def case_rows() -> pd.DataFrame:
    """Return this trial, and the newest of the case's other precisions and backends."""
    rows = view.results.rows
    this = (rows["run_id"] == row["run_id"]) & (rows["trial_key"] == row["trial_key"])
    others = rows["group"].isin(rows.loc[this, "group"]) & (rows["trial_key"] != row["trial_key"])
    return newest(rows[this | others])


with st.container(border=True):
    trial_facts.status(row)
    with st.container(key="verdict"):
        st.text(verdict(row))
    if row["message"]:
        st.text(visible_lines(row["message"]))
    if row["traceback"]:
        with st.expander("Traceback"):
            st.code(visible_lines(row["traceback"]), language=None, wrap_lines=True)
    trial_facts.numbers(row)
    result_tables.report(view.source, case_rows(), "Report of this case")

# A reader of a failed or a quantised trial first asks where its error comes from.
leads = row["status"] != "ok" or is_quantised(row)
if leads:
    trial_diagnosis.show(view, row)
if not (parts := details("parts")).empty:
    trial_facts.segments(parts)
if row["mode"] == "train" and len(steps := view.source.details("steps", case_rows())):
    result_tables.heading("Drift in training, for each choice", "steps", steps.copy)
    charts.show(plots.drift(steps), "steps")
trial_facts.commands(row)
judged = section("Error of each output and gradient", "outputs", plots.outputs)
located = section("Where the error lies", "residuals", plots.residuals)
if not located and trial_facts.has_result(row):
    missing = "the map of its errors" if judged else "its tensors and timing samples"
    st.info(f"This row was stored without {missing}. Repeat the trial to see more.")
if not leads:
    trial_diagnosis.show(view, row)
if len(shapes := details("shapes")) > 1:
    result_tables.heading("Across its range of shapes", "shapes", shapes.copy)
    result_tables.shapes(shapes)
if row["status"] != "fallback":  # The ratios would pass for this backend's speed-up.
    section("Timing samples", "samples", plots.samples)

kernels, environment = st.columns(2)
with kernels:
    trial_facts.kernels(row)
with environment:
    result_tables.heading("Environment", "trial", details)
    trial_facts.environment(row)
