"""A progress bar with the time left, for terminals and notebooks."""

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple


class Step(NamedTuple):
    """One report of progress, as it passes between processes."""

    done: int
    total: int
    label: str


Progress = Callable[[int, int, str], None]
"""It is called with how many trials are done, how many there are, and which one starts now."""


@contextlib.contextmanager
def reporter(progress: bool | Progress, total: int) -> Iterator[Progress]:
    if callable(progress):
        yield progress
        return
    if not progress:
        yield lambda done, total, label: None
        return
    with warnings.catch_warnings(action="ignore"):  # Without ipywidgets it warns, then uses text.
        from tqdm.auto import tqdm

    layout = "{percentage:3.0f}% |{bar:20}| {n_fmt}/{total_fmt}, {remaining} left {desc}"
    # Trials differ a hundredfold in length, so the overall mean predicts best.
    with tqdm(total=total, bar_format=layout, smoothing=0) as bar:

        def report(done: int, total: int, label: str) -> None:
            if not getattr(bar, "desc", ""):
                bar.initial = done  # Resumed trials took no time, and say nothing of the rest.
            bar.n = done
            bar.set_description_str(label if len(label) <= 52 else f"...{label[-49:]}")

        yield report


def write_above(line: str) -> None:
    """Print a line on standard error without breaking the bar."""
    from tqdm import tqdm

    tqdm.write(line, file=sys.stderr)
