"""A case file's text, and the digest that rows record of it. Never imports torch."""

import hashlib
import importlib.util
from pathlib import Path

from toolkit.base.texts import read_text


def read_source(path: Path) -> str:
    """As Python reads it, or else as Windows saves it."""
    try:
        return importlib.util.decode_source(path.read_bytes())
    except (SyntaxError, UnicodeError):
        return read_text(path).replace("\r\n", "\n")


def text_digest(code: str) -> str:
    return hashlib.sha256(code.encode()).hexdigest()[:16]


def source_digest(path: Path) -> str:
    """The `sha256` among the parameters of a case file's rows."""
    return text_digest(read_source(path))
