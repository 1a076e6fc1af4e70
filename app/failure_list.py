"""Lists the trials that are not ok beside the chart, which cannot draw most of them."""

import html

import address
import streamlit as st

from toolkit.analysis.groups import TITLE
from toolkit.analysis.selection import Selection
from toolkit.analysis.wording import Row, choice_label, counted, records, tally
from toolkit.base.rows import FAILURES
from toolkit.base.texts import visible
from toolkit.plots.encoding import status_colour
from toolkit.plots.points import by

_MOST_LISTED, _LONGEST_TEXT = 60, 200


def show(selection: Selection, groups: list[int], height: int) -> None:
    """List those of the charted `groups`, and the failures of all other cases."""
    rows = selection.not_ok()
    here, failed = rows["group"].isin(groups), rows["status"].isin(FAILURES)
    order = [*rows.index[here & failed], *rows.index[~here & failed][:_MOST_LISTED]]
    order = [*order[:_MOST_LISTED], *rows.index[here & ~failed][:_MOST_LISTED]]
    listed = records(selection.titled(rows.loc[order], sort=False))
    with st.container(border=True, height=height, key="failures", gap="xsmall"):
        st.markdown(f"**Not ok: {counted(len(rows), 'trial')}**")
        if rows.empty:
            st.caption("Every trial under these filters is ok.")
            return
        if listed:
            st.html("".join(_entry(alike) for alike in by(listed, "status", "message").values()))
        if len(listed) < len(rows):
            with st.container(key="unlisted"):
                st.text(
                    f"Not listed here: {tally(rows['status'].drop(order))}. See the tab Not ok."
                )


def _entry(rows: list[Row]) -> str:
    """Return the HTML for trials that share a status and a message."""
    status, message = rows[0]["status"], rows[0]["message"]
    cases = (
        f"<div>{_text(title)}: {', '.join(map(_link, own))}</div>"
        for title, own in by(rows, TITLE).items()
    )
    return (
        f'<div class="entry" style="border-color: {status_colour(status)}">'
        f"<b>{_text(status)}</b><p>{_text(message)}</p>{''.join(cases)}</div>"
    )


def _link(row: Row) -> str:
    url = address.trial_url(row["run_id"], row["trial_key"])
    return f'<a href="{html.escape(url)}">{_text(choice_label(row))}</a>'


def _text(text: str) -> str:
    return html.escape(visible(text[:_LONGEST_TEXT] + "..." * (len(text) > _LONGEST_TEXT)))
