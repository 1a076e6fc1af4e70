"""Text from users: read from their files, and made safe to print."""

import json
import unicodedata
from pathlib import Path

from toolkit.base.errors import UsageError


def read_text(path: Path) -> str:
    """A file in UTF-8, UTF-16 or Windows-1252, with or without a byte-order mark."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path} ({error.strerror}): check the path.") from error
    for encoding in (json.detect_encoding(data), "cp1252"):
        try:
            text = data.decode(encoding)
        except UnicodeError:
            continue
        if "\0" not in text:
            return text
    raise UsageError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252: save it as UTF-8.")


def visible(text: str) -> str:
    """The text with its control characters spelled out, so that they cannot act."""
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() or unicodedata.category(char) == "Zs" else ascii(char)[1:-1]
        for char in text
    )
