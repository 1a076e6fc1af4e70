"""What a store holds: the answers and the chart, then the rows and their details."""

from pathlib import Path

import pandas as pd
import plotly.graph_objects as go
import result_tables
import sidebar
import streamlit as st

from toolkit import plots
from toolkit.analysis import wording
from toolkit.analysis.answers import answers
from toolkit.analysis.groups import complete, current
from toolkit.analysis.wording import counted
from toolkit.store import load
from toolkit.store.schema import STATUSES

_EXAMPLES = """\
opgauge sweep core -b eager,inductor -p fp32,bf16   # every built-in op
opgauge sweep my_model.py                           # a file with Model and get_inputs()"""


def welcome(store: Path) -> None:
    with st.container(border=True):
        st.subheader("No results yet", anchor=False)
        st.markdown(
            "**Run the quick suite** to measure five small ops under the backends and precisions "
            "that this machine can run. Each is judged against float64 and timed in turns with "
            "eager fp32. It takes a few minutes, much of that compiling."
        )
        st.markdown("Or run a sweep in a terminal, and reload this page:")
        st.code(_EXAMPLES, language="bash")
        st.caption("This page reads")
        st.code(wording.visible(str(store)), language=None, wrap_lines=True)


def show(trials: pd.DataFrame, store: Path) -> None:
    chosen, budget = sidebar.choose(trials, store)
    if chosen.empty:
        st.info("No trial matches these filters. Remove one in the sidebar.")
        return
    rows = current(complete(chosen))
    counts = f"{counted(rows['group'].nunique(), 'case')}, {counted(len(rows), 'trial')}"
    older = len(chosen) - len(rows)
    hidden = f" Newer runs replace {counted(older, 'older row')}." if older else ""
    st.text(
        "\n".join(
            [f"{counts}: {wording.tally(rows['status'])}.{hidden}", *wording.conditions(rows)]
        )
    )

    shapes, steps = _details(store, "shapes", rows), _details(store, "steps", rows)
    # A static case has one shape, which its row already describes.
    shapes = shapes[shapes.duplicated(["run_id", "trial_key"], keep=False)]
    names = ["Trade-off", "Trials", *["Shapes"] * bool(len(shapes)), *["Drift"] * bool(len(steps))]
    tabs = dict(zip(names, st.tabs(names), strict=True))
    with tabs["Trade-off"]:
        st.markdown("##### Fastest ok choice")
        result_tables.fastest(answers(rows, budget))
        st.markdown("##### Error against speed-up")
        st.caption(
            "Lower right is best. Bars are 95% intervals; point at a marker for its numbers."
        )
        _chart(plots.tradeoff(rows), "tradeoff")
    with tabs["Trials"]:
        result_tables.trials(rows)
        with st.expander("What the statuses and marks mean"):
            terms = STATUSES | wording.MARKS
            st.markdown("\n".join(f"- `{term}`: {meaning}" for term, meaning in terms.items()))
    if "Shapes" in tabs:
        with tabs["Shapes"]:
            st.caption("Cases with a range of shapes, judged and timed at points across it.")
            result_tables.shapes(shapes, rows)
    if "Drift" in tabs:
        with tabs["Drift"]:
            st.caption("Training steps against the same steps in float64.")
            _chart(plots.drift(steps), "drift")


def _details(store: Path, table: str, rows: pd.DataFrame) -> pd.DataFrame:
    return load(store, table).merge(rows[["run_id", "trial_key"]].drop_duplicates())


def _chart(figure: go.Figure, key: str) -> None:
    # Without a template of its own, the figure follows the page's light or dark theme.
    figure.update_layout(template="streamlit")
    config = {"displaylogo": False, "modeBarButtonsToRemove": ["select2d", "lasso2d"]}
    st.plotly_chart(figure, key=key, height=figure.layout.height, config=config)
