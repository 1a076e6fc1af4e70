"""Questions about results, as functions of a DataFrame. Nothing here imports torch."""

from toolkit.analysis.ranking import best, frontier

__all__ = ["best", "frontier"]
