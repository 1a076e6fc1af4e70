"""Reads users' text files, and makes their text safe to print."""

import contextlib
import unicodedata
from pathlib import Path

from toolkit.base.errors import UsageError

_ENCODINGS = (
    *("utf-8", "utf-8-sig", "cp1252"),
    *("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
)


def read_text(path: Path) -> str:
    """Read a file in UTF-8, UTF-16, UTF-32 or Windows-1252, with or without a byte-order mark."""
    try:
        import chardet  # A sweep of a case file must run on a host that lacks it.
    except ImportError as error:
        raise UsageError(f"Reading {path} needs chardet: pip install chardet.") from error
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path} ({error.strerror}): check the path.") from error
    # The only byte that tells two encodings apart may be the last one.
    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)
    with contextlib.suppress(UnicodeError):
        if found["encoding"] and "\0" not in (text := data.decode(found["encoding"])):
            return text
    raise UsageError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252: save it as UTF-8.")


def visible(text: str) -> str:
    """Spell out the text's control characters, so that a terminal or a page cannot act on them."""
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() or unicodedata.category(char) == "Zs" else ascii(char)[1:-1]
        for char in text
    )


def visible_lines(text: str) -> str:
    """Apply `visible` to each line, and keep the line breaks."""
    return "\n".join(map(visible, text.splitlines()))
