"""The filters and the error budget."""

from pathlib import Path

import pandas as pd
import streamlit as st

from toolkit.analysis.wording import counted, visible

_FILTERS = ("case", "backend", "precision", "mode", "distribution", "machine", "threads")
_ALWAYS_SHOWN = ("case", "backend", "precision", "mode")
_BUDGETS = [None, *(10.0**-power for power in range(1, 8))]


def choose(trials: pd.DataFrame, store: Path) -> tuple[pd.DataFrame, float | None]:
    """The trials that pass the filters, and the error budget."""
    with st.sidebar:
        runs = _run_labels(trials)
        keep = pd.Series(True, index=trials.index)
        if picked := st.multiselect(
            "Run", list(runs), format_func=runs.__getitem__, placeholder="All", key="run"
        ):
            keep &= trials["run_id"].isin(picked)
        for column in _FILTERS:
            values = trials[column].dropna().drop_duplicates().tolist()
            if len(values) > 1 or column in _ALWAYS_SHOWN:
                picked = st.multiselect(
                    column.capitalize(),
                    values,
                    format_func=lambda value: visible(str(value)),
                    placeholder="All",
                    key=column,
                )
                keep &= trials[column].isin(picked) if picked else True
        budget = st.selectbox(
            "Error budget",
            _BUDGETS,
            format_func=lambda value: "None" if value is None else f"{value:.0e}",
            placeholder="None",
            help="The most relative L2 error that the fastest choice may have.",
            key="budget",
        )
        st.caption("Store")
        st.code(visible(str(store)), language=None, wrap_lines=True)
    return trials[keep], budget


def _run_labels(trials: pd.DataFrame) -> dict[str, str]:
    """Newest first."""
    labels = {}
    for run_id, rows in trials.groupby("run_id", sort=False):
        cases = rows["case"].unique()
        what = visible(cases[0]) if len(cases) == 1 else counted(len(cases), "case")
        when = rows["created_at"].min().to_pydatetime().astimezone()
        labels[str(run_id)] = f"{when:%b %d %H:%M:%S}, {what} ({run_id})"
    return dict(reversed(labels.items()))
