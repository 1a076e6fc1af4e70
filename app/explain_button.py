"""The Trial page's button that finds which module is to blame."""

import run_status
import source
import streamlit as st

from toolkit.analysis.wording import Row
from toolkit.base.errors import UsageError
from toolkit.base.texts import visible
from toolkit.jobs import explanations
from toolkit.jobs.explanations import EXPLANATIONS


def explain_button(row: Row) -> None:
    """The page is drawn again when the job ends, and then finds its `blame` records."""
    job = EXPLANATIONS.job
    if job and (job.run_id, job.trial_key) == (row["run_id"], row["trial_key"]):
        if job.active:
            run_status.follow(job)
            return
        run_status.failure(job, "The explanation")
        if job.state == "cancelled":
            st.info("The explanation was cancelled.")
        elif job.state == "finished":
            st.warning("The trial gave another result this time, so this row is not explained.")
            with st.expander("What opgauge explain printed"):
                lines = job.result.splitlines()
                st.code("\n".join(map(visible, lines)), language=None)
    store, local = source.store_path(), run_status.visitor_is_local()
    try:
        explanations.require_explainable(row, local=local)
        code = explanations.case_source(row)
    except UsageError as error:
        st.text(visible(str(error)))
        return
    if store.suffix == ".parquet":
        st.info("An export takes no new rows. Run `opgauge import` on it, and open that store.")
        return
    st.code(visible(explanations.command(row, store)), language="bash", wrap_lines=True)
    if code is not None:
        with st.expander("This runs the code of the case file. Read it first if it is not yours."):
            st.code(code, language="python")
    hint = "Another trial is being explained." if EXPLANATIONS.busy else "Runs the command above."
    if st.button(
        "Explain this trial", icon=":material/search:", disabled=EXPLANATIONS.busy, help=hint
    ):
        try:
            explanations.start_explanation(row, store, local=local)
        except UsageError as error:
            run_status.complain("The explanation was not started.", str(error))
        else:
            st.rerun()
