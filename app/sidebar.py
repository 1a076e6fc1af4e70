"""Draws the sidebar of every result page, and selects rows by its source and filters."""

from dataclasses import dataclass
from typing import NoReturn

import address
import first_chart
import source
import streamlit as st
from source import Source

from toolkit.analysis import wording
from toolkit.analysis.selection import Results, Selection
from toolkit.analysis.wording import counted
from toolkit.base.errors import UsageError
from toolkit.base.texts import visible

_SOURCES = {"store": "Your store", "recorded": "Recorded"}
# A longer list slows every click. Other values can still be typed.
MOST_OPTIONS = 1000
_MOST_PLACES = 4
_EXAMPLES = """\
opgauge sweep core -b eager,inductor -p fp32,bf16   # every built-in op
opgauge sweep my_model.py                           # a file with Model and get_inputs()"""


@dataclass(frozen=True)
class View:
    source: Source
    results: Results
    filters: dict[str, list[str]]
    """The wanted values of each column."""

    def select(self) -> Selection:
        """Return the filtered trials and show their summary. If there are none, end the page."""
        selection = self.results.select(self.filters)
        rows = selection.rows
        if rows.empty:
            self.nothing_matches()
        counts = f"{counted(len(selection.cases), 'case')}, {counted(len(rows), 'trial')}"
        older = f" Newer runs replace {counted(selection.superseded, 'older row')}."
        places = wording.conditions(selection.cases)
        more = [f"{len(places) - _MOST_PLACES} more"] * (len(places) > _MOST_PLACES)
        where = "; ".join(places[:_MOST_PLACES] + more) + "."
        where += " Each is ranked by itself." * (len(places) > 1)
        # The sidebar may be closed, and it cuts long values.
        wanted = [
            f"{column.removesuffix('_id')} {' or '.join(values)}"
            for column, values in self.filters.items()
            if values
        ]
        where += visible(f" Only {'; '.join(wanted)}.") * bool(wanted)
        with st.container(key="summary"):
            st.text(
                f"{counts}: {wording.tally(rows['status'])}.{older * bool(selection.superseded)} "
                f"Measured on {where}"
            )
        return selection

    def nothing_matches(self) -> NoReturn:
        first_chart.give_up()
        st.info("No trial matches these filters. Remove one in the sidebar, or clear them all.")
        _clear_button("clear_all")
        st.stop()


def view(*more_columns: str) -> View:
    """Draw the sidebar. If there are no results to show, say what to do and end the page."""
    address.report_unknown_names()
    own, problem = source.own(), ""
    try:
        with st.spinner("Reading the results..."):
            is_empty = own.results(*more_columns).rows.empty
    except UsageError as error:
        is_empty, problem = False, str(error)
    with st.sidebar:
        chosen = address.select_one(
            st.segmented_control,
            "Results",
            "source",
            list(_SOURCES),
            default="recorded" if is_empty and source.recorded().files else "store",
            resets=[*address.ALL_FILTERS, "page", "trial", "of", "old", "new"],
            format_func=_SOURCES.get,
            required=True,
            width="stretch",
            label_visibility="collapsed",
        )
    if problem and chosen == "store":
        raise UsageError(problem)
    shown = own if chosen == "store" else source.recorded()
    results = shown.results(*more_columns)
    if results.rows.empty:
        _welcome()
    if shown.is_recorded:
        # After the first sweep they are no longer the default, and a link must still show them.
        st.query_params.setdefault("source", "recorded")
        _label_recorded(results, is_empty)
    with st.sidebar:
        return View(shown, results, _filters(results))


def _filters(results: Results) -> dict[str, list[str]]:
    filters: dict[str, list[str]] = {}
    for name in address.ALL_FILTERS:
        column = "run_id" if name == "run" else name
        if first_chart.is_awaited():
            filters[column] = address.values(name)
            continue
        options = list(results.runs) if name == "run" else results.values(column)
        if name == "case" and any(filters.values()):
            options = results.rows.loc[results.matching(filters), "case"].unique().tolist()
        if name in address.FILTERS or len(options) > 1 or name in st.query_params:
            labels = results.runs if name == "run" else {}
            filters[column] = address.select_many(
                name.capitalize(),
                name,
                options[:MOST_OPTIONS] if name == "run" else options[-MOST_OPTIONS:],
                format_func=lambda value, labels=labels: labels.get(value) or visible(value),
                placeholder="All",
                accept_new_options=len(options) > MOST_OPTIONS,
                select_all=False,
            )
            if absent := [v for v in filters[column] if v not in results.values(column)]:
                text = f"These results have no {name} {', '.join(absent)}."
                st.session_state[address.NOTICES].text(visible(text))
    if any(filters.values()):
        _clear_button("clear")
    return filters


def _clear_button(key: str) -> None:
    names = (*address.ALL_FILTERS, "page")
    st.button("Clear the filters", key=key, on_click=address.drop, args=names)


def _label_recorded(results: Results, store_is_empty: bool) -> None:
    machines = visible("; ".join(results.values("machine")))
    reason = "Your store is empty, so these" if store_is_empty else "These"
    with st.container(key="recorded", horizontal=True, vertical_alignment="center"):
        st.text(f"{reason} are runs recorded on {machines}.", width="stretch")
        if store_is_empty:
            st.page_link(
                address.script("run"), label="Measure this machine", icon=":material/speed:"
            )
        else:
            st.page_link(address.script(""), label="See your own", icon=":material/database:")


def _welcome() -> NoReturn:
    with st.container(border=True):
        st.subheader("No results yet", anchor=False)
        st.page_link(address.script("run"), label="Start a sweep", icon=":material/play_arrow:")
        st.markdown("Or run one in a terminal, and reload this page:")
        st.code(_EXAMPLES, language="bash")
        st.caption("This page reads")
        st.code(visible(str(source.store_path())), language=None, wrap_lines=True)
    st.stop()
