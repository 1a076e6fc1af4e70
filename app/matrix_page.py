"""The Matrix page shows every case against every backend and precision."""

import functools

import address
import browser
import charts
import result_tables
import sidebar
import streamlit as st

from toolkit.plots.matrix_figure import MOST_COLUMNS, VALUES, matrix_in_blocks

_CASES_ON_A_PAGE, _NARROW_COLUMNS = 40, 5
_CAPTIONS = {
    "status": "An empty cell was not tried.",
    "speedup": "Against the baseline. A cell whose interval includes 1 has no colour.",
    "excess": "The error as a multiple of what rounding explains. In int8 and fp8, it is the "
    "distance from the quantised model.",
    "score_drop": "From the baseline's score. A cell whose interval includes 0 has no colour.",
}

view = sidebar.view()
selection = view.select()
with st.container(horizontal=True, horizontal_alignment="distribute"):
    value = address.select_one(
        st.segmented_control,
        "Show",
        "value",
        [name for name in VALUES if name != "score_drop" or not selection.scored.rows.empty],
        format_func=lambda name: VALUES[name].capitalize(),
        required=True,
        label_visibility="collapsed",
    )
    with st.container(width=280):
        page = address.page_of(len(selection.cases), _CASES_ON_A_PAGE)
st.caption(f"{_CAPTIONS[value]} Click a cell to open its trial.")
columns = _NARROW_COLUMNS if browser.narrow_width() else MOST_COLUMNS
charts.show(matrix_in_blocks(selection.of(selection.groups[page]), value, columns), "matrix")
result_tables.downloads("trials", functools.partial(view.source.in_full, selection.rows))
result_tables.glossary()
