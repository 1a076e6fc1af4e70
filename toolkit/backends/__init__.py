"""What runs a case. These names are all that a backend of your own needs."""

from toolkit.backends.contract import Backend, Compiled, Evidence, Probe, Program, Unsupported

__all__ = ["Backend", "Compiled", "Evidence", "Probe", "Program", "Unsupported"]
