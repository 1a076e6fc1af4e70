"""Options that several subcommands take."""

from enum import StrEnum
from typing import Annotated

import typer


class Format(StrEnum):
    table = "table"
    json = "json"
    csv = "csv"


FormatOption = Annotated[
    Format, typer.Option("--format", help="A table to read, or every column as JSON or CSV.")
]
StoreOption = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="The SQLite file of results; by default your own."),
]
RunOption = Annotated[
    str | None, typer.Option(metavar="ID", help="Only one sweep: `last`, or its run_id.")
]
