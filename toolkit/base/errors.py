"""Errors that the caller can fix, and functions that classify or summarise any error."""

import difflib
import errno
import math
import re
from collections.abc import Iterable, Iterator

_COLOUR_CODES = re.compile(r"\x1b\[[0-9;]*m")
_LONGEST_SUMMARY = 400
# Compilers, native runtimes and SQLite report a full disk only as text.
_DISK_FULL = re.compile(
    "no space left on device|dis[ck] quota exceeded|disk is full|not enough space on the disk"
    r"|not enough free space to write|\d+ requested and \d+ written",  # These two are NumPy's.
    re.IGNORECASE,
)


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


def is_disk_full(error: BaseException) -> bool:
    """Whether a full disk or an exceeded quota caused the error, directly or not."""
    return any(
        (isinstance(link, OSError) and link.errno in (errno.ENOSPC, errno.EDQUOT))
        or _DISK_FULL.search(str(link))
        for link in _chain(error)
    )


def _chain(error: BaseException) -> Iterator[BaseException]:
    """Yield the error and each one behind it, even those hidden by `raise ... from None`."""
    seen: set[int] = set()
    pending: list[BaseException | None] = [error]
    while pending:
        if (link := pending.pop()) is not None and id(link) not in seen:
            seen.add(id(link))
            yield link
            pending += [link.__cause__, link.__context__]
            if isinstance(link, BaseExceptionGroup):
                pending += link.exceptions


def summarise(error: BaseException) -> str:
    """An exception's type and first paragraph, on one line."""
    paragraph = _COLOUR_CODES.sub("", str(error)).strip().split("\n\n")[0]
    text = " ".join(paragraph.split()).rstrip(".")
    if len(text) > _LONGEST_SUMMARY:
        text = text[:_LONGEST_SUMMARY] + " [...]"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
