"""Reports progress as a percentage, for work whose stages do not know their lengths in advance."""

import contextlib
from collections.abc import Iterator

from toolkit.runner.progress import Progress, reporter

_WHOLE = 100


class StagedProgress:
    def __init__(self, report: Progress) -> None:
        self._report, self._reached = report, 0

    def at(self, percent: int, label: str) -> None:
        self._reached = max(self._reached, percent)
        self._report(self._reached, _WHOLE, label)

    def until(self, percent: int) -> Progress:
        """Return the progress callback for a stage that ends at `percent`."""
        start = self._reached

        def report(done: int, total: int, label: str) -> None:
            self.at(start + (percent - start) * min(done, total) // max(1, total), label)

        return report


@contextlib.contextmanager
def staged_progress(progress: bool | Progress) -> Iterator[StagedProgress]:
    with reporter(progress, _WHOLE) as report:
        yield (made := StagedProgress(report))
        made.at(_WHOLE, "")
