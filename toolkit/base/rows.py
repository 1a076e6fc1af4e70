"""What a trial yields: a status, a row and detail records. `store/schema.py` lists the columns."""

from dataclasses import dataclass, field
from typing import Any

STATUSES = {
    "ok": "it ran, and rounding explains the error",
    "inaccurate": "more error than rounding explains",
    "nonfinite": "NaN or Inf where the reference has none",
    "ill_conditioned": "rounding alone destroys this result; no backend is to blame",
    "fallback": "some or all of it ran eagerly, so it has no speed-up",
    "built": "the engine was built, but no GPU here can run it",
    "unsupported": "the backend refuses it, or the model is random and cannot be judged",
    "unavailable": "the backend or the device is not here",
    "error": "it raised an exception",
    "crash": "it killed its worker",
    "timeout": "it ran too long",
}
"""Where several apply, the later one wins."""

FAILURES = ("inaccurate", "nonfinite", "fallback", "error", "crash", "timeout")
"""The statuses that fail `opgauge sweep --check`."""


def worst_status(*statuses: str) -> str:
    return max(statuses, key=list(STATUSES).index)


Record = dict[str, Any]
"""Values by column name."""


@dataclass
class Outcome:
    """A trial's row and its detail records. A column that is left out is empty."""

    row: Record = field(default_factory=dict)
    details: dict[str, list[Record]] = field(default_factory=dict)
    retry: bool = False
    """The machine's state caused the result, as a full disk does, so `resume` must not reuse it."""
