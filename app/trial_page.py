"""Trial: one row's verdict, and all the evidence for it."""

import functools

import charts
import result_tables
import sidebar
import streamlit as st
import trial_facts
import trial_picker

from toolkit import plots
from toolkit.analysis.verdict import verdict
from toolkit.analysis.wording import visible

view = sidebar.view()
row = trial_picker.pick(view)
details = functools.partial(view.source.read, run_id=row["run_id"], trial_key=row["trial_key"])


def section(title: str, table: str, figure: str) -> bool:
    """Whether the trial has such records."""
    if (records := details(table)).empty:
        return False
    st.markdown(f"##### {title}")
    charts.show(getattr(plots, figure)(records), table)
    result_tables.downloads(table, records.copy)
    return True


with st.container(border=True):
    trial_facts.status(row)
    with st.container(key="verdict"):
        st.text(verdict(row))
    if row["message"]:
        st.text("\n".join(map(visible, row["message"].splitlines())))
    trial_facts.numbers(row)
trial_facts.commands(row)

judged = section("Error of each output and gradient", "outputs", "outputs")
if not section("Where the error lies", "residuals", "residuals") and trial_facts.has_result(row):
    missing = "where its error lies" if judged else "its tensors and timing samples"
    st.info(f"This row was stored without {missing}. Repeat the trial to see that.")
section("Drift in training", "steps", "drift")
trial_facts.blame(view, row)
if len(shapes := details("shapes")) > 1:
    st.markdown("##### Across its range of shapes")
    result_tables.shapes(shapes)
    result_tables.downloads("shapes", shapes.copy)
section("Timing samples", "samples", "samples")

kernels, environment = st.columns(2)
with kernels:
    trial_facts.kernels(row)
with environment:
    trial_facts.environment(row)
    result_tables.downloads("trial", details)
