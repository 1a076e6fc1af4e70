"""Decides whether a TOML list is a shape or several choices, since TOML writes both alike."""

from collections.abc import Collection
from typing import Any

from toolkit.base.errors import UsageError, unknown
from toolkit.base.specs import checked_value, format_value

# A stride or a kernel has three sizes, and a padding three or six.
_PER_AXIS_LENGTHS = (3, 6)


def parameter_values(name: str, value: Any, kinds: Collection[str]) -> Any:
    """Return a family's parameter as `tk.grid` takes it: a list of choices, or one value."""
    if _is_sizes(value) and "shape" in kinds:
        if "int" not in kinds:
            return tuple(value)
        if len(value) in _PER_AXIS_LENGTHS:
            raise UsageError(
                f"{name} = {value} could be one value or {len(value)}: write "
                f'"{format_value(value)}" for one size on each axis, or {{ each = {value} }} to '
                "try each in turn."
            )
    values = [checked_value(name, choice, kinds) for choice in _choices(name, value)]
    return values if isinstance(value, list | dict) else values[0]


def option_values(name: str, value: Any, default: Any) -> list[Any]:
    """Return the choices for a backend's option. Each must fit in `name:key=value`."""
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


def _is_sizes(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) is int for item in value)
