"""`opgauge tune`."""

import shlex
import sys
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from toolkit.base.specs import split_names
from toolkit.cli.explaining import diagnosing, with_data
from toolkit.cli.options import (
    DataOption,
    DeviceOption,
    Format,
    FormatOption,
    MetricOption,
    SeedOption,
    StoreOption,
    TimeoutOption,
)
from toolkit.cli.repairing import children_stopped
from toolkit.cli.streams import CHECK_FAILED, tell, write

if TYPE_CHECKING:
    from toolkit.tuning import Tuned

_TARGET = "One case: a case file (model.py), model.onnx, model.pt2, hf:NAME or models/NAME."
_BUDGET = "The largest drop in score to accept; without data, the largest relative error."
_BUDGET_ON = "The column that the budget binds instead, such as score_drop_high or error."


def tune(
    target: Annotated[str, Argument(metavar="TARGET", help=_TARGET)],
    data: DataOption = None,
    metric: MetricOption = None,
    budget: Annotated[float, Option(help=_BUDGET)] = 0.01,
    budget_on: Annotated[str | None, Option(metavar="COLUMN", help=_BUDGET_ON)] = None,
    out: Annotated[str | None, Option(metavar="DIR", help="Save the choice as a bundle.")] = None,
    time_limit: Annotated[float, Option(help="Seconds to search and confirm for.")] = 600,
    threads: Annotated[int, Option(help="CPU threads that the model will get.")] = 1,
    backends: Annotated[
        list[str] | None, Option("-b", "--backends", metavar="NAMES", help="Try only these.")
    ] = None,
    precisions: Annotated[
        list[str] | None, Option("-p", "--precisions", metavar="NAMES", help="Try only these.")
    ] = None,
    device: DeviceOption = None,
    seed: SeedOption = 0,
    timeout: TimeoutOption = 300,
    store: StoreOption = None,
    resume: Annotated[bool, Option(help="Reuse the stored rows of unchanged candidates.")] = True,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Ray cluster.")] = None,
    layout: FormatOption = Format.table,
) -> None:
    """Find the fastest backend and precision within a budget, confirm it, and save it.

    Exits with 1, and saves nothing, if the budget is not met.
    """
    from toolkit.runner.processes import head_start

    with diagnosing() as progress, children_stopped(), head_start():
        from toolkit import tuning
        from toolkit.cli.sweep_progress import describe_row
        from toolkit.deploy.bundle import require_writable
        from toolkit.runner.progress import write_above

        if out is not None:
            require_writable(out)
        tuned = tuning.tune(
            with_data(target, data, metric),
            budget,
            budget_on,
            time_limit=time_limit,
            backends=split_names(backends) if backends else None,
            precisions=split_names(precisions) if precisions else None,
            device=device,
            threads=threads,
            seed=seed,
            timeout=timeout,
            store=store,
            resume=resume,
            ray=ray,
            progress=progress,
            on_row=lambda row: write_above(describe_row(row)),
        )
    _show(tuned, layout)
    if not tuned.met:
        raise typer.Exit(CHECK_FAILED)
    _save(tuned, out)


def _show(tuned: "Tuned", layout: Format) -> None:
    from toolkit.cli.formats import show
    from toolkit.cli.tuning_report import tuning_report

    if layout is Format.table:
        write(sys.stdout, tuning_report(tuned))
        return
    for line in tuned.message.splitlines():
        tell(line)
    show(tuned.rows.loc[[tuned.row.name]].assign(met=tuned.met), layout)


def _save(tuned: "Tuned", out: str | None) -> None:
    if not tuned.can_bundle:
        if out is not None:
            tell(f"Nothing was saved to {out}: no choice that can be bundled meets the budget.")
    elif out is None:
        tell("To save it as a bundle, repeat the command with --out DIR.")
    else:
        with diagnosing():
            tuned.save(out)
        tell(f"Saved to {out}. To check it on another machine: opgauge verify {shlex.quote(out)}")
