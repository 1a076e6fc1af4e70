"""The Trade-offs page shows error or score drop against speed-up, and the fastest choice."""

import math
import re
from typing import Any

import address
import browser
import charts
import failure_list
import first_chart
import result_tables
import sidebar
import streamlit as st

from toolkit.analysis import wording
from toolkit.analysis.commands import deploy_line
from toolkit.analysis.groups import TITLE
from toolkit.analysis.ranking import DROPS
from toolkit.analysis.recommendations import Recommendation, recommend
from toolkit.analysis.selection import Selection
from toolkit.analysis.wording import Row
from toolkit.plots.points import labelled, tradeoff_points
from toolkit.plots.tradeoff_figure import tradeoff_spec

_BUDGETS = [f"{rung}e-{power}" for power in range(8, 0, -1) for rung in (1, 3)]
_DROP_BUDGETS = ["0", "0.0001", "0.001", "0.002", "0.005", "0.01", "0.02", "0.05", "0.1"]
_METRICS = {"score_drop": "Score drop", "score_drop_high": "Its upper end", "error": "Error"}
_HINTS = {
    "error": "The most relative L2 error against float64 that the fastest choice may have.",
    "score_drop": "The most that the fastest choice's score may be below the baseline's.",
    "score_drop_high": "The most that the upper end of the drop's 95% interval may be.",
}
# One point of a score, or about twice the error that bf16 gives a sound model.
_USUAL_BUDGET = 0.01
# Python would also read 1_0, as ten.
_NUMBER = re.compile(r" *\+?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)? *", re.ASCII)
_SIZES, _USUAL_SIZE, _MOST_NAMED = ("1", "4", "9"), "4", 200
_SHORTEST_LIST_PX = 420


def chosen_metric(has_scores: bool) -> str:
    """Draw the choice of the vertical axis, where there is one to make."""
    if not has_scores and st.query_params.get("metric", "error") == "error":
        return "error"
    # A link with a budget and no metric means an error budget.
    default = "score_drop" if has_scores and "budget" not in st.query_params else "error"
    return address.select_one(
        st.segmented_control,
        "Cost",
        "metric",
        list(_METRICS),
        default,
        ["budget", "page"],
        format_func=_METRICS.get,
        required=True,
    )


def chosen_budget(metric: str) -> float | None:
    """Draw the budget's slider. The URL may give any budget, not only the slider's stops."""
    name, usual = ("Drop budget", _DROP_BUDGETS) if metric in DROPS else ("Error budget", _BUDGETS)
    stops, given = {float(text): text for text in usual}, st.query_params.get("budget", "")
    if _NUMBER.fullmatch(given) and float(given) < math.inf:
        stops[float(given)] = given
    text = address.select_one(
        st.select_slider,
        name,
        "budget",
        [*(stops[value] for value in sorted(stops)), "none"],
        stops[_USUAL_BUDGET],
        pins={"metric": metric} if metric in DROPS else {},
        expected="none, or a number such as 0.001 or 1e-3",
        help=_HINTS[metric],
    )
    return None if text == "none" else float(text)


def chosen_cases(charted: Selection, metric: str) -> slice:
    """Draw the choice of the cases to chart. One leads, unless a few errors fit side by side."""
    count = len(charted.cases)
    few = metric not in DROPS and count <= int(_USUAL_SIZE)
    size = _USUAL_SIZE if few or "page" in st.query_params else "1"
    named = st.container(width="stretch", key="charted")
    if count > 1 or "cases" in st.query_params:
        size = address.select_one(
            st.segmented_control, "Cases on a page", "cases", _SIZES, size, ["page"], required=True
        )
    if size != "1" or not 1 < count <= _MOST_NAMED:
        with st.container(width=280 if count > int(size) else "content"):
            return address.page_of(count, int(size), {"cases": size})
    titles = charted.titled(charted.cases)[TITLE]
    names = {str(number): title for number, title in enumerate(titles, start=1)}
    with named:
        style: dict[str, Any] = {"pins": {"cases": size}, "format_func": names.get}
        number = int(address.select_one(st.selectbox, "Chart", "page", [*names], **style))
    return slice(number - 1, number)


