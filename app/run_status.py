"""A background job on a page: its progress while it runs, and how it ended."""

from collections.abc import Callable

import address
import streamlit as st

from toolkit.base.texts import visible, visible_lines
from toolkit.jobs.access import is_local
from toolkit.jobs.job import Job, Progress

_LOG_LINES = 12


def visitor_is_local() -> bool:
    return is_local(st.get_option("server.address"), st.context.headers)


def complain(heading: str, text: str) -> None:
    """The text may be a user's, and an error box would read Markdown in it."""
    st.error(heading, icon=":material/error:")
    st.text(visible_lines(text))


def watch(news: Callable[[], object], seen: object) -> None:
    """Draw the page again once `news()` differs from `seen`, and not before, to spare the timings.

    A timer's run can reach a browser that has just cleared the page's elements, and drawing
    inside one that is gone blanks the tab. So it draws nothing, in a place that every page has.
    """
    with st.session_state.get(address.UNSEEN) or st.container():
        _poll(news, seen, [])


@st.fragment(run_every=1)
def _poll(news: Callable[[], object], seen: object, calls: list[None]) -> None:
    # The first call is part of drawing the page, which a quick job could restart without end.
    if calls and news() != seen:
        st.rerun()
    calls[:] = [None]


def follow(job: Job) -> None:
    """Show a job that only knows its share done. The page is drawn again at each tenth."""

    def news() -> object:
        return job.state, int(10 * job.progress.share)

    seen = news()
    if not job.active:  # It has ended since the page asked, so no more news will come.
        st.rerun()
    watch(news, seen)
    progress_bar(job, Progress(job.progress.done, job.progress.total))


def progress_bar(job: Job, progress: Progress, steps: str = "") -> None:
    """`steps` names what the job counts, if that means anything to a reader."""
    text = "Starting..."
    if job.state == "cancelling":
        text = "Cancelling..."
    elif progress.total:
        counted = f"{progress.done} of {progress.total} {steps}"
        text = f"{counted if steps else f'{progress.share:.0%}'} done"
        if steps and (seconds := progress.seconds_left) is not None:
            left = f"{seconds / 60:.0f} min" if seconds > 90 else f"{seconds:.0f} s"
            text += f", about {left} left"
        text += progress.label and f". Now: {progress.label}"
    with st.container(horizontal=True, vertical_alignment="center"):
        st.text(visible(text), width="stretch")
        st.button(
            "Cancel", icon=":material/stop:", on_click=job.cancel, disabled=job.state != "running"
        )
    st.progress(progress.share)


def failure(job: Job, subject: str, remark: str = "") -> None:
    """Say why a job was refused or died, if it was or did."""
    if job.state == "refused":
        complain(
            f"{subject} {'stopped' if job.progress.done else 'cannot run'}. {remark}", job.problem
        )
    elif job.state == "died":
        complain(f"{subject} died. {remark}", job.problem)
        if job.log:
            st.caption("Its last output")
            st.code("\n".join(map(visible, job.log[-_LOG_LINES:])), language=None, wrap_lines=True)
