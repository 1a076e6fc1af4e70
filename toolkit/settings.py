"""A sweep's settings: each one's default, and the values that it may take. Never imports torch."""

from typing import Any

from toolkit.errors import require_count, require_number, unknown
from toolkit.store.schema import MODES

DEFAULTS: dict[str, Any] = {
    "mode": "forward",
    "device": None,
    "stress": False,
    "threads": 1,
    "steps": 5,
    "seed": 0,
    "timeout": 300,
    "lr": 0.1,
    "timing_budget": 2.0,
    "rtol": None,
    "atol": None,
}
_LEAST_COUNTS = {"threads": 1, "steps": 1, "seed": 0}
TOLERANCES = ("rtol", "atol")


def require_setting(name: str, value: Any) -> None:
    if name in _LEAST_COUNTS:
        require_count(name, value, _LEAST_COUNTS[name])
    elif name in ("timeout", "lr", "timing_budget", *TOLERANCES):
        require_number(name, value, zero_too=name in TOLERANCES)
    elif name == "mode" and value not in MODES:
        raise unknown("mode", value, MODES)
