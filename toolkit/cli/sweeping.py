"""`opgauge sweep`."""

import contextlib
import re
import shlex
import sys
from typing import Annotated

import typer
from typer import Option

from toolkit.analysis.wording import counted, tally, visible
from toolkit.cli.formats import show
from toolkit.cli.options import Format, FormatOption, StoreOption
from toolkit.cli.streams import CHECK_FAILED, INTERRUPTED, stdout_to_stderr, tell
from toolkit.precisions import PRECISIONS
from toolkit.runner.progress import Progress, reporter
from toolkit.store.database import store_path
from toolkit.store.schema import FAILURES, MODES

_TARGETS = (
    "A suite (quick, core), a family (conv3d), one of its cases (conv3d/same), a family with "
    "parameters (conv3d:padding=SAME:stride=1,2,2:shape=1x3x8x8x8) or a case file (model.py)."
)
_BACKENDS = (
    "Such as eager,inductor:mode=max-autotune; `opgauge doctor` lists them. Comma-separated or "
    "repeated; by default those that run here."
)
_PRECISIONS = f"Of {', '.join(PRECISIONS)}. Comma-separated or repeated; by default the usual ones."
_CHECK = f"Exit with 1 if a row's status is any of {', '.join(FAILURES)}."


def sweep(
    targets: Annotated[list[str], typer.Argument(metavar="TARGET", help=_TARGETS)],
    backends: Annotated[
        list[str] | None, Option("-b", "--backends", metavar="NAMES", help=_BACKENDS)
    ] = None,
    precisions: Annotated[
        list[str] | None, Option("-p", "--precisions", metavar="NAMES", help=_PRECISIONS)
    ] = None,
    mode: Annotated[str, Option(help=f"One of {', '.join(MODES)}.")] = "forward",
    device: Annotated[str | None, Option(help="cpu, cuda or cuda:N; by default a GPU.")] = None,
    store: StoreOption = None,
    layout: FormatOption = Format.table,
    check: Annotated[bool, Option("--check", help=_CHECK)] = False,
    timeout: Annotated[float, Option(help="Seconds after which a trial is stopped.")] = 300,
    threads: Annotated[int, Option(help="CPU threads, for backend and baseline alike.")] = 1,
    stress: Annotated[bool, Option("--stress", help="Also run every other distribution.")] = False,
    seed: Annotated[int, Option(help="The seed of weights and inputs.")] = 0,
    steps: Annotated[int, Option(help="SGD steps in train mode.")] = 5,
    lr: Annotated[float, Option(help="The learning rate in train mode.")] = 0.1,
    rtol: Annotated[float | None, Option(help="Mark rows beyond this relative error.")] = None,
    atol: Annotated[float | None, Option(help="Mark rows beyond this absolute error.")] = None,
    timing_budget: Annotated[float, Option(help="The most seconds to time a trial for.")] = 2.0,
) -> None:
    """Measure error and speed under each backend and precision."""
    progress = _Progress()
    try:
        with stdout_to_stderr(), progress:
            from toolkit.runner import sweeping

            rows = sweeping.sweep(
                targets,
                _names(backends),
                _names(precisions),
                mode=mode,
                device=device,
                store=store,
                timeout=timeout,
                threads=threads,
                stress=stress,
                seed=seed,
                steps=steps,
                lr=lr,
                rtol=rtol,
                atol=atol,
                timing_budget=timing_budget,
                progress=progress,
            )
    except KeyboardInterrupt:
        tell(f"Interrupted. {_where(progress.done, store)}")
        raise typer.Exit(INTERRUPTED) from None
    tell(_where(len(rows), store))
    show(rows, layout)
    failures = [status for status in rows["status"] if status in FAILURES]
    if check and failures:
        tell(f"The check failed: {tally(failures)}.")
        raise typer.Exit(CHECK_FAILED)


def _names(values: list[str] | None) -> list[str] | None:
    if not values:
        return None
    # A comma before a number belongs to an option's value, as in `tiled:block=8,8`.
    parts = (part.strip() for value in values for part in re.split(r",(?!\s*[-\d])", value))
    return [part for part in parts if part]


def _where(count: int, store: str | None) -> str:
    if not count:
        return "No trial had finished."
    option = "" if store is None else f" --store {shlex.quote(store)}"
    again = f"opgauge results --run last{option}"
    return f"Kept {counted(count, 'row')} in {store_path(store)}; to see them: {again}"


class _Progress(contextlib.ExitStack):
    """A bar in a terminal and a line for each trial in a log. It remembers how far it got."""

    done = 0
    _bar: Progress | None = None

    def __call__(self, done: int, total: int, label: str) -> None:
        self.done = done
        if sys.stderr.isatty():
            self._bar = self._bar or self.enter_context(reporter(True, total))
            self._bar(done, total, visible(label))
        elif done < total:
            tell(f"{done + 1}/{total} {label}")
