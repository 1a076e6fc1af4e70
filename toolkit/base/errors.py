"""Errors that are the caller's to fix, and one-line accounts of the others."""

import difflib
import math
import re
from collections.abc import Iterable

_COLOUR_CODES = re.compile(r"\x1b\[[0-9;]*m")
_LONGEST_SUMMARY = 400


class UsageError(ValueError):
    """A wrong call. The message is one sentence with the cause and the remedy."""


def nearest(name: object, known: Iterable[str], cutoff: float = 0.5) -> str:
    """The known name that this one most likely misspells, or "" if none is near."""
    by_lower = {choice.lower(): choice for choice in known}
    close = difflib.get_close_matches(str(name).lower(), by_lower, n=1, cutoff=cutoff)
    return by_lower[close[0]] if close else ""


def unknown(kind: str, name: object, known: Iterable[str]) -> UsageError:
    """The error for a name that is not among `known`, suggesting the nearest one."""
    choices = list(known)
    listing = ", ".join(choices)
    if likely := nearest(name, choices):
        return UsageError(f"Unknown {kind} {name!r}: did you mean {likely!r} (of {listing})?")
    remedy = f"choose from {listing}" if choices else "there are none, so leave it out"
    return UsageError(f"Unknown {kind} {name!r}: {remedy}.")


def require_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def require_number(name: str, value: object, zero_too: bool = False) -> None:
    number = value if isinstance(value, int | float) and not isinstance(value, bool) else math.nan
    if not (0 < number < math.inf or (zero_too and number == 0)):
        kind = "a number of at least 0" if zero_too else "a positive number"
        raise UsageError(f"{name} must be {kind}, not {value!r}.")


def summarise(error: BaseException) -> str:
    """An exception's type and first paragraph, on one line."""
    paragraph = _COLOUR_CODES.sub("", str(error)).strip().split("\n\n")[0]
    text = " ".join(paragraph.split()).rstrip(".")
    if len(text) > _LONGEST_SUMMARY:
        text = text[:_LONGEST_SUMMARY] + " [...]"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
