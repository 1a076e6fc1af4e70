"""Lays out the table of trials: each case, then the notes, and last the fastest choices."""

from collections.abc import Sequence

import pandas as pd

from toolkit.analysis import wording
from toolkit.analysis.groups import complete, current, titles
from toolkit.analysis.recommendations import Recommendation, recommend
from toolkit.analysis.wording import Row, counted
from toolkit.base.rows import FAILURES, STATUSES
from toolkit.cli.page import Columns, Page

_HEADER = ("backend", "precision", "status", "error", "ms", "speed-up", "interval", "notes")
_NUMBERS = (3, 4, 5, 6)
_WIDEST_BACKEND = 16
_WIDEST_TITLE = 36
# A table that is longer than a screen repeats its header.
_ROWS_PER_HEADER = 30


def trials_report(df: pd.DataFrame) -> str:
    if df.empty:
        return "There are no results yet: try `opgauge sweep quick`.\n"
    rows, page = current(complete(df)), Page()
    for line in wording.conditions(rows):
        page.line(line)
    page.line(f"{counted(len(rows), 'trial')}: {wording.tally(rows['status'])}.")
    if older := len(df) - len(rows):
        page.line(f"Of repeated trials the newest is shown, which hides {counted(older, 'row')}.")
    page.line(
        "Error: relative L2 against float64. Speed-up: over eager fp32, with its 95% interval.",
        "dim",
    )
    records = rows.sort_values("group", kind="stable").to_dict("records")
    messages = dict.fromkeys(filter(None, map(_message, records)))
    footnotes = {message: f"[{number}]" for number, message in enumerate(messages, start=1)}
    _add_trials(page, records, titles(rows), footnotes)
    _add_notes(page, records, footnotes)
    if count := int((rows["traceback"] != "").sum()):
        page.line(f"`opgauge results --tracebacks` prints {counted(count, 'traceback')}.", "dim")
    _add_recommendations(page, recommend(rows))
    return page.text()


def _add_trials(
    page: Page, rows: Sequence[Row], names: dict[int, str], footnotes: dict[str, str]
) -> None:
    cells = [_cells(row, footnotes) for row in rows]
    columns = Columns([_HEADER, *cells], _NUMBERS, _WIDEST_BACKEND)
    group, header_at = None, -_ROWS_PER_HEADER
    for index, row in enumerate(rows):
        if row["group"] != group:
            group = row["group"]
            page.line()
            page.line(names[group], "bold")
            if index - header_at >= _ROWS_PER_HEADER:
                page.row(_HEADER, columns, "dim")
                header_at = index
        status = row["status"]
        style = "red" if status in FAILURES else "" if status == "ok" else "dim"
        page.row(cells[index], columns, style, "yellow" if status == "ok" else "")


def _message(row: Row) -> str:
    """Return the row's message, unless it holds only the sentences that go with its marks."""
    sentences = row["message"].count(". ") + 1
    marked = row["status"] == "ok" and sentences <= row["emulated"] + row["weak_check"]
    return "" if marked else row["message"]


def _cells(row: Row, footnotes: dict[str, str]) -> tuple[str, ...]:
    return (
        wording.backend_label(row),
        row["precision"],
        row["status"],
        wording.error_text(row["error"]),
        wording.latency_text(row),
        wording.speedup_text(row),
        wording.interval_text(row),
        " ".join([*wording.marks(row), footnotes.get(_message(row), "")]).strip(),
    )


def _add_notes(page: Page, rows: Sequence[Row], footnotes: dict[str, str]) -> None:
    used = {word for row in rows for word in (row["status"], *wording.marks(row))} - {"ok"}
    meanings = {word: text for word, text in (STATUSES | wording.MARKS).items() if word in used}
    for notes in (meanings, {number: message for message, number in footnotes.items()}):
        if notes:
            page.line()
            width = max(map(len, notes))
            for head, text in notes.items():
                page.hanging(f"{head:<{width}}  ", text)


def _add_recommendations(page: Page, found: list[Recommendation]) -> None:
    page.line()
    page.line("Fastest ok choice", "bold")
    cells = [_recommendation_cells(pick) for pick in found]
    columns = Columns(cells, right=(2,), widest=_WIDEST_TITLE)
    for pick, row in zip(found, cells, strict=True):
        page.row(row, columns, "" if pick.row else "red")
        if pick.row and pick.caveats:
            page.hanging("    ", pick.caveats_text, "yellow")


def _recommendation_cells(pick: Recommendation) -> tuple[str, ...]:
    if not (row := pick.row):
        return (pick.title, "none", "", pick.caveats_text)
    speed = wording.speedup_text(row) or f"{wording.latency_text(row)} ms"
    error = wording.error_text(row["error"])
    return (pick.title, wording.choice_label(row), speed, error and f"error {error}")
