"""Runs random examples of a family, and shrinks each failure to a small case file."""

from toolkit.diagnose.scanning.findings import Failure, Scan
from toolkit.diagnose.scanning.scanner import scan

__all__ = ["Failure", "Scan", "scan"]
