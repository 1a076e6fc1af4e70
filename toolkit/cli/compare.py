"""The `opgauge compare` command."""

import os
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from toolkit.base.errors import UsageError
from toolkit.cli.options import Format, FormatOption, StoreOption

if TYPE_CHECKING:
    import pandas as pd

_OLD = (
    "A store, an export, or a run_id of --store. `previous` is the last run before NEW that "
    "shares a trial with it."
)
_NEW = "The same, or `last`."
_CHECK = "Exit with 1 on a regression, or if nothing could be compared."
_STRICT = "As --check, and also on a missing trial, an undecided speed or a slower baseline."
_REPEATS = "Pool the speed-ups of each trial's newest N runs on each side."


def compare(
    old: Annotated[str, Argument(metavar="OLD", help=_OLD)] = "previous",
    new: Annotated[str, Argument(metavar="NEW", help=_NEW)] = "last",
    store: StoreOption = None,
    layout: FormatOption = Format.table,
    check: Annotated[bool, Option("--check", help=_CHECK)] = False,
    strict: Annotated[bool, Option("--strict", help=_STRICT)] = False,
    repeats: Annotated[int, Option(metavar="N", help=_REPEATS)] = 1,
) -> None:
    """Show what changed between two runs or stores, as before and after an upgrade."""
    from toolkit.analysis import comparison
    from toolkit.cli.comparison_report import check_failures, show_comparison
    from toolkit.cli.streams import CHECK_FAILED, tell

    after = _results(new, store)
    before = _previous(after, store) if old == "previous" else _results(old, store)
    changes = comparison.compare(before, after, repeats=repeats)
    show_comparison(changes, layout)
    if ((changes["run_id_old"] == changes["run_id_new"]) & ~changes["edited"]).all():
        tell("Both sides hold the same runs, so each row was compared with itself.")
    if (check or strict) and (found := check_failures(changes, strict)):
        tell(f"The check failed: {'; '.join(found)}.")
        raise typer.Exit(CHECK_FAILED)


def _results(name: str, store: str | None) -> "pd.DataFrame":
    from toolkit.analysis.comparison_pairs import read
    from toolkit.store import load

    # Run ids have neither folder nor suffix, so such a name is a file even if it is not there.
    if name != "last" and ({".", os.sep} & set(name) or os.access(name, os.F_OK)):
        return read(name)
    rows = load(store)
    if name == "last":
        return _last_run(rows, "The store holds no run: run a sweep first, or name two files.")
    if name not in set(rows["run_id"]):
        recent = ", ".join(["last", *list(dict.fromkeys(rows["run_id"][::-1]))[:5]])
        raise UsageError(f"{name!r} is no file and no run of the store: try one of {recent}.")
    return rows[rows["run_id"] == name]


def _previous(new: "pd.DataFrame", store: str | None) -> "pd.DataFrame":
    from toolkit.analysis.groups import complete, numbered
    from toolkit.analysis.old_keys import runs_sharing_a_trial
    from toolkit.analysis.versions import outdated
    from toolkit.store import load

    rows = load(store)
    earlier = rows[~rows["run_id"].isin(new["run_id"])]
    earlier = earlier[earlier["created_at"] <= new["created_at"].max()]
    earlier = earlier[earlier["run_id"].isin(runs_sharing_a_trial(earlier, new))]
    # A sweep that was resumed after an edit has both versions in one run.
    if earlier.empty and new["run_id"].nunique() == 1:
        earlier = new[outdated(numbered(complete(new))).to_numpy()]
    return _last_run(
        earlier,
        "No earlier run of the store shares a trial with the new one: repeat the sweep, or name "
        "OLD and NEW.",
    )


def _last_run(rows: "pd.DataFrame", message: str) -> "pd.DataFrame":
    """Return the rows of the newest sweep, or of another tool's run if there is no sweep."""
    from toolkit.base.rows import SWEEP_TOOLS

    if rows.empty:
        raise UsageError(message)
    sweeps = rows[rows["tool"].isin(SWEEP_TOOLS)]
    by_age = (sweeps if len(sweeps) else rows).sort_values("created_at", kind="stable")
    return rows[rows["run_id"] == by_age["run_id"].iloc[-1]]
