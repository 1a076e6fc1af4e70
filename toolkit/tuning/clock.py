"""Divides the time limit between the search and the confirmation."""

import math
import time
from collections.abc import Sequence

from toolkit.analysis.wording import Row
from toolkit.tuning.candidates import Result

# The held-out data is cut to what the baseline scores in this share of the limit.
_SHARE_FOR_SCORING = 0.15
# A confirmation that has begun may overrun the limit by this share, rather than be lost.
_GRACE = 0.1
# A trial that is run again finds its artifact in the cache.
_SHARE_WHEN_REPEATED = 0.7
_START_S, _CALLS_BESIDES_SCORING = 3.0, 20


class OutOfTime(Exception):
    """It stops the step that is running."""


class Clock:
    def __init__(self, limit: float) -> None:
        self.limit, self._start = limit, time.monotonic()
        self._setup_s = self._example_s = 0.0
        self._searched, self._held_out, self._batch = 0, 0, 1

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def most_to_confirm(self) -> float:
        """How many examples the confirmation has time for."""
        fitting = _SHARE_FOR_SCORING * self.limit / self._example_s if self._example_s else math.inf
        return max(fitting, self._searched)

    def learn(self, baseline: Result, batch: int, searched: int, held_out: int) -> None:
        """The confirmation repeats what the first trial did: the reference and the baseline."""
        self._setup_s, self._example_s = baseline.seconds, baseline.row["latency_ms"] / 1e3 / batch
        self._searched, self._held_out, self._batch = searched, held_out, batch

    def estimate(self, row: Row) -> float:
        """How long the trial of a stored row takes. It scores the data, and makes other calls."""
        calls = self._searched / self._batch + _CALLS_BESIDES_SCORING
        seconds = row["compile_s"] + calls * (row["latency_ms"] + row["baseline_ms"]) / 1e3
        return _START_S + (0.0 if math.isnan(seconds) else float(seconds))

    def require_time_to_search(self, to_confirm: Sequence[Result], running_s: float) -> None:
        """What is running may take the lead, and would then have to be confirmed too."""
        further = max(0, min(self._held_out, self.most_to_confirm) - self._searched)
        trials = [result.seconds for result in to_confirm]
        repeats = _SHARE_WHEN_REPEATED * max(sum(trials), running_s)
        scoring = further * self._example_s * (1 + max(1, len(trials)))
        if self.elapsed + self._setup_s + repeats + scoring > self.limit:
            raise OutOfTime

    def require_time_to_confirm(self) -> None:
        if self.elapsed > (1 + _GRACE) * self.limit:
            raise OutOfTime
