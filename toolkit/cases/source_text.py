"""Reads a case file's text, and computes the digest that rows record. It never imports torch."""

import hashlib
import importlib.util
from pathlib import Path

from toolkit.base.texts import read_text


def read_source(path: Path) -> str:
    """Decode the file as Python does, or else in the encodings that Windows editors use."""
    try:
        return importlib.util.decode_source(path.read_bytes())
    except (SyntaxError, UnicodeError):
        return read_text(path).replace("\r\n", "\n")


def text_digest(code: str) -> str:
    return hashlib.sha256(code.encode()).hexdigest()[:16]


def source_digest(path: Path) -> str:
    """Return the `sha256` that a case file's rows have among their parameters."""
    return text_digest(read_source(path))
