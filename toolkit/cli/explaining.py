"""`opgauge explain`."""

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from toolkit.base.errors import UsageError
from toolkit.base.settings import DEFAULT_SETTINGS, MODES
from toolkit.cases.named_model import read_named_model
from toolkit.cli.options import (
    BackendOption,
    DataOption,
    DeviceOption,
    Format,
    FormatOption,
    MetricOption,
    PrecisionOption,
    SeedOption,
    StoreOption,
    TargetArgument,
    TimeoutOption,
)
from toolkit.cli.streams import CHECK_FAILED, stdout_to_stderr, tell, write
from toolkit.runner.progress import Progress

if TYPE_CHECKING:
    import pandas as pd

_MOST_MODULES, _WIDEST_NAME = 15, 44
_SECONDS_BETWEEN_LINES = 2.0


def explain(
    target: TargetArgument,
    precision: PrecisionOption = "fp16",
    backend: BackendOption = "eager",
    seed: SeedOption = 0,
    device: DeviceOption = None,
    store: StoreOption = None,
    layout: FormatOption = Format.table,
    timeout: TimeoutOption = 300,
    data: DataOption = None,
    metric: MetricOption = None,
    mode: Annotated[str, typer.Option(help=f"One of {', '.join(MODES)}.")] = DEFAULT_SETTINGS.mode,
    steps: Annotated[int, typer.Option(help="SGD steps in train mode.")] = DEFAULT_SETTINGS.steps,
    lr: Annotated[float, typer.Option(help="Their learning rate.")] = DEFAULT_SETTINGS.lr,
    threads: Annotated[int, typer.Option(help="CPU threads.")] = DEFAULT_SETTINGS.threads,
) -> None:
    """Find the module that causes an error, and the op that overflows."""
    with diagnosing() as progress:
        from toolkit import diagnose

        records = diagnose.explain(
            with_data(target, data, metric),
            precision,
            backend=backend,
            mode=mode,
            steps=steps,
            lr=lr,
            threads=threads,
            seed=seed,
            device=device,
            store=store,
            timeout=timeout,
            progress=progress,
        )
    from toolkit.cli.formats import show
    from toolkit.store import load

    if layout is Format.table:
        write(sys.stdout, blame_table(records))
    else:
        for line in records.attrs["summary"].splitlines():
            tell(line)
        show(load(store, "blame", run_id=records.attrs["run_id"]), layout, "blame")


def with_data(target: str, data: str | None, metric: str | None) -> str:
    """The same target, with `--data` and `--metric` as options of its own."""
    if data is None and metric is None:
        return target
    if not (model := read_named_model(target)):
        raise UsageError(
            "--data and --metric are for a case file, a model's file or hf:NAME: leave them out."
        )
    return model.using(data, metric).text


@contextlib.contextmanager
def diagnosing() -> Iterator[bool | Progress]:
    """Yield a bar for a terminal or a line logger, and report a lost worker in one sentence."""
    last = -_SECONDS_BETWEEN_LINES

    def log(done: int, total: int, label: str) -> None:
        nonlocal last
        if label and time.monotonic() - last >= _SECONDS_BETWEEN_LINES:
            last = time.monotonic()
            tell(f"{100 * done // total:3}% {label}")

    with stdout_to_stderr():
        from toolkit.runner.messages import WorkerFailed

        try:
            yield sys.stderr.isatty() or log
        except WorkerFailed as failure:
            tell(f"{failure.status}: {failure.message}")
            raise typer.Exit(CHECK_FAILED) from None


def blame_table(records: "pd.DataFrame") -> str:
    from toolkit.analysis.wording import counted, error_text
    from toolkit.cli.page import Columns, Page

    page = Page()
    for line in records.attrs["summary"].splitlines():
        page.line(line)
    rows = [
        row
        for place, row in enumerate(records.to_dict("records"))
        if place < _MOST_MODULES or row["event"] or row["status"] not in ("", "ok")
    ]
    header = ("module", "cause", "local", "accumulated", "")
    cells = []
    for row in rows:
        notes = [
            "responsible" * row["responsible"],
            row["event"] and f"{row['event']} in {row['op']}",
            row["nonfinite"] and f"{row['nonfinite']} NaN or Inf",
            row["status"] and f"{row['status']} when compiled",
        ]
        errors = (error_text(row[name]) for name in ("cause", "error", "accumulated"))
        cells.append((row["module"], *errors, ", ".join(filter(None, notes))))
    columns = Columns([header, *cells], right=(1, 2, 3), widest=_WIDEST_NAME)
    page.line()
    page.row(header, columns, "dim")
    for row, line in zip(rows, cells, strict=True):
        page.row(line, columns, "bold" * row["responsible"])
    page.line()
    if len(rows) < len(records):
        page.line(f"--format csv has all {counted(len(records), 'module')}.", "dim")
    page.line(
        "cause: the output's error with only this module in the precision. local: the error of its "
        "own code. accumulated: the error of its output. inf: NaN or Inf.",
        "dim",
    )
    return page.text()
