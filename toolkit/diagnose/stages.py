"""Progress as a percentage, for work whose stages learn their own lengths as they go."""

import contextlib
from collections.abc import Iterator

from toolkit.runner.progress import Progress, reporter

_WHOLE = 100


class Stages:
    def __init__(self, report: Progress) -> None:
        self._report, self._reached = report, 0

    def at(self, percent: int, label: str) -> None:
        self._reached = max(self._reached, percent)
        self._report(self._reached, _WHOLE, label)

    def until(self, percent: int) -> Progress:
        """For a stage that ends there."""
        start = self._reached

        def report(done: int, total: int, label: str) -> None:
            self.at(start + (percent - start) * min(done, total) // max(1, total), label)

        return report


@contextlib.contextmanager
def stages(progress: bool | Progress) -> Iterator[Stages]:
    with reporter(progress, _WHOLE) as report:
        yield (made := Stages(report))
        made.at(_WHOLE, "")
