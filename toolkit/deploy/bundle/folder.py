"""Puts a finished bundle in its place, and never over anything but another bundle."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from toolkit.backends.cache import is_read_only
from toolkit.base.errors import UsageError
from toolkit.deploy.bundle import manifest
from toolkit.deploy.bundle.manifest import PathLike

_LITTER = {manifest.FILE, "__pycache__", ".DS_Store"}


def require_writable(path: PathLike) -> Path:
    """Return the folder, if it is new, empty, or a bundle with nothing else in it."""
    folder = Path(os.path.realpath(manifest.as_folder(path)))
    try:
        _require_replaceable(folder)
    except OSError as error:
        raise UsageError(f"Cannot save to {folder} ({error.strerror}): name another.") from error
    if is_read_only(folder.parent):
        raise UsageError(f"Cannot write in {folder.parent}: name a folder that you can write to.")
    return folder


@contextlib.contextmanager
def drafting(path: PathLike) -> Iterator[Path]:
    """Yield an empty folder, which takes the place of `path` if the block succeeds."""
    folder = require_writable(path)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder.parent) as scratch:
        draft, old = Path(scratch, "new"), Path(scratch, "old")
        draft.mkdir()
        yield draft
        _require_replaceable(folder)  # Building may have taken minutes.
        try:
            with contextlib.suppress(FileNotFoundError):
                folder.rename(old)
            draft.rename(folder)
        finally:
            if old.exists() and not folder.exists():
                old.rename(folder)


def _require_replaceable(folder: Path) -> None:
    try:
        held = {path.name for path in folder.iterdir()}
    except FileNotFoundError:
        return
    except NotADirectoryError:
        raise UsageError(f"{folder} is a file, or lies in one: name a new folder.") from None
    if folder == Path.cwd() or os.path.ismount(folder):
        raise UsageError(f"Saving replaces {folder}, which is in use: name a folder inside it.")
    if not held:
        return
    try:
        own = manifest.parse(folder).get("checksums", ())
    except UsageError:
        raise UsageError(f"{folder} is not empty and is no bundle: name a new folder.") from None
    if others := held - _LITTER - set(own):
        raise UsageError(
            f"Saving would delete {min(others)}, which is no part of the bundle {folder}: move "
            "it, or name a new folder."
        )
