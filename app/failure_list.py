"""Lists the trials that are not ok beside the chart, which cannot draw most of them."""

import html

import address
import browser
import pandas as pd
import streamlit as st

from toolkit.analysis.groups import TITLE
from toolkit.analysis.selection import Selection
from toolkit.analysis.wording import Row, choice_label, counted, records, tally
from toolkit.base.texts import visible
from toolkit.plots.encoding import status_colour
from toolkit.plots.points import by

TITLES = {"failed": "Failed", "ill-conditioned": "Ill-conditioned", "not-run": "Cannot run here"}
# No backend is to blame for these. Any other status but `ok` is a failure.
_STATUSES = {
    "ill-conditioned": ["ill_conditioned"],
    "not-run": ["built", "unsupported", "unavailable"],
}
_MOST_LISTED, _SHORT_TEXT = 40, 160


def kinds(selection: Selection) -> dict[str, str]:
    """Return the `TITLES` that are worth a table. A link's own is kept, even if it is empty."""
    rare = "ill-conditioned"
    needed = st.query_params.get("table") == rare or len(_of_kind(selection, rare))
    return {kind: title for kind, title in TITLES.items() if kind != rare or needed}


def trials(selection: Selection, kind: str) -> pd.DataFrame:
    """Return the rows under one of the `TITLES`, case by case."""
    return selection.rows.loc[_of_kind(selection, kind).index]


def show(selection: Selection, groups: list[int], height: int | None) -> None:
    """List the failures, the charted `groups` first. Fold away their trials that did not fail."""
    failed, parts = _of_kind(selection, "failed"), []
    here = failed["group"].isin(groups)
    if len(failed):
        parts.append(f"<b>{TITLES['failed']}: {counted(len(failed), 'trial')}</b>")
    else:
        parts.append("<b>No trial failed</b>")
    folded = []
    for kind in _STATUSES:
        if len(rows := _of_kind(selection, kind)):
            entries = _entries(selection, rows, rows.index[rows["group"].isin(groups)], kind)
            title = f"{TITLES[kind]}: {counted(len(rows), 'trial')}"
            folded.append(f'<details class="{kind}"><summary>{title}</summary>{entries}</details>')
    order = failed.index[here].append(failed.index[~here])
    parts.append(f'<div class="failed">{_entries(selection, failed, order, "failed")}</div>')
    style = f"max-height: {height or 320}px"
    with st.container(key="failures"):
        st.html(f'<div class="panel" style="{style}">{"".join(parts + folded)}</div>')


def _of_kind(selection: Selection, kind: str) -> pd.DataFrame:
    rows = selection.rows[["status", "group"]]
    if kind in _STATUSES:
        keep = rows["status"].isin(_STATUSES[kind])
    else:
        keep = ~rows["status"].isin(["ok", *(name for own in _STATUSES.values() for name in own)])
    return rows[keep].sort_values("group", kind="stable")


def _entries(selection: Selection, rows: pd.DataFrame, order: pd.Index, kind: str) -> str:
    order, parts = order[:_MOST_LISTED], []
    if len(order):
        listed = records(selection.titled(selection.rows.loc[order], sort=False))
        parts += [_entry(alike) for alike in by(listed, "status", "message").values()]
    if len(order) < len(rows):
        rest = _text(tally(rows["status"].drop(order)))
        parts.append(f'<p class="rest">The table {TITLES[kind]} also has {rest}.</p>')
    return "".join(parts)


def _entry(rows: list[Row]) -> str:
    """Return the HTML for trials that share a status and a message."""
    status, message = rows[0]["status"], rows[0]["message"]
    cases = (
        f"<div>{_text(title)}: {', '.join(map(_link, own))}</div>"
        for title, own in by(rows, TITLE).items()
    )
    said = f"<p>{_text(message)}</p>"
    if len(message) > _SHORT_TEXT:
        start = f"<span>{_text(message[:_SHORT_TEXT])}... <u>more</u></span>"
        said = f'<details class="more"><summary>{start}</summary>{said}</details>'
    return (
        f'<div class="entry" style="border-color: {status_colour(status)}">'
        f"<b>{_text(status)}</b>{''.join(cases)}{said}</div>"
    )


def _link(row: Row) -> str:
    return browser.anchor(address.trial_url(row["run_id"], row["trial_key"]), choice_label(row))


def _text(text: str) -> str:
    return html.escape(visible(text))
