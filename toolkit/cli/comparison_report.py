"""Prints a comparison, and decides whether it passes `--check`."""

import sys

import pandas as pd

from toolkit.analysis import comparison_wording as wording
from toolkit.analysis.comparison import compared
from toolkit.analysis.score_wording import metric_name
from toolkit.analysis.wording import Row, backend_label, counted
from toolkit.cli.formats import json_text
from toolkit.cli.options import Format
from toolkit.cli.page import Columns, Page
from toolkit.cli.streams import write
from toolkit.store.exchange import csv_bytes

_HEADER = ("backend", "precision", "status", "accuracy", "speed: new over old", "notes")
_WIDEST_COLUMN = 30


def show_comparison(changes: pd.DataFrame, layout: Format) -> None:
    if layout is Format.json:
        text = json_text(
            changes.to_dict("records"), nested=["options", "versions_old", "versions_new"]
        )
    elif layout is Format.csv:
        text = csv_bytes(changes).decode()
    else:
        text = _table(changes)
    write(sys.stdout, text)


def check_failures(changes: pd.DataFrame, strict: bool) -> list[str]:
    """Return the reasons why the check fails. There are none if it passes."""
    if not compared(changes).any():
        return ["no trial ran on both sides, so run the same sweep for each"]
    counts = {"regression": changes["regression"]}
    if strict:
        counts |= {
            "missing trial": changes["status_change"] == "missing",
            "undecided speed": changes["speed"] == "undecided",
            "slower baseline": changes["baseline_moved"] & (changes["baseline_ratio"] > 1),
        }
    return [counted(int(hits.sum()), noun) for noun, hits in counts.items() if hits.any()]


def _table(changes: pd.DataFrame) -> str:
    page, rows = Page(), changes.to_dict("records")
    notes = dict.fromkeys(filter(None, changes["note"]))
    footnotes = {note: f"[{number}]" for number, note in enumerate(notes, start=1)}
    cases: dict[str, list[Row]] = {}
    for row in rows:
        cases.setdefault(wording.title_text(row), []).append(row)
    columns = Columns([_HEADER, *(_cells(row, footnotes) for row in rows)], widest=_WIDEST_COLUMN)
    for number, (title, trials) in enumerate(cases.items()):
        page.line(title, "bold")
        if not number:
            page.row(_HEADER, columns, "dim")
        for trial in trials:
            style = "red" if trial["regression"] else ""
            page.row(_cells(trial, footnotes), columns, style)
            if trial["score_change"] not in ("", "same"):
                page.hanging("    ", _score_line(trial), style)
    if footnotes:
        page.line()
    for note, mark in footnotes.items():
        page.hanging(f"{mark}  ", note)
    page.line()
    headline, *others = wording.summary(changes)
    page.line(headline, "bold")
    for line in others:
        page.line(line)
    return page.text()


def _score_line(row: Row) -> str:
    """Word a change of score on a line of its own, as the table has no room for another column."""
    drops = wording.drops_text(row)
    return f"{metric_name(row)} {wording.score_text(row)}" + (drops and f"; {drops}")


def _cells(row: Row, footnotes: dict[str, str]) -> tuple[str, ...]:
    notes = ["REGRESSION" * row["regression"], wording.baseline_text(row)]
    return (
        backend_label(row),
        row["precision"],
        wording.status_text(row),
        wording.accuracy_text(row),
        wording.speed_text(row),
        " ".join(filter(None, [*notes, footnotes.get(row["note"], "")])),
    )
