"""Stores results, and loads them as DataFrames. It never imports torch, and pandas only on use."""

from typing import TYPE_CHECKING, Any

__all__ = ["load"]

if TYPE_CHECKING:
    from toolkit.store.frames import load


def __getattr__(name: str) -> Any:
    if name == "load":
        from toolkit.store.frames import load

        return load
    raise AttributeError(f"module 'toolkit.store' has no attribute {name!r}")
