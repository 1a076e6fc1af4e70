"""Lays out what `tune` tried, and then its choice."""

from toolkit.analysis import score_wording, wording
from toolkit.analysis.groups import complete
from toolkit.analysis.wording import Row
from toolkit.cli.page import Columns, Page
from toolkit.tuning import Tuned

_HEADER = ("backend", "precision", "status", "ms", "speed-up", "error", "drop", "notes")
_NUMBERS = (3, 4, 5, 6)


def tuning_report(tuned: Tuned) -> str:
    page, rows = Page(), wording.records(complete(tuned.rows))
    for line in wording.conditions(tuned.rows):
        page.line(line)
    header = _HEADER if tuned.rows["score_drop"].notna().any() else (*_HEADER[:-2], "", _HEADER[-1])
    columns = Columns([header, *map(_cells, rows)], _NUMBERS)
    page.row(header, columns, "dim")
    for case in dict.fromkeys(row["case"] for row in rows):
        own = [row for row in rows if row["case"] == case]
        scorers = (score_wording.scorer_text(row) for row in own if score_wording.is_scored(row))
        page.line(": ".join([case, *list(scorers)[:1]]), "bold")
        for row in own:
            page.row(_cells(row), columns)
    page.line()
    for line in tuned.message.splitlines():
        page.line(line)
    return page.text()


def _cells(row: Row) -> tuple[str, ...]:
    return (
        wording.backend_label(row),
        row["precision"].replace(":calibrator=", " "),
        row["status"],
        wording.latency_text(row),
        wording.speedup_text(row),
        wording.error_text(row["error"]),
        score_wording.drop_text(row),
        ", ".join(wording.marks(row)),
    )
