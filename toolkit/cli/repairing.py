"""`opgauge repair`."""

import contextlib
import json
import sys
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from toolkit.base.texts import visible
from toolkit.cli.explaining import diagnosing, with_data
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
from toolkit.cli.streams import CHECK_FAILED, write

if TYPE_CHECKING:
    from toolkit.diagnose import Repair

_FIELDS = ["keep_fp32", "keep_low", "met", "confirmed", "error", "fp32_share"]
_FIELDS += ["latency_ms", "latency_cost", "message", "code"]


def repair(
    target: TargetArgument,
    precision: PrecisionOption = "fp16",
    budget: Annotated[float, Option(help="The largest relative L2 error to accept.")] = 1e-2,
    backend: BackendOption = "eager",
    seed: SeedOption = 0,
    device: DeviceOption = None,
    store: StoreOption = None,
    layout: FormatOption = Format.table,
    timeout: TimeoutOption = 300,
    threads: Annotated[int, Option(help="CPU threads to time with.")] = 1,
    timing_budget: Annotated[float, Option(help="The most seconds to time a trial for.")] = 2.0,
    data: DataOption = None,
    metric: MetricOption = None,
) -> None:
    """Find the least work to keep in fp32 to meet an error budget.

    Exits with 1 if no set of modules meets it.
    """
    with diagnosing() as progress, children_stopped(), warnings.catch_warnings():
        from toolkit import diagnose

        warnings.filterwarnings("ignore", module=__name__)  # The report says that it is not met.
        fixed = diagnose.repair(
            with_data(target, data, metric),
            precision,
            budget,
            backend=backend,
            seed=seed,
            device=device,
            store=store,
            timeout=timeout,
            threads=threads,
            timing_budget=timing_budget,
            progress=progress,
        )
    write(sys.stdout, _report(fixed) if layout is Format.table else _data(fixed, budget, layout))
    if not fixed.met:
        raise typer.Exit(CHECK_FAILED)


@contextlib.contextmanager
def children_stopped() -> Iterator[None]:
    """Kill the processes started inside the block, since the case file runs here too."""
    import psutil

    before = set(psutil.Process().children(recursive=True))
    try:
        yield
    finally:
        for child in set(psutil.Process().children(recursive=True)) - before:
            with contextlib.suppress(psutil.Error):
                child.kill()


def _report(fixed: "Repair") -> str:
    from toolkit.cli.page import Page

    page = Page()
    for line in fixed.message.splitlines():
        page.line(line)
    if not fixed.met:
        return page.text()
    page.line()
    page.line("To make the model, for tk.inference, tk.sweep or torch.onnx.export:", "dim")
    return f"{page.text()}{visible(fixed.code)}\n"  # It is not wrapped, so that it can be pasted.


def _data(fixed: "Repair", budget: float, layout: Format) -> str:
    import pandas as pd

    from toolkit.cli.formats import json_text
    from toolkit.store.exchange import csv_bytes

    row = fixed.rows.iloc[0]
    record: dict[str, Any] = {
        name: row[name] for name in ("run_id", "case", "backend", "precision")
    }
    record |= {"budget": budget} | {name: getattr(fixed, name) for name in _FIELDS}
    if layout is Format.csv:
        lists = {name: json.dumps(record[name]) for name in ("keep_fp32", "keep_low")}
        return csv_bytes(pd.DataFrame([record | lists])).decode()
    return json_text([record])
