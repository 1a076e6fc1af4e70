"""Plotly figures of results. Nothing here imports torch."""

from toolkit.plots.drift_figure import drift
from toolkit.plots.tradeoff_figure import tradeoff

__all__ = ["drift", "tradeoff"]
