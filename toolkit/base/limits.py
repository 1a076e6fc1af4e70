"""Limits on the size of a sweep and of a case. Both catch typing mistakes, and can be raised."""

from dataclasses import dataclass

from toolkit.base.errors import UsageError, require_count

MAX_TRIALS = 100_000
MAX_CASE_BYTES = 64 * 2**30
# Beside the case itself, a trial holds much of it in float64 (twice its size) and in a precision.
_COPIES = 3


@dataclass(frozen=True)
class Limits:
    trials: int = MAX_TRIALS
    case_bytes: int = MAX_CASE_BYTES
    """The most bytes for a case's weights, and its inputs and outputs at their largest."""

    def __post_init__(self) -> None:
        require_count("max_trials", self.trials)
        require_count("max_case_bytes", self.case_bytes)

    def require_trials(self, count: int) -> None:
        if count > self.trials:
            raise UsageError(
                f"That makes {count:,} trials, over the limit of {self.trials:,}: split the "
                "sweep, or raise max_trials (--max-trials)."
            )

    def require_bytes(self, name: str, count: int) -> None:
        if count > self.case_bytes:
            raise TooLarge(
                f"{name} needs at least {count:,} bytes, over the limit of {self.case_bytes:,} "
                "for one case: shrink it, or raise max_case_bytes (--max-case-bytes)."
            )
        if self.case_bytes != MAX_CASE_BYTES:  # Whoever sets the limit knows their memory.
            return
        import psutil  # Importing it here keeps `opgauge --help` quick.

        if _COPIES * count > (free := psutil.virtual_memory().available):
            raise NoRoom(
                f"{name} needs at least {count:,} bytes, and a trial {_COPIES} times that, but "
                f"only {free:,} are free: shrink it, or set max_case_bytes (--max-case-bytes) to "
                "try anyway."
            )


class TooLarge(UsageError):
    """Raised for a case that is over the size limit."""


class NoRoom(TooLarge):
    """Raised for a case that is within the limit, but does not fit into the free memory."""


DEFAULT_LIMITS = Limits()
