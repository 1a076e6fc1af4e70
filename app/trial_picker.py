"""Chooses the trial that the Trial page shows."""

import address
import pandas as pd
import streamlit as st
from sidebar import MOST_OPTIONS, View

from toolkit.analysis.groups import CONDITIONS, complete, newest
from toolkit.analysis.selection import when
from toolkit.analysis.wording import Row, choice_label, records
from toolkit.base.rows import FAILURES
from toolkit.base.texts import visible


def pick(view: View) -> Row:
    """Return the whole row that the URL names, whatever the filters, or else a default one."""
    rows, keep = view.results.rows, view.results.matching(view.filters)
    key, run = st.query_params.get("trial"), st.query_params.get("of")
    named = rows[(rows["trial_key"] == key) & ((rows["run_id"] == run) | (run is None))]
    if run and not key:
        address.report_unread("of", run, "it needs a trial too.")
    if key and named.empty:
        st.warning("These results do not hold the trial that the link names. Pick another.")
    if named.empty and not keep.any():
        view.nothing_matches()
    if named.empty and key:
        chosen = None
    elif named.empty:
        chosen = _default_trial(view.results.select(view.filters).rows)
    else:
        chosen = newest(named).index[-1]
        keep[chosen] = True
    _controls(rows[keep], chosen)
    if chosen is None:
        st.stop()
    where = {name: str(rows.loc[chosen, name]) for name in ("run_id", "trial_key")}
    return records(complete(view.source.read(**where)))[-1]


def _default_trial(rows: pd.DataFrame) -> int:
    """Return the index of the first failure, or else of the first case's fastest trial."""
    order = rows.assign(passed=~rows["status"].isin(FAILURES), slowness=-rows["speedup"])
    keys = ["passed", "group", "slowness"]
    return int(order[keys].sort_values(keys).index[0])


def _controls(rows: pd.DataFrame, chosen: int | None) -> None:
    case = None if chosen is None else str(rows.loc[chosen, "case"])
    cases = rows["case"].unique()[-MOST_OPTIONS:].tolist()
    own = rows[rows["case"] == case]
    own = own[(own.index == chosen) | own.index.isin(own.index[-MOST_OPTIONS:])]
    varied = [name for name in (*CONDITIONS, "seed") if own[name].nunique() > 1]
    # New rows change a row's place and its label, so only its keys identify it.
    labels = {(row["run_id"], row["trial_key"]): _label(row, varied) for row in records(own)}
    trial = None if chosen is None else (rows["run_id"][chosen], rows["trial_key"][chosen])

    def go_to_trial() -> None:
        # The browser sends back the label that it last saw, which may be no option any more.
        if (picked := st.session_state["picked_trial"]) in labels:
            st.query_params.update(trial=picked[1], of=picked[0])

    def go_to_case() -> None:
        if len(trials := rows[rows["case"] == st.session_state["picked_case"]]):
            place = _default_trial(newest(trials))
            st.query_params.update(trial=rows["trial_key"][place], of=rows["run_id"][place])

    address.sync_widget("picked_case", case)
    address.sync_widget("picked_trial", trial, trial and labels[trial])
    left, right = st.columns([2, 3])
    left.selectbox(
        "Case",
        cases + [case] * (case is not None and case not in cases),
        format_func=visible,
        key="picked_case",
        on_change=go_to_case,
    )
    right.selectbox(
        "Trial",
        list(labels),
        format_func=lambda picked: labels.get(picked, ""),
        key="picked_trial",
        on_change=go_to_trial,
    )


def _label(row: Row, varied: list[str]) -> str:
    conditions = [f"{name} {row[name]}" for name in varied]
    words = [choice_label(row), row["status"], *conditions, when(row["created_at"])]
    return visible(f"{', '.join(words)} ({row['run_id']}, {row['trial_key'][:6]})")
