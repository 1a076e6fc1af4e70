"""The `opgauge export` and `opgauge import` commands."""

import functools
from typing import TYPE_CHECKING, Annotated

import typer

from toolkit.cli.options import RunOption, StoreOption
from toolkit.cli.streams import tell
from toolkit.store.database import store_path

if TYPE_CHECKING:
    import pandas as pd

_TARGET = (
    "Its suffix is the format: .parquet (rows and their details), .csv (rows) or .html (a report)."
)
_SOURCES = "Parquet or CSV exports, the output of --format csv or json, or other stores."


def export(
    file: Annotated[str, typer.Argument(metavar="FILE", help=_TARGET)],
    store: StoreOption = None,
    run: RunOption = None,
) -> None:
    """Write stored results to a file, to share or to merge elsewhere."""
    from toolkit.analysis.wording import counted
    from toolkit.store.exchange import export_file
    from toolkit.store.frames import find_run

    count = export_file(store, file, find_run(store, run), {".html": lambda df: _html(df, store)})
    tell(f"Wrote {counted(count, 'row')} to {store_path(file)}.")


def _html(df: "pd.DataFrame", store: str | None) -> bytes:
    from toolkit.analysis.diagnosis import Explanations
    from toolkit.plots.report import html_report  # Only this format needs Plotly.
    from toolkit.store import load

    return html_report(df, Explanations.read(functools.partial(load, store))).encode()


def import_(
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help=_SOURCES)],
    store: StoreOption = None,
) -> None:
    """Add other machines' results to the store, each row only once."""
    from toolkit.analysis.wording import counted
    from toolkit.store.exchange import import_files

    imports = import_files(store, files)
    for done in imports:
        for note in done.notes:
            tell(note)
        parts = [
            f"{done.counts[kind]} {meaning}"
            for kind, meaning in (
                ("completed", "given their details"),
                ("present", "already there"),
            )
            if done.counts[kind]
        ]
        tell(f"{done.path}: {', '.join([counted(done.counts['added'], 'new row'), *parts])}.")
    added = sum(done.counts["added"] for done in imports)
    tell(f"Added {counted(added, 'row')} to {store_path(store)}.")
