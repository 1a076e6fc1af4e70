"""The disk cache of built artifacts. An entry is a folder, named by a hash of its content."""

import contextlib
import functools
import hashlib
import json
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from toolkit.base.errors import is_disk_full
from toolkit.base.home import cache_directory

# A model that is tuned between calls leaves one entry for each set of weights.
LIMIT_BYTES = 20 * 2**30
_RECORD, _DRAFT = "record.json", ".building-"
_ABANDONED_S = 24 * 3600  # A draft this old was left by a build that was killed.
_free_bytes: dict[tuple[Path, int], int] = {}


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
    """Return the entry `name`. If it is missing or damaged, `build(folder)` fills it first.

    `spent` is the time that went into the artifact before `build`. A `root` that the user chose
    is never pruned.
    """
    parent = root or cache_directory() / "artifacts"
    if not rebuild and (entry := _look_up(parent / name)):  # A hit needs no write access.
        return entry
    if is_read_only(parent):
        if root:
            raise PermissionError(f"Cannot save to {root}: choose a writable folder.")
        parent = writable_substitute(parent)
    parent.mkdir(parents=True, exist_ok=True)
    folder = parent / name
    with FileLock(_lock_file(folder)):
        if not rebuild and (entry := _look_up(folder)):  # Another process may have built it.
            return entry
        with tempfile.TemporaryDirectory(prefix=_DRAFT, dir=parent) as scratch:
            draft = Path(scratch) / name
            draft.mkdir()
            start = time.perf_counter()
            build(draft)
            seconds = spent + time.perf_counter() - start
            record = {"seconds": seconds, "files": _checksums(draft)}
            (draft / _RECORD).write_text(json.dumps(record))
            if folder.exists():  # The old entry is deleted with the scratch folder.
                folder.rename(Path(scratch) / ".replaced")
            draft.rename(folder)
    if root is None:
        with contextlib.suppress(OSError):  # Another process is pruning too.
            _prune_if_full(parent, folder)
    return Entry(folder, seconds, hit=False)


def is_read_only(folder: Path) -> bool:
    """Whether this process can neither write to the folder nor create it."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))  # noqa: PTH110
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        return not is_disk_full(error)
    return False


def writable_substitute(folder: Path) -> Path:
    """Return the temporary folder that takes the new entries of a read-only cache folder."""
    private = Path(tempfile.gettempdir()) / f"opgauge-cache-{os.geteuid()}"
    private.mkdir(mode=0o700, exist_ok=True)
    if private.lstat().st_uid != os.geteuid():  # Libraries are loaded from it.
        raise PermissionError(
            f"The cache {folder} is read-only, and {private} belongs to another user: set "
            "OPGAUGE_HOME or TMPDIR to a folder that you can write to."
        )
    return private / hashlib.sha256(bytes(folder)).hexdigest()[:16]


def _checksums(folder: Path) -> dict[str, list[int]]:
    """Hash every file, because a damaged weight would load and be blamed on the backend."""
    found = {}
    for path in folder.iterdir():
        if path.name != _RECORD:
            with path.open("rb") as file:
                blocks = iter(functools.partial(file.read, 2**20), b"")
                checksum = functools.reduce(lambda crc, block: zlib.crc32(block, crc), blocks, 0)
                found[path.name] = [file.tell(), checksum]
    return found


def _look_up(folder: Path) -> Entry | None:
    try:
        record = json.loads((folder / _RECORD).read_text())
        seconds, intact = float(record["seconds"]), record["files"] == _checksums(folder)
    except (OSError, ValueError, KeyError, TypeError):
        return None
    with contextlib.suppress(OSError):  # The time only orders the pruning.
        os.utime(folder)
    return Entry(folder, seconds, hit=True) if intact else None


def _prune_if_full(parent: Path, new: Path) -> None:
    """Prune only when the new entries may not fit, because looking at every entry is slow."""
    _free_bytes[parent, LIMIT_BYTES] = room = _free_bytes.get((parent, LIMIT_BYTES), 0) - _bytes(
        new
    )
    if room < 0:
        # Other processes add entries too, so this one does not count on all the room.
        _free_bytes[parent, LIMIT_BYTES] = (LIMIT_BYTES - _prune(parent, keep=new)) // 8


def _prune(parent: Path, keep: Path) -> int:
    """Drop the least recently used entries until the rest fit, and return the bytes kept."""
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
