"""Describe an artifact that a backend has written into a bundle."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import torch

from toolkit.backends.saved import Saved
from toolkit.model.shapes import ShapeRange


class Graph(Protocol):
    @property
    def ranges(self) -> tuple[ShapeRange, ...]: ...

    def size_conditions(self) -> list[Any]: ...


def saved_as(
    runtime: str,
    file: Path,
    settings: dict[str, Any],
    takes: Sequence[str | torch.dtype],
    graph: Graph,
) -> Saved:
    ranges = [[list(span.min), list(span.max)] for span in graph.ranges]
    dtypes = [str(dtype).removeprefix("torch.") for dtype in takes]
    return Saved(runtime, file.name, settings, dtypes, ranges, graph.size_conditions())
