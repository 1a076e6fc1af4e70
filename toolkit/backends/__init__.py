"""Backends compile and run a case. A backend of your own needs only these names."""

from toolkit.backends.contract import Backend, Compiled, Evidence, Probe, Program, Unsupported

__all__ = ["Backend", "Compiled", "Evidence", "Probe", "Program", "Unsupported"]
