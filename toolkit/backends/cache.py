"""The disk cache of built artifacts. An entry is a folder, named by a hash of its content."""

import contextlib
import functools
import json
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from toolkit.base.home import cache_directory

# A model that is tuned between calls leaves one entry for each set of weights.
LIMIT_BYTES = 20 * 2**30
_RECORD, _DRAFT = "record.json", ".building-"
_ABANDONED_S = 24 * 3600  # A draft this old was left by a build that was killed.
_room: dict[tuple[Path, int], int] = {}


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
    with FileLock(_lock_file(folder)):
        if not rebuild and (seconds := _recorded_seconds(folder)) is not None:
            folder.touch()
            return Entry(folder, seconds, hit=True)
        with tempfile.TemporaryDirectory(prefix=_DRAFT, dir=parent) as scratch:
            draft = Path(scratch) / name
            draft.mkdir()
            start = time.perf_counter()
            build(draft)
            seconds = spent + time.perf_counter() - start
            record = {"seconds": seconds, "files": _checksums(draft)}
            (draft / _RECORD).write_text(json.dumps(record))
            if folder.exists():  # Whatever is there goes away with the scratch folder.
                folder.rename(Path(scratch) / ".replaced")
            draft.rename(folder)
    if root is None:
        with contextlib.suppress(OSError):  # Another process is pruning too.
            _make_room(parent, folder)
    return Entry(folder, seconds, hit=False)


def _checksums(folder: Path) -> dict[str, list[int]]:
    """A damaged weight loads without complaint, and would be blamed on the backend."""
    found = {}
    for path in folder.iterdir():
        if path.name != _RECORD:
            with path.open("rb") as file:
                blocks = iter(functools.partial(file.read, 2**20), b"")
                checksum = functools.reduce(lambda crc, block: zlib.crc32(block, crc), blocks, 0)
                found[path.name] = [file.tell(), checksum]
    return found


def _recorded_seconds(folder: Path) -> float | None:
    try:
        record = json.loads((folder / _RECORD).read_text())
        return float(record["seconds"]) if record["files"] == _checksums(folder) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _make_room(parent: Path, new: Path) -> None:
    """Looking at every entry is slow, so it is done only when the new ones may not fit."""
    _room[parent, LIMIT_BYTES] = room = _room.get((parent, LIMIT_BYTES), 0) - _bytes(new)
    if room < 0:
        # Other processes add entries too, so this one does not count on all the room.
        _room[parent, LIMIT_BYTES] = (LIMIT_BYTES - _prune(parent, keep=new)) // 8


def _prune(parent: Path, keep: Path) -> int:
    """Drop the entries used longest ago until the rest fit the limit. Gives the bytes kept."""
    total = kept = 0
    folders = {folder: folder.stat().st_mtime for folder in parent.iterdir() if folder.is_dir()}
    for folder in sorted(folders, key=folders.__getitem__, reverse=True):
        if folder.name.startswith(_DRAFT):
            if time.time() - folders[folder] > _ABANDONED_S:
                shutil.rmtree(folder)
            continue
        total += _bytes(folder)
        if total > LIMIT_BYTES and folder != keep:
            shutil.rmtree(folder)
            _lock_file(folder).unlink(missing_ok=True)
        else:
            kept = total
    return kept


def _bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.iterdir() if file.name != _RECORD)


def _lock_file(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.lock")
