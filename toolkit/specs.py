"""The `name:key=value:key=value` notation of backends and families."""

import ast
import re
from collections.abc import Mapping
from typing import Any

from toolkit.errors import UsageError

_SHAPE = re.compile(r"\d+(x\d+)+")
_WORDS = {"true": True, "false": False, "none": None}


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
    return name, options


def parse_value(text: str) -> Any:
    """Read `3`, `1e-5`, `true`, `1,2,2` or `4x10x16`; anything else stays text."""
    if _SHAPE.fullmatch(text):
        return tuple(int(size) for size in text.split("x"))
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return text
    return tuple(value) if isinstance(value, list) else value


def format_spec(name: str, options: Mapping[str, Any]) -> str:
    return ":".join([name, *(f"{key}={format_value(value)}" for key, value in options.items())])


def format_value(value: Any) -> str:
    if isinstance(value, tuple | list):
        return "x".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)
