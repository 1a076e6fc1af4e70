"""Shows Plotly figures on a page."""

import address
import plotly.graph_objects as go
import streamlit as st

from toolkit.plots.panels import Spec

_CONFIG = {"displaylogo": False, "modeBarButtonsToRemove": ["select2d", "lasso2d"]}
# Without a template of its own, a figure follows the page's light or dark theme. Streamlit's
# template would do too, but takes longer to copy and to apply than the figure itself.
_TEMPLATE = {"layout": {"hovermode": "closest"}}


def unchecked(spec: Spec) -> go.Figure:
    """Build a figure without validation, which would double its cost. The tests validate it."""
    return go.Figure(spec["data"], spec["layout"] | {"template": _TEMPLATE}, _validate=False)


def blank() -> go.Figure:
    return unchecked({"data": [{"type": "scatter"}], "layout": {}})


def show(figure: go.Figure, key: str) -> None:
    """Show the figure. A click on a trial's mark opens that trial."""
    figure.layout.template = _TEMPLATE
    # Streamlit hands Plotly a copy of each new figure, which it would take for new data.
    figure.layout.datarevision = 1
    has_trials = any(trace.customdata is not None for trace in figure.data)
    options = {"key": f"chart_{key}", "height": figure.layout.height, "config": _CONFIG}
    if not has_trials:
        st.plotly_chart(figure, **options)
        return
    # The browser would set these only after drawing.
    figure.layout.clickmode, figure.layout.dragmode = "event+select", "pan"
    event = st.plotly_chart(figure, on_select="rerun", selection_mode="points", **options)
    for point in event.selection.points:
        if len(trial := point.get("customdata") or ()) == 2:
            address.open_trial(*(trial.values() if isinstance(trial, dict) else trial))
