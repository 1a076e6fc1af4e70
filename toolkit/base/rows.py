"""A trial's result: its status, row and detail records. `store/schema.py` lists the columns."""

from dataclasses import dataclass, field
from typing import Any, Literal

STATUSES = {
    "ok": "it ran, and rounding explains the error",
    "inaccurate": "more error than rounding explains, or a number where the reference has NaN",
    "nonfinite": "NaN or Inf where the reference has none",
    "ill_conditioned": "rounding alone makes the result unusable; no backend is to blame",
    "fallback": "some or all of it ran eagerly, so it has no speed-up",
    "built": "the engine was built, but no GPU here can run it",
    "unsupported": "the backend refuses it, or the model is random and cannot be judged",
    "unavailable": "the backend or the device is not here",
    "error": "it raised an exception",
    "crash": "it killed its worker",
    "timeout": "it ran too long",
}
"""If several statuses apply, the row gets the one that is listed last."""

FAILURES = ("inaccurate", "nonfinite", "fallback", "error", "crash", "timeout")
"""The statuses that fail `opgauge sweep --check`."""

SWEEP_TOOLS = ("sweep", "")
"""The `tool` of a sweep's row, which format 1 left empty."""


def worst_status(*statuses: str) -> str:
    return max(statuses, key=list(STATUSES).index)


Record = dict[str, Any]
"""Values by column name."""


@dataclass(frozen=True)
class Cause:
    """What went wrong in a trial, for code that must tell one failure from another."""

    kind: Literal["exception", "exit", "fallback", "stale", "mismatch", "values", "too large"]
    """`mismatch` is a wrong shape, dtype or number of results. `values` is wrong numbers."""
    subject: str = ""
    """The exception's type, the signal or exit status, the eager ops, or the kind of tensor.

    A tensor is an `output`, a `buffer`, or `derived`, as gradients and updates are.
    """
    text: str = ""
    """The exception's own text."""
    file: str = ""
    line: int = 0
    """With `file`, where the exception was raised."""
    detail: str = ""
    """For a `mismatch`: count, missing, shape, dtype or mask.

    For `values`: `lost nan`, `integer cast` or `dropped cast`, if one of them is the reason.
    """


@dataclass(frozen=True)
class Outcome:
    """A trial's row and its detail records. A column that is left out is empty."""

    row: Record = field(default_factory=dict)
    details: dict[str, list[Record]] = field(default_factory=dict)
    retry: bool = False
    """The machine's state caused the result, as a full disk does, so `resume` must not reuse it."""
    cause: Cause | None = None
    """It is not stored. It is None if the trial passed, or if its status and stage say it all."""
