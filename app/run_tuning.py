"""The dashboard's latest tuning: its frontier so far, its choice, and the bundle."""

import functools

import address
import charts
import pandas as pd
import run_results
import run_status
import streamlit as st
from source import Source

from toolkit import plots
from toolkit.analysis.selection import COLUMNS, KEY, Results
from toolkit.analysis.wording import counted
from toolkit.base.texts import visible, visible_lines
from toolkit.jobs.request import TUNING_DEFAULTS
from toolkit.jobs.tunings import Choice, Tuning, zipped
from toolkit.store.database import revision


def show(tuning: Tuning, local: bool) -> None:
    def news() -> object:
        return tuning.state, tuning.progress, revision(tuning.store)

    # Read before the rows, so that whatever happens meanwhile draws the page again.
    seen, state = news(), tuning.state
    with st.container(border=True, key="sweep"):
        rows = run_results.stored_rows(tuning)
        kept = f"Kept {counted(len(rows), 'finished row')}." if len(rows) else ""
        if state == "finished" and tuning.result:
            _choice(tuning.result, local)
            rows = _all_tried(tuning, tuning.result)
        elif state == "cancelled":
            st.info(f"The tuning was cancelled. {kept}")
        elif state in ("refused", "died"):
            run_status.failure(tuning, "The tuning", kept)
        else:
            run_status.watch(news, seen)
            run_status.progress_bar(tuning, tuning.progress)
            _finish_button(tuning)
        if len(rows):
            _frontier(tuning, rows)
            run_results.table(tuning, Results(rows).select({}))


def _finish_button(tuning: Tuning) -> None:
    with st.container(horizontal=True, vertical_alignment="center"):
        st.button(
            "Finishing..." if tuning.interrupted else "Finish with the best so far",
            on_click=tuning.interrupt,
            disabled=tuning.interrupted or tuning.state != "running" or not tuning.progress.done,
        )
        st.caption(
            "These figures are not confirmed yet, and leave out what an earlier tuning measured.",
            width="stretch",
        )


def _all_tried(tuning: Tuning, choice: Choice) -> pd.DataFrame:
    keys, store = pd.DataFrame(choice.tried, columns=KEY), Source((tuning.store,))
    runs = [store.read(columns=COLUMNS, run_id=run) for run in keys["run_id"].unique()]
    return pd.concat(runs).merge(keys.drop_duplicates())


def _choice(choice: Choice, local: bool) -> None:
    run_id, trial_key = choice.trial
    if choice.bundle:
        st.success("The tuning finished, and saved its choice as a bundle.")
    elif choice.met:
        st.info("The tuning finished, without a bundle.")
    else:
        st.warning("The tuning finished, and no choice is confirmed to meet the budget.")
    with st.container(key="verdict"):
        st.text(visible_lines(choice.message))
    if choice.problem:
        run_status.complain("The bundle was not saved.", choice.problem)
    # A bundle holds the model's weights and some of its data, which the store does not.
    bundle = choice.bundle if local and choice.bundle and choice.bundle.is_dir() else None
    with st.container(horizontal=True, vertical_alignment="center"):
        if bundle:
            st.download_button(
                "Download the bundle",
                functools.partial(zipped, bundle),
                f"opgauge-bundle-{bundle.name}.zip",
                "application/zip",
                on_click="ignore",
                type="primary",
                icon=":material/download:",
            )
        st.page_link(
            address.script("trial"),
            label="Open its trial",
            icon=":material/arrow_forward:",
            query_params={"run": run_id, "trial": trial_key, "of": run_id},
        )
    if bundle:
        st.text(visible(f"It is saved in {bundle}. Unpack the zip where it will run, and then:"))
        st.code("opgauge verify bundle", language="bash")
    elif choice.met and not local:
        st.caption("A bundle can be downloaded only from a dashboard at localhost.")


def _frontier(tuning: Tuning, rows: pd.DataFrame) -> None:
    budget = (TUNING_DEFAULTS | tuning.request.settings)["budget"]
    metric = "score_drop" if rows["score_drop"].notna().any() else "error"
    charts.show(plots.tradeoff(rows, budget, metric), "tuning")
