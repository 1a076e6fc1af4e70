"""`opgauge results`."""

from typing import Annotated

import typer

from toolkit.cli.formats import show
from toolkit.cli.options import Format, FormatOption, StoreOption
from toolkit.errors import UsageError
from toolkit.store import load
from toolkit.store.schema import DETAILS

_RUN = "Only one sweep: `last`, or its run_id."
_TABLE = f"trials, or their details: {', '.join(DETAILS)}."


def results(
    store: StoreOption = None,
    layout: FormatOption = Format.table,
    run: Annotated[str | None, typer.Option(metavar="ID", help=_RUN)] = None,
    table: Annotated[str, typer.Option(metavar="NAME", help=_TABLE)] = "trials",
) -> None:
    """Print stored results, and the fastest choice for each case."""
    show(load(store, table, run_id=_run_id(store, run)), layout, table)


def _run_id(store: str | None, run: str | None) -> str | None:
    if run is None:
        return None
    runs: list[str] = list(load(store)["run_id"])
    if run == "last":
        return runs[-1] if runs else None
    if run not in runs:
        recent = ", ".join(["last", *list(dict.fromkeys(reversed(runs)))[:5]])
        raise UsageError(f"The store has no run {run!r}: choose one such as {recent}.")
    return run
