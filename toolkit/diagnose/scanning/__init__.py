"""Random examples of a family, run until one fails, then shrunk to a case file."""

from toolkit.diagnose.scanning.findings import Failure, Scan
from toolkit.diagnose.scanning.scanner import scan

__all__ = ["Failure", "Scan", "scan"]
