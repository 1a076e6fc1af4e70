"""A background job on a page: its progress while it runs, and how it ended."""

import streamlit as st

from toolkit.base.texts import visible
from toolkit.jobs.access import is_local
from toolkit.jobs.job import Job

_LOG_LINES = 12


def visitor_is_local() -> bool:
    return is_local(st.get_option("server.address"), st.context.headers)


def complain(heading: str, text: str) -> None:
    """The text may be a user's, and an error box would read Markdown in it."""
    st.error(heading, icon=":material/error:")
    st.text(visible(text))


# Only this part is redrawn meanwhile: redrawing a whole page would disturb the timings.
@st.fragment(run_every=1)
def follow(job: Job, steps: str = "", shown: int | None = None) -> None:
    """The whole page is drawn again at the end, and when more steps are done than `shown`."""
    if not job.active or shown not in (None, job.progress.done):
        st.rerun()
    progress = job.progress
    text = "Starting..."
    if job.state == "cancelling":
        text = "Cancelling..."
    elif progress.total:
        counted = f"{progress.done} of {progress.total} {steps}"
        text = f"{counted if steps else f'{progress.done / progress.total:.0%}'} done"
        if (seconds := progress.seconds_left) is not None:
            left = f"{seconds / 60:.0f} min" if seconds > 90 else f"{seconds:.0f} s"
            text += f", about {left} left"
        text += progress.label and f". Now: {progress.label}"
    with st.container(horizontal=True, vertical_alignment="center"):
        st.text(visible(text), width="stretch")
        st.button(
            "Cancel", icon=":material/stop:", on_click=job.cancel, disabled=job.state != "running"
        )
    st.progress(progress.done / (progress.total or 1))


def failure(job: Job, subject: str, remark: str = "") -> None:
    """Say why a job was refused or died, if it was or did."""
    if job.state == "refused":
        complain(
            f"{subject} {'stopped' if job.progress.done else 'cannot run'}. {remark}", job.problem
        )
    elif job.state == "died":
        complain(f"{subject} died. {remark}", job.problem)
        if job.log:
            st.code("\n".join(map(visible, job.log[-_LOG_LINES:])), language=None, wrap_lines=True)
