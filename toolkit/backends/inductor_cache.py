"""Looking after Inductor's cache folder, which it never prunes and whose files it trusts.

A truncated kernel library kills the process that loads it, and a truncated test of the CPU turns
vector code off without a word. So a ledger notes each file as it was written, and a file that no
longer matches is removed before Inductor can meet it. A folder of the user's choice is left alone.
"""

import contextlib
import functools
import hashlib
import json
import math
import os
import re
import shutil
import struct
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import gettempdir

from filelock import FileLock

from toolkit.base.home import cache_directory

CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
LIMIT_BYTES = 5 * 2**30
_LEDGER = ".ledger.json"


@dataclass(frozen=True)
class Compile:
    """One call in which Dynamo compiled."""

    seconds: float
    cached: bool
    graphs: int


def cache_folder() -> str:
    """Inductor's cache: the user's choice, or else a folder in opgauge's own cache."""
    chosen = os.environ.get(CACHE_VARIABLE, "")
    # torch writes its default into the variable on import, so being set does not make it a choice.
    place = Path(chosen)
    by_torch = place.name.startswith("torchinductor_") and place.parent == Path(gettempdir())
    return chosen if chosen and not by_torch else str(_own_folder())


def build_seconds(
    folder: Path, code: Sequence[str], how: str, compiles: Sequence[Compile]
) -> float:
    """Keep the time of the first real build of this code, and report that from then on.

    A later miss can still find the code's libraries built, so it does not replace the time.
    """
    body = re.sub(r"^\s*#.*$", "", "".join(dict.fromkeys(code)), flags=re.MULTILINE)
    records = folder / "opgauge" / hashlib.sha256((body + how).encode()).hexdigest()[:32]
    total = 0.0
    for index, event in enumerate(compiles):
        try:
            total += float((records / str(index)).read_text())
        except (OSError, ValueError):
            # A recompile can hit the entry of the compile before it. A first compile that hits
            # was built by something else, in a time that is not known.
            total += math.nan if event.cached and not index else event.seconds
            if not event.cached:
                with contextlib.suppress(OSError):
                    records.mkdir(parents=True, exist_ok=True)
                    (records / str(index)).write_text(repr(event.seconds))
    return total


@functools.cache
def tend_once(folder: Path) -> bool:
    """Before a process first uses the folder."""
    return tend(folder)


def tend(folder: Path) -> bool:
    """Note what is new, and remove what is damaged or beyond the limit. True if anything went."""
    removed = False
    if folder != _own_folder():
        return removed
    with contextlib.suppress(OSError), FileLock(folder / ".ledger.lock"):
        try:
            ledger = dict(json.loads((folder / _LEDGER).read_text()))
        except (OSError, ValueError, TypeError):
            ledger = {}
        kept, room = {}, LIMIT_BYTES
        files = sorted(_files(folder), key=lambda file: -max(file[1].st_atime, file[1].st_mtime))
        for name, stat in files:
            with contextlib.suppress(OSError):  # It went with its group, or is being written.
                note = _note(folder, name, stat, ledger.get(name))
                room -= stat.st_size
                if note and room >= 0:
                    kept[name] = note
                else:
                    removed = True
                    _remove(folder, name)
        if kept != ledger:
            (draft := folder / f"{_LEDGER}.draft").write_text(json.dumps(kept))
            draft.replace(folder / _LEDGER)
    return removed


def _own_folder() -> Path:
    return cache_directory() / "inductor"


def _files(folder: Path, prefix: str = "") -> Iterator[tuple[str, os.stat_result]]:
    with contextlib.suppress(OSError), os.scandir(folder / prefix) as entries:
        for entry in entries:
            if entry.name.startswith((".", "tmp.")) or entry.name in ("locks", "__pycache__"):
                continue
            if entry.is_dir(follow_symlinks=False):
                yield from _files(folder, f"{prefix}{entry.name}/")
            else:
                with contextlib.suppress(OSError):
                    yield prefix + entry.name, entry.stat(follow_symlinks=False)


def _note(folder: Path, name: str, stat: os.stat_result, old: object) -> list[int] | None:
    """A file's size, time and checksum, or None if it is damaged."""
    known = old if isinstance(old, list) and len(old) == 3 else None
    if known and known[:2] == [stat.st_size, stat.st_mtime_ns]:
        return known
    path = folder / name
    if path.suffix != ".so":
        content = path.read_bytes()  # Inductor writes these whole or not at all.
    else:
        (folder / "locks").mkdir(exist_ok=True)
        # The linker writes in place, under this lock, and a timeout can kill it halfway.
        with FileLock(folder / "locks" / f"{path.name.split('.')[0]}.lock", timeout=0):
            content = path.read_bytes()
        if not _is_whole_library(content):
            return None
    checksum = zlib.crc32(content)
    return None if known and known[2] != checksum else [len(content), stat.st_mtime_ns, checksum]


def _is_whole_library(content: bytes) -> bool:
    if not content.startswith(b"\x7fELF\x02\x01"):  # Of other formats, only the ledger can tell.
        return any(content[:4]) and len(content) > 4096
    with contextlib.suppress(struct.error):
        start, size, count = struct.unpack_from("<40xQ10xHH", content)
        return bool(len(content) >= start + size * count)  # The table of sections comes last.
    return False


def _remove(folder: Path, name: str) -> None:
    if name.startswith("triton/") and name.count("/") == 3:  # A kernel's files go together.
        shutil.rmtree((folder / name).parent)
    else:
        (folder / name).unlink()
