"""The dashboard's latest sweep: its progress, its rows so far, and how it ended."""

import address
import pandas as pd
import result_tables
import run_status
import streamlit as st
from source import Source

from toolkit.analysis.selection import COLUMNS, Results, Selection
from toolkit.analysis.wording import choice_label, counted, records, tally
from toolkit.base.errors import UsageError
from toolkit.base.rows import FAILURES
from toolkit.base.texts import visible, visible_lines
from toolkit.jobs.sweeps import Sweep
from toolkit.jobs.tunings import Tuning

_MOST_MESSAGES = 20


def show(sweep: Sweep) -> None:
    # Read before the rows, so that a sweep is never said to be over beside too few of them.
    state, progress = sweep.state, sweep.progress
    with st.container(border=True, key="sweep"):
        rows = stored_rows(sweep)
        kept = f"Kept {counted(len(rows), 'finished row')}." if len(rows) else "No trial finished."
        if state == "finished":
            news = f"The sweep finished: {tally(rows['status']) or 'no rows'}."
            healthy = (rows["status"] == "ok").any() and not rows["status"].isin(FAILURES).any()
            (st.success if healthy else st.warning)(news)
        elif state == "cancelled":
            st.info(f"The sweep was cancelled. {kept}")
        elif state in ("refused", "died"):
            run_status.failure(sweep, "The sweep", kept if len(rows) else "")
        else:
            run_status.watch(lambda: (sweep.state, sweep.progress), (state, progress))
            run_status.progress_bar(sweep, progress, "trials")
        if len(rows):
            selection = Results(rows).select({})
            table(sweep, selection)
            _links(sweep, rows)


def stored_rows(sweep: Sweep | Tuning) -> pd.DataFrame:
    try:
        # Until its first trial starts, the sweep has not made or checked the store.
        if sweep.progress.total and sweep.store.exists():
            return Source((sweep.store,)).read(columns=COLUMNS, run_id=sweep.run_id)
    except UsageError as error:
        run_status.complain("Its rows cannot be read.", str(error))
    return pd.DataFrame(columns=list(COLUMNS))


def table(sweep: Sweep | Tuning, selection: Selection) -> None:
    newest_first = selection.rows.sort_values("created_at", ascending=False)
    result_tables.trials(Source((sweep.store,)), selection, newest_first, "sweep")
    _messages(selection)


def _messages(selection: Selection) -> None:
    """A table cuts its cells off, so this gives the whole of why each trial is not ok."""
    if (rows := selection.rows[selection.rows["status"] != "ok"]).empty:
        return
    rows = rows.sort_values("status", key=lambda status: ~status.isin(FAILURES), kind="stable")
    failed = bool(rows["status"].isin(FAILURES).any())
    with st.expander("Why trials are not ok", expanded=failed):
        for row in records(rows.head(_MOST_MESSAGES)):
            title = visible(f"{row['case']}, {choice_label(row)}: {row['status']}")
            st.text(f"{title}\n{visible_lines(row['message'])}")
        if len(rows) > _MOST_MESSAGES:
            st.caption(f"Open a trial for the other {len(rows) - _MOST_MESSAGES}.")


def _links(sweep: Sweep, rows: pd.DataFrame) -> None:
    # Without the other filters, which could hide the new rows.
    own, icon = {"run": sweep.run_id}, ":material/arrow_forward:"
    with st.container(horizontal=True):
        st.page_link(address.script(""), label="See its trade-offs", icon=icon, query_params=own)
        if key := _most_drifted(sweep, rows):
            st.page_link(
                address.script("trial"),
                label="See the drift in training",
                icon=icon,
                query_params=own | {"trial": key, "of": sweep.run_id},
            )


def _most_drifted(sweep: Sweep, rows: pd.DataFrame) -> str:
    """Return the key of the trained trial with the largest error, if any has recorded steps."""
    if not (rows["mode"] == "train").any():
        return ""
    steps = Source((sweep.store,)).read("steps", ["trial_key"], run_id=sweep.run_id)
    trained = rows[rows["trial_key"].isin(steps["trial_key"])].sort_values("error")
    return str(trained["trial_key"].iloc[-1]) if len(trained) else ""
