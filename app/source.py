"""Loads and caches the results: those of the user's store, or the runs recorded with opgauge."""

import argparse
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import streamlit as st

from toolkit.analysis.comparison import compare
from toolkit.analysis.diagnosis import Explanations
from toolkit.analysis.selection import COLUMNS, KEY, Results
from toolkit.base.errors import UsageError
from toolkit.store import database, load
from toolkit.store.recorded import recorded_files


def store_path() -> Path:
    """Return the store named with `--store`, or else the default one. It need not exist yet."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--store")
    return database.store_path(parser.parse_known_args()[0].store)


@dataclass(frozen=True)
class Source:
    files: tuple[Path, ...]
    is_recorded: bool = False

    def results(self, *more_columns: str) -> Results:
        """Return the cached results. All visitors share them, so never alter their rows."""
        return _results(self.files, self.is_recorded, self._revisions(), more_columns)

    def read(
        self, table: str = "trials", columns: Sequence[str] | None = None, **where: str
    ) -> pd.DataFrame:
        frames = [load(path, table, columns=columns, **where) for path in self.files]
        if not frames:
            return pd.DataFrame(columns=list(columns or database.table_columns(table)))
        return frames[0] if len(frames) == 1 else pd.concat(frames, ignore_index=True)

    def details(self, table: str, rows: pd.DataFrame) -> pd.DataFrame:
        """Return the detail records of these trials, with the trials' other columns added."""
        records = _table(self.files, self._revisions(), table)
        return rows.drop(columns=records.columns.difference(KEY), errors="ignore").merge(records)

    def in_full(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return the same trials with every column."""
        return rows[KEY].drop_duplicates().merge(self.read())

    def explanations(self) -> Explanations:
        if self.is_recorded:  # The explanation of a recorded trial goes into the user's store.
            with contextlib.suppress(UsageError):
                return Source(self.files + own().files).explanations()
        return _explanations(self.files, self._revisions())

    def report(self, rows: pd.DataFrame) -> bytes:
        """Return the HTML report of these trials, with the explanations of their results."""
        from toolkit.plots.report import html_report  # Only this download needs it.

        return html_report(self.in_full(rows), self.explanations()).encode()

    def changes(self, old_run: str, new_run: str, filters: dict[str, list[str]]) -> pd.DataFrame:
        return _changes(self.files, self._revisions(), (old_run, new_run), filters | {"run_id": []})

    def _revisions(self) -> list[tuple[int, ...]]:
        return [database.revision(path) for path in self.files]


def own() -> Source:
    # A store that is named but not there yet is where the first sweep will go.
    path = store_path()
    return Source((path,) if path.exists() else ())


def recorded() -> Source:
    return Source(tuple(recorded_files()), is_recorded=True)


@st.cache_resource(max_entries=4, show_spinner=False)  # It is also called outside any page.
def _results(
    files: tuple[Path, ...], is_recorded: bool, revisions: object, more_columns: tuple[str, ...]
) -> Results:
    rows = Source(files).read(columns=[*COLUMNS, *more_columns])
    return Results(rows, newest_run_first=not is_recorded)


@st.cache_resource(max_entries=4, show_spinner="Reading the results...")
def _table(files: tuple[Path, ...], revisions: object, table: str) -> pd.DataFrame:
    return Source(files).read(table)


@st.cache_resource(max_entries=4, show_spinner=False)  # A download calls it outside any page.
def _explanations(files: tuple[Path, ...], revisions: object) -> Explanations:
    return Explanations.read(Source(files).read)


@st.cache_resource(max_entries=4, show_spinner="Comparing...")
def _changes(
    files: tuple[Path, ...], revisions: object, runs: tuple[str, str], filters: dict[str, list[str]]
) -> pd.DataFrame:
    sides = (Results(Source(files).read(run_id=run)) for run in runs)
    old, new = (side.rows[side.matching(filters)] for side in sides)
    return compare(old, new)
