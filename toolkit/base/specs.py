"""The `name:key=value:key=value` notation of backends and families, and the values in it.

The command line, sweep files and the dashboard's form all read values with `parse_value`.
"""

import ast
import math
import re
import types
import typing
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from toolkit.base.errors import UsageError

KINDS = {bool: "bool", int: "int", float: "float", tuple: "shape", str: "text", type(None): "none"}
"""The kinds of value that the notation can hold, by Python type."""

_DESCRIPTIONS = {
    "bool": "true or false",
    "int": "a whole number",
    "float": "a number",
    "shape": "sizes such as 2x3x4",
    "text": "a word",
}
_BY = re.compile(r"\s*[xX*\u00d7]\s*")
_SHAPE = re.compile(rf"\d+({_BY.pattern}\d+)+")
_WORDS = {"true": True, "false": False, "none": None}


def split_names(texts: Iterable[str]) -> list[str]:
    """Return the names in texts such as `eager, inductor`."""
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


def parse_value(given: Any, kinds: Collection[str] = ()) -> Any:
    """Read `3`, `1e-5`, `true`, `1,2,2` or `4x10x16`. Any other text stays text.

    `kinds` says what the parameter takes, and settles what is ambiguous: `8` is a shape where
    only a shape fits, and text where only text fits. `given` may also be a value that TOML has
    already read.
    """
    value = given
    if isinstance(given, str):
        text = given.strip()
        if set(kinds) == {"text"} and not text.startswith(("'", '"')):
            return text
        if not text and "none" in kinds and "text" not in kinds:
            return None
        value = _literal(text)
    if type(value) is int and "shape" in kinds and not {"int", "float"} & set(kinds):
        return (value,)
    return tuple(value) if isinstance(value, list) else value


def checked_value(name: str, given: Any, kinds: Collection[str]) -> Any:
    """Apply `parse_value`, and refuse a value that is of none of the `kinds`."""
    value = parse_value(given, kinds)
    if kind_of(value) in kinds or (type(value) in (int, float) and "float" in kinds):
        return value
    raise UsageError(f"{name} must be {describe_kinds(kinds)}, not {given!r}.")


def kind_of(value: Any) -> str:
    """Return one of `KINDS`, or `other`."""
    if isinstance(value, tuple):
        return "shape" if value and all(type(size) in (int, float) for size in value) else "other"
    if isinstance(value, float) and not math.isfinite(value):
        return "other"
    return KINDS.get(type(value), "other")


def parameter_kinds(annotation: Any, default: Any) -> tuple[str, ...]:
    """Return the kinds of value that a parameter takes. It takes all if nothing narrows them."""
    found = _annotated_kinds(annotation) | {kind_of(default)}
    if annotation is Any or found == {"none"}:
        return tuple(KINDS.values())
    return tuple(kind for kind in KINDS.values() if kind in found)


def describe_kinds(kinds: Collection[str]) -> str:
    return ", or ".join(text for kind, text in _DESCRIPTIONS.items() if kind in kinds)


def format_spec(name: str, options: Mapping[str, Any]) -> str:
    return ":".join([name, *(f"{key}={format_value(value)}" for key, value in options.items())])


def exact_spec(name: str, options: Mapping[str, Any]) -> str:
    """Like `format_spec`, but each value reads back exactly."""
    return format_spec(name, {key: exact_text(value) for key, value in options.items()})


def format_value(value: Any) -> str:
    if isinstance(value, tuple | list):
        return "x".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def exact_text(value: Any) -> str:
    """Return the text that `parse_value` turns back into the value."""
    text = "none" if value is None else format_value(value)
    if isinstance(value, tuple | list) and parse_value(text) != tuple(value):
        if kind_of(tuple(value)) != "shape":
            return repr(tuple(value))
        return ",".join(map(str, value)) + "," * (len(value) == 1)
    return text


def _literal(text: str) -> Any:
    if _SHAPE.fullmatch(text):
        return tuple(int(size) for size in _BY.split(text))
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text


def _annotated_kinds(annotation: Any) -> set[str]:
    origin, members = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin is typing.Literal:
        return set(map(kind_of, members))
    if origin in (types.UnionType, typing.Union):
        return {kind for member in members for kind in _annotated_kinds(member)}
    return {KINDS[origin]} if origin in KINDS else set()
