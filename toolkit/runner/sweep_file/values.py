"""What a value in a sweep file means. TOML has one kind of list, for shapes and choices alike."""

import types
import typing
from typing import Any

from toolkit.base.errors import UsageError, unknown
from toolkit.base.specs import format_value, parse_value

# A stride or a kernel has three sizes, and a padding three or six.
_PER_AXIS_LENGTHS = (3, 6)


def parameter_values(name: str, value: Any, annotation: Any) -> Any:
    """A family's parameter as `tk.grid` takes it: a list of choices, or one value."""
    union = isinstance(annotation, types.UnionType)
    options = typing.get_args(annotation) if union else (annotation,)
    kinds = {typing.get_origin(option) or option for option in options}
    if _is_sizes(value) and tuple in kinds:
        if int not in kinds:
            return tuple(value)
        if len(value) in _PER_AXIS_LENGTHS:
            raise UsageError(
                f"{name} = {value} could be one value or {len(value)}: write "
                f'"{format_value(value)}" for one size on each axis, or {{ each = {value} }} to '
                "try each in turn."
            )
    values = [_parameter(name, choice, kinds) for choice in _choices(name, value)]
    return values if isinstance(value, list | dict) else values[0]


def option_values(name: str, value: Any, default: Any) -> list[Any]:
    """The choices for a backend's option, each as `name:key=value` can hold it."""
    if _is_sizes(value) and not isinstance(default, int | float):
        return [value]
    choices = _choices(name, value)
    for choice in choices:
        if not (isinstance(choice, str | int | float) or _is_sizes(choice)) or ":" in str(choice):
            raise UsageError(
                f"{name} cannot be {choice!r}: give a number, true, false, a list of sizes, or "
                "text without a colon."
            )
    return choices


def _choices(name: str, value: Any) -> list[Any]:
    if isinstance(value, dict) and value:
        for key in value.keys() - {"each"}:
            raise unknown(f"key under {name}", key, ["each"])
        value = value["each"]
    if value in ([], {}):
        raise UsageError(f"The list for {name} is empty: give at least one value.")
    return value if isinstance(value, list) else [value]


def _parameter(name: str, given: Any, kinds: set[Any]) -> Any:
    value = parse_value(given) if isinstance(given, str) and kinds != {str} else given
    if _is_sizes(value):
        value = tuple(value)
    if type(value) in kinds or Any in kinds or (type(value) is int and float in kinds):
        return value
    words = {
        tuple: 'a shape such as "2x3x4" or [2, 3, 4]',
        int: "a whole number",
        float: "a number",
        bool: "true or false",
        str: "text",
    }
    wanted = " or ".join(text for kind, text in words.items() if kind in kinds)
    raise UsageError(f"{name} must be {wanted}, not {given!r}.")


def _is_sizes(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) is int for item in value)
