"""Finds the line of the user's code that an op or an exception comes from."""

import linecache
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch

_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = (f"{Path(torch.__file__).parent}/", f"{_PACKAGE}/")
BUILT_IN_MODELS = (f"{_PACKAGE / 'ops'}/", f"{_PACKAGE / 'cases' / 'families'}/")
_LAYERS = f"{Path(torch.__file__).parent / 'nn' / 'modules'}/"
_RUNNERS = ("run", "_run", "observe")


class Source(NamedTuple):
    file: str = ""
    line: int = 0

    def __str__(self) -> str:
        """Call this in the user's process: only that has the text of a notebook's cells."""
        code = linecache.getline(self.file, self.line).strip()
        return f"{self.file}:{self.line}: {code}".removesuffix(": ") if self.file else ""


def calling_line() -> Source:
    return _user_line(traceback.walk_stack(sys._getframe(1)))


def raising_line(error: BaseException) -> Source:
    return _user_line(reversed(list(traceback.walk_tb(error.__traceback__))))


def _user_line(frames: Iterable[tuple[FrameType, int]]) -> Source:
    """Take frames innermost first. A model made only of torch's layers gets the layer's line."""
    layer = Source()
    for frame, line in frames:
        file, function = frame.f_code.co_filename, frame.f_code.co_name
        if file.startswith(BUILT_IN_MODELS) or not file.startswith(_LIBRARIES):
            return Source(file, line)
        if file.startswith(f"{_PACKAGE}/") and function in _RUNNERS:
            break
        if not layer.file and file.startswith(_LAYERS) and function.endswith("forward"):
            layer = Source(file, line)
    return layer
