"""`tune`: from a case and a budget to the fastest choice that is confirmed to meet it."""

from toolkit.tuning.result import Tuned
from toolkit.tuning.tuner import tune

__all__ = ["Tuned", "tune"]
