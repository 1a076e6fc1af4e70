"""The disk cache of built artifacts. An entry is a folder, named by a hash of its content."""

import contextlib
import json
import shutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from toolkit.home import cache_directory

# A model that is tuned between calls leaves one entry for each set of weights.
LIMIT_BYTES = 20 * 2**30
_RECORD = "record.json"


@dataclass(frozen=True)
class Entry:
    folder: Path
    seconds: float
    """How long it took to build, whenever that was."""
    hit: bool


def cached(
    name: str,
    build: Callable[[Path], None],
    *,
    spent: float = 0.0,
    root: Path | None = None,
    rebuild: bool = False,
) -> Entry:
    """The entry `name`, which `build(folder)` fills unless a whole one is there already.

    `spent` is the time that went into the artifact before `build`. A `root` of the user's choice
    is never pruned.
    """
    parent = root or cache_directory() / "artifacts"
    parent.mkdir(parents=True, exist_ok=True)
    folder = parent / name
    with FileLock(parent / f".{name}.lock"):
        if not rebuild and (seconds := _recorded_seconds(folder)) is not None:
            folder.touch()
            return Entry(folder, seconds, hit=True)
        with tempfile.TemporaryDirectory(prefix=".building-", dir=parent) as scratch:
            draft = Path(scratch) / name
            draft.mkdir()
            start = time.perf_counter()
            build(draft)
            seconds = spent + time.perf_counter() - start
            (draft / _RECORD).write_text(json.dumps({"seconds": seconds, "sizes": _sizes(draft)}))
            shutil.rmtree(folder, ignore_errors=True)
            draft.rename(folder)
    if root is None:
        with contextlib.suppress(OSError):  # Another process is pruning too.
            _prune(parent, keep=folder)
    return Entry(folder, seconds, hit=False)


def _sizes(folder: Path) -> dict[str, int]:
    return {file.name: file.stat().st_size for file in folder.iterdir() if file.name != _RECORD}


def _recorded_seconds(folder: Path) -> float | None:
    try:
        record = json.loads((folder / _RECORD).read_text())
        return float(record["seconds"]) if record["sizes"] == _sizes(folder) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _prune(parent: Path, keep: Path) -> None:
    """Drop the entries used longest ago until the rest fit the limit."""
    folders = [folder for folder in parent.iterdir() if not folder.name.startswith(".")]
    total = 0
    for folder in sorted(folders, key=lambda folder: folder.stat().st_mtime, reverse=True):
        total += sum(_sizes(folder).values())
        if total > LIMIT_BYTES and folder != keep:
            shutil.rmtree(folder)
