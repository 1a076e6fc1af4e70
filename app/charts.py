"""Figures on a page."""

import address
import plotly.graph_objects as go
import streamlit as st

_CONFIG = {"displaylogo": False, "modeBarButtonsToRemove": ["select2d", "lasso2d"]}


def show(figure: go.Figure, key: str) -> None:
    """A click on a mark that stands for a trial opens that trial."""
    # Without a template of its own, the figure follows the page's light or dark theme.
    figure.layout.template = "streamlit"
    has_trials = any(trace.customdata is not None for trace in figure.data)
    options = {"key": f"chart_{key}", "height": figure.layout.height, "config": _CONFIG}
    if not has_trials:
        st.plotly_chart(figure, **options)
        return
    event = st.plotly_chart(figure, on_select="rerun", selection_mode="points", **options)
    for point in event.selection.points:
        if len(trial := point.get("customdata") or ()) == 2:
            address.open_trial(*(trial.values() if isinstance(trial, dict) else trial))
