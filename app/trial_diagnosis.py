"""The Trial page's account of which module causes the error, or what quantising each costs."""

import charts
import result_tables
import streamlit as st
from explain_button import explain_button
from sidebar import View
from trial_facts import has_result

from toolkit import plots
from toolkit.analysis.commands import target
from toolkit.analysis.wording import Row, is_quantised


def show(view: View, row: Row) -> None:
    """Show the newest explanation of this result, or how to get one."""
    diagnosis = view.source.explanations().of(row)
    title = "Layers by cost" if is_quantised(row) else "Which module causes the error"
    if diagnosis is None:
        if has_result(row):
            st.markdown(f"##### {title}")
            st.caption("This runs the model again, once for each layer, and ranks them.")
            # An old row names a case file without its folder.
            explain_button(row if row["family"] == "file" else {**row, "target": target(row)})
        return
    result_tables.heading(title, "blame", diagnosis.modules.copy)
    with st.container(key="diagnosis", gap="xsmall"):
        st.text(diagnosis.headline)
        if diagnosis.source:
            st.code(diagnosis.source, language=None, wrap_lines=True)
    if is_quantised(row):
        st.caption("A layer's cost is the output's error when that layer alone is quantised.")
        result_tables.table(diagnosis.layers(), [], "layers", most_rows=8.5)
    charts.show(plots.blame(diagnosis.modules), "blame")
    with st.container(key="origin"):
        st.text(
            "The chart shows the forward pass. " * (row["mode"] != "forward") + diagnosis.origin
        )