def decision(pick: Recommendation, budget: float | None, metric: str) -> None:
    st.text(pick.sentence(budget, metric))
    if not pick.row:
        st.caption("Raise the budget, remove a filter, or open a failed trial to see why.")
    elif pick.caveats:
        with st.container(key=f"caveats_{pick.row['group']}"):
            st.text(f"Note: {pick.caveats_text}.")


def deployment(row: Row) -> None:
    if line := deploy_line(row):
        st.code(line, wrap_lines=True)
    else:
        st.caption("`tk.inference` runs without gradients, so it cannot deploy this mode.")


view = sidebar.view()
selection = view.select()
headline = st.container(key="headline", gap="xsmall")
# On a phone, the controls would push the chart off the first screen.
is_narrow = bool(browser.narrow_width())
above_controls = st.container() if is_narrow else headline
with st.container(horizontal=True, vertical_alignment="bottom", key="controls"):
    metric = chosen_metric(not selection.scored.rows.empty)
    charted = selection.scored if metric in DROPS else selection
    budget = chosen_budget(metric)
    page = chosen_cases(charted, metric)
if charted.rows.empty:
    first_chart.give_up()
    st.info("None of these cases has a score. Choose **Error**, or sweep a case that has `data`.")
    st.stop()
groups = charted.groups[page]
rows = selection.of(groups)

first, *others = found = recommend(rows, budget, metric)
with headline:
    decision(first, budget, metric)
    if (selection.cases["mode"] == "train").any() and not view.source.is_recorded:
        address.link("scaling", "See how training drifts in each precision", view="drift")
points = tradeoff_points(labelled(rows), len(rows), metric)
figure = charts.unchecked(tradeoff_spec(points, found, budget, metric))
chart, aside = (above_controls, st.container()) if is_narrow else st.columns([3, 1])
with chart:
    charts.show(figure, "tradeoff")
    unscored = wording.counted(len(selection.cases) - len(charted.cases), "more case")
    st.caption(
        "Lower right is best, and bars are 95% intervals. An emulated precision is never the "
        "fastest choice. Click a mark to open its trial, or the legend to hide some."
        + f" Choose **Error** to see {unscored} without scores."
        * (len(charted.cases) < len(selection.cases))
    )
first_chart.stop_until_drawn()
with aside:
    height = max(_SHORTEST_LIST_PX, figure.layout.height)
    failure_list.show(selection, groups, None if is_narrow else height)

if first.row:
    st.markdown("##### Deploy it")
    if others:
        st.text(first.title)
    deployment(first.row)
for start in range(0, len(others), 3):
    for column, pick in zip(st.columns(min(3, len(others))), others[start:], strict=False):
        with column.container(border=True, height="stretch", gap="xsmall"):
            decision(pick, budget, metric)
            if pick.row:
                deployment(pick.row)

with st.container(horizontal=True, horizontal_alignment="distribute"):
    tables = {"fastest": "Fastest choices", **failure_list.kinds(selection), "all": "All trials"}
    options: dict[str, Any] = {"required": True, "label_visibility": "collapsed"}
    table = address.select_one(
        st.segmented_control, "Table", "table", [*tables], format_func=tables.get, **options
    )
    result_tables.report(view.source, selection.rows)
if table == "fastest":
    result_tables.fastest(view.source, charted, budget, metric, page.start)
elif table == "all":
    result_tables.trials(view.source, selection, selection.in_order(), "trials")
elif len(listed := failure_list.trials(selection, table)):
    result_tables.trials(view.source, selection, listed, table)
else:
    st.caption("There is no such trial under these filters.")
result_tables.glossary()
