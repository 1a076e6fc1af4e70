"""Run: describe a sweep or a tuning, start it in the background, and watch it."""

import run_draft
import run_form
import run_results
import run_status
import run_tuning
import source
import streamlit as st
from run_entries import Form

from toolkit.analysis.wording import counted
from toolkit.base.errors import UsageError
from toolkit.base.texts import visible
from toolkit.jobs.capabilities import Capabilities, capabilities
from toolkit.jobs.request import Request, count_cases
from toolkit.jobs.sweeps import QUICK, SWEEPS, start_sweep
from toolkit.jobs.tunings import Tuning

store, local = source.store_path(), run_status.visitor_is_local()
arrived = "start" not in st.session_state  # Leaving the page forgets the button.
run_draft.restore()


def start(request: Request) -> None:
    try:
        start_sweep(request, store, local=local)
    except UsageError as error:
        with notice:
            run_status.complain("It was not started.", str(error))
    else:
        st.rerun()


def summary(form: Form, known: Capabilities) -> tuple[str, bool]:
    """The trial count, or what stands in its way, and whether the sweep can start."""
    if form.problems:
        return "Mend the entry marked below to start.", False
    cases = count_cases(form.targets, known)
    if form.tunes:
        if cases == 1 == len(form.targets):
            return "It tries the backends and precisions that this machine has.", True
        return f"Choose one case to tune{f', not {cases}' * (cases > 1)}.", False
    counts = {
        "case": cases,
        "backend": len(form.backends),
        "precision": len(form.precisions),
    }
    if missing := [f"a {noun}" for noun, count in counts.items() if not count]:
        return f"Choose {' and '.join(missing)} to start.", False
    trials = counted(counts["case"] * counts["backend"] * counts["precision"], "trial")
    factors = " \N{MULTIPLICATION SIGN} ".join(counted(n, noun) for noun, n in counts.items())
    left_out = f", without {counted(form.left_out, 'illegal combination')}" * bool(form.left_out)
    return f"**{trials}**: {factors}{left_out}", True


with st.container():
    if isinstance(job := SWEEPS.job, Tuning):
        run_tuning.show(job, local)
    elif job:
        run_results.show(job)
bar = st.container(horizontal=True, vertical_alignment="center")
notice = st.container()
starter, count = bar.container(width="content"), bar.container(width="stretch")
if bar.button(
    "Run the quick suite",
    disabled=SWEEPS.busy,
    help="A small case of each family, under the backends and precisions that this machine runs.",
):
    start(QUICK)

try:
    with st.spinner("Finding out what this machine can run..."):
        known = capabilities()
except UsageError as error:
    run_status.complain("The form cannot be shown.", str(error))
    st.stop()

form = run_form.show(known, local)
run_draft.save(arrived)
with count, st.spinner("Checking the values..."):
    form.drop_illegal()
text, ready = summary(form, known)
request = Request(
    tuple(form.targets), tuple(form.backends), tuple(form.precisions), form.settings, form.tunes
)
count.markdown(text)
if ready:
    with st.expander("The same in a terminal"):
        st.code(visible(request.command(store)), language="bash", wrap_lines=True)
go = starter.button(
    "Start",
    key="start",
    type="primary",
    icon=":material/play_arrow:",
    disabled=SWEEPS.busy or not ready,
)
if go and ready:
    start(request)
