"""The dashboard's latest sweep: its progress, its rows so far, and how it ended."""

import address
import pandas as pd
import run_status
import streamlit as st

from toolkit.analysis import wording
from toolkit.analysis.groups import complete
from toolkit.analysis.wording import counted, visible
from toolkit.errors import UsageError
from toolkit.jobs.sweeps import Sweep

_ROW_PX, _HEADER_PX, _MOST_VISIBLE = 30, 37, 8.5
_MOST_ROWS = 200


def show(sweep: Sweep) -> None:
    with st.container(border=True, key="sweep"):
        if sweep.active:
            run_status.follow(sweep, "trials", lambda: _table(_rows(sweep)))
            return
        run_status.failure(sweep, "The sweep")
        rows = _rows(sweep)
        kept = f"Kept {counted(len(rows), 'finished row')}." if len(rows) else "No trial finished."
        if sweep.state == "finished":
            news = f"The sweep finished: {wording.tally(rows['status']) or 'no rows'}."
            (st.success if (rows["status"] == "ok").any() else st.warning)(news)
        elif sweep.state == "cancelled":
            st.info(f"The sweep was cancelled. {kept}")
        elif len(rows):
            st.text(kept)
        if len(rows):
            _table(rows)
            _link("", "See its trade-offs", sweep)


def _rows(sweep: Sweep) -> pd.DataFrame:
    try:
        return complete(sweep.rows())
    except UsageError as error:
        run_status.complain("Its rows cannot be read.", str(error))
        return complete(pd.DataFrame())


def _link(path: str, label: str, sweep: Sweep) -> None:
    """Without the other filters, which could hide the new rows."""
    st.page_link(
        address.script(path),
        label=label,
        icon=":material/arrow_forward:",
        query_params={"run": sweep.run_id},
    )


def _table(rows: pd.DataFrame) -> None:
    if rows.empty:
        return
    records = [
        {
            "case": visible(row["case"]),
            "backend": wording.backend_label(row),
            "precision": row["precision"],
            "status": row["status"],
            "error": wording.error_text(row["error"]),
            "speed-up": wording.speedup_text(row),
            "95% interval": wording.interval_text(row),
            "marks": ", ".join(wording.marks(row)),
            "message": visible(row["message"]),
        }
        for row in rows[::-1][:_MOST_ROWS].to_dict("records")
    ]
    height = _HEADER_PX + round(_ROW_PX * min(len(records), _MOST_VISIBLE))
    st.dataframe(pd.DataFrame(records), hide_index=True, row_height=_ROW_PX, height=height)
    if len(rows) > _MOST_ROWS:
        st.caption(f"The newest {_MOST_ROWS} of {len(rows)} rows.")
