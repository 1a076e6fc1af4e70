"""The Compare page shows what changed between two runs, trial by trial."""

from typing import Any

import address
import charts
import result_tables
import sidebar
import streamlit as st

from toolkit import plots
from toolkit.analysis import old_keys
from toolkit.analysis.comparison import compared
from toolkit.analysis.comparison_wording import regression_text, summary
from toolkit.analysis.wording import records
from toolkit.base.rows import SWEEP_TOOLS

_TRIALS_ON_A_PAGE, _NAMED_REGRESSIONS = 30, 3

view = sidebar.view(*old_keys.COLUMNS)
results = view.results
# The two runs are this page's own filter.
rows = results.rows[results.matching(view.filters | {"run_id": []})]
if rows.empty:
    view.nothing_matches()
present = set(rows["run_id"].unique())
sweeps = set(rows.loc[rows["tool"].isin(SWEEP_TOOLS), "run_id"].unique())
# Sweeps come first, as a run of explain repeats a single trial and does not time it.
runs = sorted((run for run in results.runs if run in present), key=lambda run: run not in sweeps)
runs = runs[: sidebar.MOST_OPTIONS]
if len(runs) < 2:
    st.info(
        "A comparison needs two runs, and there is one under these filters. Repeat a sweep after "
        "your change, or bring another store's runs here with `opgauge import FILE`."
    )
    address.link("run", "Start a sweep")
    st.stop()

left, right = st.columns(2)
style: dict[str, Any] = {"resets": ["page"], "format_func": results.runs.get}
with right:
    wanted = next((run for run in view.filters["run_id"] if run in runs), None)
    new_run = address.select_one(st.selectbox, "New run", "new", runs, wanted, **style)
new = rows[rows["run_id"] == new_run]
alike = old_keys.runs_sharing_a_trial(rows, new)
place = runs.index(new_run)
others = sorted([*runs[place + 1 :], *runs[:place]], key=lambda run: run not in sweeps)
with left:
    nearest = next((run for run in others if run in alike), None)
    old_run = address.select_one(st.selectbox, "Old run", "old", others, nearest, **style)
if old_run not in alike:
    st.info(
        "These runs share no trial. Pick two sweeps of the same cases, or repeat one. An edited "
        "case is recognised by its file's path, or by its name."
    )
    address.link("run", "Start a sweep")
    st.stop()

changes = view.source.changes(old_run, new_run, view.filters)
headline, *lines = summary(changes)
# The headline holds only counts, so Markdown finds nothing in it.
(st.error if changes["regression"].any() else st.info)(headline)
for regression in records(changes[changes["regression"]].head(_NAMED_REGRESSIONS)):
    st.text(regression_text(regression))
with st.container(key="summary"):
    st.text("\n".join(lines))

ordered = changes.assign(unpaired=~compared(changes))
ordered = ordered.sort_values(["regression", "unpaired"], ascending=[False, True], kind="stable")
shown = ordered[address.page_of(len(ordered), _TRIALS_ON_A_PAGE)]
charts.show(plots.comparison(shown), "comparison")
result_tables.changes(shown)
result_tables.downloads("comparison", changes.copy)
