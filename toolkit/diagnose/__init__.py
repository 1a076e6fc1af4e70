"""Finds where a precision's error comes from, and which modules to keep in float32."""

from toolkit.diagnose.explaining import explain
from toolkit.diagnose.mixing import mixed_precision
from toolkit.diagnose.repairing import Repair, repair
from toolkit.runner.messages import WorkerFailed

__all__ = ["Repair", "WorkerFailed", "explain", "mixed_precision", "repair"]
