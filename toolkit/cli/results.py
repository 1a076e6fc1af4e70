"""The `opgauge results` command."""

import sys
from typing import Annotated

import typer

from toolkit.base.errors import UsageError
from toolkit.cli.options import Format, FormatOption, RunOption, StoreOption
from toolkit.cli.streams import write
from toolkit.store.schema import DETAILS

_TABLE = f"trials, or their details: {', '.join(DETAILS)}."
_TRACEBACKS = "Print the tracebacks of the trials that raised an exception, instead of the table."


def results(
    store: StoreOption = None,
    layout: FormatOption = Format.table,
    run: RunOption = None,
    table: Annotated[str, typer.Option(metavar="NAME", help=_TABLE)] = "trials",
    tracebacks: Annotated[bool, typer.Option("--tracebacks", help=_TRACEBACKS)] = False,
) -> None:
    """Print stored results, and the fastest choice for each case."""
    from toolkit.cli.details import tracebacks_report
    from toolkit.cli.formats import show
    from toolkit.store.frames import find_run, load

    if tracebacks and table != "trials":
        raise UsageError("Only trials have tracebacks: leave out --table or --tracebacks.")
    rows = load(store, table, run_id=find_run(store, run))
    if tracebacks and layout is Format.table:  # The other formats have the column anyway.
        write(sys.stdout, tracebacks_report(rows))
    else:
        show(rows, layout, table)
