"""Draws results as Plotly figures. Nothing here imports torch."""

from toolkit.plots.blame_figure import blame
from toolkit.plots.comparison_figure import comparison
from toolkit.plots.drift_figure import drift
from toolkit.plots.matrix_figure import matrix
from toolkit.plots.payback_figure import payback
from toolkit.plots.residuals_figure import residuals
from toolkit.plots.roofline_figure import roofline
from toolkit.plots.scaling_figure import scaling
from toolkit.plots.tradeoff_figure import tradeoff
from toolkit.plots.trial_figures import outputs, samples

__all__ = [
    "blame",
    "comparison",
    "drift",
    "matrix",
    "outputs",
    "payback",
    "residuals",
    "roofline",
    "samples",
    "scaling",
    "tradeoff",
]
