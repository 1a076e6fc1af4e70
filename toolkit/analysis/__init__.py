"""Ranks, groups and compares results, given as DataFrames. Nothing here imports torch."""

from toolkit.analysis.ranking import frontier
from toolkit.analysis.recommendations import best

__all__ = ["best", "frontier"]
