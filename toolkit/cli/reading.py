"""`opgauge results`."""

from typing import Annotated

import typer

from toolkit.cli.options import Format, FormatOption, RunOption, StoreOption
from toolkit.store.schema import DETAILS

_TABLE = f"trials, or their details: {', '.join(DETAILS)}."


def results(
    store: StoreOption = None,
    layout: FormatOption = Format.table,
    run: RunOption = None,
    table: Annotated[str, typer.Option(metavar="NAME", help=_TABLE)] = "trials",
) -> None:
    """Print stored results, and the fastest choice for each case."""
    from toolkit.cli.formats import show
    from toolkit.store.frames import find_run, load

    show(load(store, table, run_id=find_run(store, run)), layout, table)
