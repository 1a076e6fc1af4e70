"""A sweep's settings: each one's default, and the values that it may take."""

from dataclasses import dataclass
from typing import Any

from toolkit.base.errors import require_count, require_number, unknown
from toolkit.base.limits import DEFAULT_LIMITS, Limits

MODES = ("forward", "backward", "train")
USUAL_TIMING_S = 2.0
"""The seconds for one speed-up without a `timing_budget`, before a race adds or takes any."""

_LEAST_COUNTS = {"threads": 1, "steps": 1, "seed": 0}
_TOLERANCES = ("rtol", "atol")
_OPTIONAL = ("timing_budget", *_TOLERANCES)


def require_setting(name: str, value: Any) -> None:
    """Raise `UsageError` unless the setting may take this value."""
    if name in _LEAST_COUNTS:
        require_count(name, value, _LEAST_COUNTS[name])
    elif name in ("timeout", "lr", "timing_budget", *_TOLERANCES):
        require_number(name, value, zero_too=name in _TOLERANCES)
    elif name == "mode" and value not in MODES:
        raise unknown("mode", value, MODES)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What all trials of a sweep share. `tk.sweep` documents each field."""

    mode: str = "forward"
    device: Any = None
    stress: bool = False
    threads: int = 1
    steps: int = 5
    seed: int = 0
    timeout: float = 300
    lr: float = 0.1
    timing_budget: float | None = None
    """None races the trials of each case."""
    rtol: float | None = None
    atol: float | None = None
    limits: Limits = DEFAULT_LIMITS

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None or name not in _OPTIONAL:
                require_setting(name, value)


DEFAULT_SETTINGS = Settings()
DEFAULTS = {name: value for name, value in vars(DEFAULT_SETTINGS).items() if name != "limits"}
"""The settings that a sweep file or a form can give."""
