"""Escapes text for a CSV cell, so that no spreadsheet runs or alters it, and reads it back.

A cell that needs protection gets a leading apostrophe, and backslash escapes behind it. Every other
cell is the text itself, so most cells of most programs' files mean the same here.
"""

import re

from toolkit.base.texts import visible

KEYS = ("run_id", "case_key", "trial_key", "resume_key")
"""These columns are hexadecimal, so some of their values look like numbers."""

_SIGN = r"[=+\-@\uff1d\uff0b\uff0d\uff20]"
_FORMULA = re.compile(rf"['\s]*{_SIGN}")
# Where the list separator is a semicolon, a spreadsheet starts a new cell at one, quoted or not.
_INNER_FORMULA = re.compile(rf";(?=[\s\"]*{_SIGN})")
_NUMBER = re.compile(r"'*\d+([.,]\d+)?([eE][+-]?\d+)?")
_ESCAPE = re.compile(
    r"\\([\\nrt]|x[0-9a-f]{2}|u(?!d[89a-f])[0-9a-f]{4}|U00(?:0[1-9a-f]|10)[0-9a-f]{4})"
)


def escape(text: str, column: str = "") -> str:
    if not _needs_protection(text, column):
        return text
    body = _INNER_FORMULA.sub(r"\\x3b", visible(text.replace("\\", "\\\\")))
    # Readers trim cells.
    return f"'{body[:-1]}\\u{ord(body[-1]):04x}" if body[-1].isspace() else f"'{body}"


def unescape(cell: str, column: str = "") -> str:
    if not cell.startswith("'"):
        return cell
    text = _ESCAPE.sub(lambda match: match[0].encode().decode("unicode_escape"), cell[1:])
    return text if _needs_protection(text, column) else cell


def _needs_protection(text: str, column: str) -> bool:
    unquoted = text.lstrip("'")
    return bool(
        _FORMULA.match(text)
        or _INNER_FORMULA.search(text)
        or visible(text) != text
        or unquoted != unquoted.strip()
        or (unquoted != text and "\\" in text)
        or (column in KEYS and _NUMBER.fullmatch(text))
    )
