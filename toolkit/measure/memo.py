"""Floors kept on disk, so that a rerun skips the noisy float64 runs behind them."""

import contextlib
import json
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from toolkit.backends.cache import cached
from toolkit.cases.fingerprint import fingerprint
from toolkit.cases.sources import code_behind, own_digest
from toolkit.measure.accuracy import Expected, Size
from toolkit.measure.subject import Point, Subject

Sizes = dict[str, Size]
_FILE = "sizes.json"


class Memo:
    """The reference is always run afresh and is part of the key, so that a change which no hash of
    the case can see, such as a file that the model reads, still gets a floor of its own.
    """

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._points: dict[Point, str] = {}

    def watch(self, point: Point, expected: dict[str, Expected]) -> None:
        """Keep what is worked out at this point from now on."""
        values = {name: tensor.values for name, tensor in expected.items()}
        self._points[point] = fingerprint((self._content, point.tensors, values))

    def recall(self, point: Point, what: Any, work_out: Callable[[], list[Sizes]]) -> list[Sizes]:
        if point not in self._points:
            return work_out()

        def build(folder: Path) -> None:
            found = [{name: vars(size) for name, size in sizes.items()} for sizes in work_out()]
            (folder / _FILE).write_text(json.dumps(found))

        with contextlib.suppress(OSError):  # A cache that is full only costs time.
            entry = cached(f"floor-{fingerprint((self._points[point], what))[:32]}", build)
            stored = json.loads((entry.folder / _FILE).read_text())
            return [{name: Size(**size) for name, size in sizes.items()} for sizes in stored]
        return work_out()

    @cached_property
    def _content(self) -> str:
        subject = self._subject
        code = code_behind(subject.snapshot.sources).digest, own_digest(), str(torch.__version__)
        how = subject.seed, subject.mode, subject.steps, subject.lr
        return fingerprint((subject.snapshot, how, code))
