"""Backends compile and run a case. A backend of your own needs only these names.

They are imported on first use, so that loading a bundle needs no torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["Backend", "Compiled", "Evidence", "Probe", "Program", "Unsupported"]

if TYPE_CHECKING:
    from toolkit.backends.contract import Backend, Compiled, Evidence, Probe, Program, Unsupported


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(importlib.import_module("toolkit.backends.contract"), name)
    raise AttributeError(f"module 'toolkit.backends' has no attribute {name!r}")
