"""The `opgauge` command. Only `sweep` and `doctor` import torch, once they are called."""

from toolkit.cli.program import main

__all__ = ["main"]
