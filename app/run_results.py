"""The dashboard's latest sweep: its progress, its rows so far, and how it ended."""

import address
import pandas as pd
import result_tables
import run_status
import streamlit as st
from source import Source

from toolkit.analysis.selection import COLUMNS, Results
from toolkit.analysis.wording import counted, tally
from toolkit.base.errors import UsageError
from toolkit.base.rows import FAILURES
from toolkit.jobs.sweeps import Sweep


def show(sweep: Sweep) -> None:
    # Read before the rows, so that a sweep is never said to be over beside too few of them.
    state, done = sweep.state, sweep.progress.done
    with st.container(border=True, key="sweep"):
        rows = _rows(sweep)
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
            run_status.follow(sweep, "trials", shown=done)
        if len(rows):
            selection = Results(rows).select({})
            newest_first = selection.rows.sort_values("created_at", ascending=False)
            result_tables.trials(Source((sweep.store,)), selection, newest_first, "sweep")
            # Without the other filters, which could hide the new rows.
            st.page_link(
                address.script(""),
                label="See its trade-offs",
                icon=":material/arrow_forward:",
                query_params={"run": sweep.run_id},
            )


def _rows(sweep: Sweep) -> pd.DataFrame:
    try:
        # Until its first trial starts, the sweep has not made or checked the store.
        if sweep.progress.total:
            return Source((sweep.store,)).read(columns=COLUMNS, run_id=sweep.run_id)
    except UsageError as error:
        run_status.complain("Its rows cannot be read.", str(error))
    return pd.DataFrame(columns=list(COLUMNS))
