"""Shows Plotly figures on a page."""

import browser
import plotly.graph_objects as go
import streamlit as st

from toolkit.plots.narrow import stacked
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
    width = browser.narrow_width()
    if width:
        figure = unchecked(stacked(figure.to_plotly_json(), width))
    # Streamlit hands Plotly a copy of each new figure, which it would take for new data.
    figure.layout.datarevision = 1
    # On a phone, a drag must scroll the page.
    figure.layout.dragmode = False if width else "pan"
    config = _CONFIG | ({"displayModeBar": False} if width else {})
    st.plotly_chart(figure, key=f"chart_{key}", height=figure.layout.height, config=config)
