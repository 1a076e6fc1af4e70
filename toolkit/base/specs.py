"""The `name:key=value:key=value` notation of backends and families."""

import ast
import re
from collections.abc import Iterable, Mapping
from typing import Any

from toolkit.base.errors import UsageError

_BY = re.compile(r"\s*[xX*\u00d7]\s*")
_SHAPE = re.compile(rf"\d+({_BY.pattern}\d+)+")
_WORDS = {"true": True, "false": False, "none": None}


def split_names(texts: Iterable[str]) -> list[str]:
    """The names in texts such as `eager, inductor`."""
    # A comma before a number belongs to an option's value, as in `tiled:block=8,8`.
    parts = (part.strip() for text in texts for part in re.split(r",(?!\s*[-\d])", text))
    return [part for part in parts if part]


def parse_spec(spec: str) -> tuple[str, dict[str, str]]:
    """Split `inductor:mode=max-autotune` into the name and the options, still as text."""
    name, *pairs = spec.strip().split(":")
    options: dict[str, str] = {}
    for pair in pairs:
        key, equals, value = (part.strip() for part in pair.partition("="))
        if not key or not equals:
            raise UsageError(f"Cannot read {pair!r} in {spec!r}: write options as name:key=value.")
        if key in options:
            raise UsageError(f"{spec!r} sets {key!r} twice: keep one of the values.")
        options[key] = value
    return name.strip(), options


def parse_value(text: str) -> Any:
    """Read `3`, `1e-5`, `true`, `1,2,2` or `4x10x16`; anything else stays text."""
    if _SHAPE.fullmatch(text.strip()):
        return tuple(int(size) for size in _BY.split(text))
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text
    return tuple(value) if isinstance(value, list) else value


def format_spec(name: str, options: Mapping[str, Any]) -> str:
    return ":".join([name, *(f"{key}={format_value(value)}" for key, value in options.items())])


def format_value(value: Any) -> str:
    if isinstance(value, tuple | list):
        return "x".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)
