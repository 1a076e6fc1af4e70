"""Floors kept on disk, so that a rerun skips the noisy float64 runs behind them."""

import contextlib
import json
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from toolkit.backends.cache import cached
from toolkit.cases.frozen import FrozenCase, InputSet
from toolkit.cases.sources import code_behind, own_digest
from toolkit.judge.accuracy import Expected, Size
from toolkit.model.fingerprint import fingerprint

Sizes = dict[str, Size]
_FILE = "sizes.json"


class FloorCache:
    """The reference is always run afresh and is part of the key, so that a change which no hash of
    the case can see, such as a file that the model reads, still gets a floor of its own.
    """

    def __init__(self, frozen: FrozenCase) -> None:
        self._frozen = frozen
        self._input_sets: dict[InputSet, str] = {}

    def watch(self, input_set: InputSet, expected: dict[str, Expected]) -> None:
        """Keep what is worked out at this point from now on."""
        values = {name: tensor.values for name, tensor in expected.items()}
        self._input_sets[input_set] = fingerprint((self._content, input_set.tensors, values))

    def recall(
        self, input_set: InputSet, what: Any, work_out: Callable[[], list[Sizes]]
    ) -> list[Sizes]:
        if input_set not in self._input_sets:
            return work_out()

        def build(folder: Path) -> None:
            found = [{name: vars(size) for name, size in sizes.items()} for sizes in work_out()]
            (folder / _FILE).write_text(json.dumps(found))

        with contextlib.suppress(OSError):  # A cache that is full only costs time.
            entry = cached(f"floor-{fingerprint((self._input_sets[input_set], what))[:32]}", build)
            stored = json.loads((entry.folder / _FILE).read_text())
            return [{name: Size(**size) for name, size in sizes.items()} for sizes in stored]
        return work_out()

    @cached_property
    def _content(self) -> str:
        frozen = self._frozen
        code = code_behind(frozen.snapshot.sources).digest, own_digest(), str(torch.__version__)
        how = frozen.seed, frozen.mode, frozen.settings.steps, frozen.settings.lr
        return fingerprint((frozen.snapshot, how, code))
