"""Results on disk, and as DataFrames. Nothing here imports torch."""

from toolkit.store.frames import load

__all__ = ["load"]
