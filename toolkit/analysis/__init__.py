"""Ranks, groups and compares results, given as DataFrames. Nothing here imports torch."""

from toolkit.analysis.ranking import best, frontier

__all__ = ["best", "frontier"]
