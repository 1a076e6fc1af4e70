"""Keeps the pages' state in the URL, so that any view can be bookmarked, shared or reloaded."""

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import urlencode

import streamlit as st

UNSEEN = "unseen_container"
PAGES = {
    "": ("tradeoffs_page.py", "Trade-offs", "scatter_plot"),
    "matrix": ("matrix_page.py", "Matrix", "grid_on"),
    "scaling": ("scaling_page.py", "Scaling", "trending_up"),
    "trial": ("trial_page.py", "Trial", "biotech"),
    "compare": ("compare_page.py", "Compare", "compare_arrows"),
    "run": ("run_page.py", "Run", "play_arrow"),
}
FILTERS = ("run", "machine", "family", "case", "backend", "precision", "mode")
FILTERS_WHERE_VARIED = ("distribution", "threads")
SHOWN_PAGE = "shown_page"
ALL_FILTERS = (*FILTERS, *FILTERS_WHERE_VARIED)
_SHARED = ("source", *ALL_FILTERS, "budget", "metric")


def script(path: str) -> Path:
    return Path(__file__).with_name(PAGES[path][0])


def shared() -> dict[str, list[str]]:
    """Return the parameters that follow the user from page to page."""
    given = set(st.query_params)
    return {name: st.query_params.get_all(name) for name in _SHARED if name in given}


def link(path: str, label: str, **parameters: str) -> None:
    icon = f":material/{PAGES[path][2]}:"
    st.page_link(script(path), label=label, icon=icon, query_params=shared() | parameters)


def trial_url(run_id: str, trial_key: str) -> str:
    return "trial?" + urlencode(_of_trial(run_id, trial_key), doseq=True)


def open_trial(run_id: str, trial_key: str) -> NoReturn:
    st.switch_page(script("trial"), query_params=_of_trial(run_id, trial_key))


def _of_trial(run_id: str, trial_key: str) -> dict[str, list[str]]:
    # The link must outlive the first sweep, after which the recorded runs are not the default.
    source = {"source": ["recorded"]} if st.session_state.get("source") == "recorded" else {}
    return shared() | source | {"trial": [trial_key], "of": [run_id]}


def select_one(
    widget: Callable[..., Any],
    label: str,
    name: str,
    options: Sequence[str],
    default: str | None = None,
    resets: Sequence[str] = (),
    pins: Mapping[str, str] | None = None,
    **style: Any,
) -> str:
    """Show a widget for one of `options`, kept in the parameter `name`.

    A change drops the parameters `resets`, and writes `pins`.
    """
    value = st.query_params.get(name)
    sync_widget(name, value if value in options else default or options[0])
    write = functools.partial(_write, name, *resets, **(pins or {}))
    return str(widget(label, options, key=name, on_change=write, **style))


def select_many(label: str, name: str, options: Sequence[str], **style: Any) -> list[str]:
    """Show a multiselect. A value that only the URL has stays, or the filter would widen."""
    values = list(dict.fromkeys(filter(None, st.query_params.get_all(name))))
    sync_widget(name, values)
    offered = list(dict.fromkeys([*options, *values]))
    return st.multiselect(label, offered, key=name, on_change=_write, args=(name, "page"), **style)


def page_of(count: int, size: int) -> slice:
    """Return which of `count` things to show, and draw a pager if they take several pages."""
    pages, text = math.ceil(count / size), st.query_params.get("page", "")
    if pages <= 1:
        return slice(0, size)
    number = min(pages, max(1, int(text))) if re.fullmatch(r"[0-9]{1,9}", text) else 1
    # The pager warns when its state is set, so each page gets a pager of its own.
    key = f"page_{number}_of_{pages}"

    def turn() -> None:
        _replace({"page": [st.session_state[key]]})

    st.pagination(pages, default=number, max_visible_pages=5, key=key, on_change=turn)
    return slice((number - 1) * size, number * size)


def drop(*names: str) -> None:
    if any(name in st.query_params for name in names):
        _replace({name: [] for name in names})


# Streamlit's own `bind` would put a run's label in the URL instead of its id, and silently drop
# values that the store no longer has.
def sync_widget(name: str, value: Any) -> None:
    """Make a widget show what the URL says."""
    # Setting it on every run would undo a click made meanwhile. Each page has its own widget.
    state, page = st.session_state, st.session_state.get(SHOWN_PAGE)
    if state.get(name) != value or state.get(f"{name}_was_on") != page:
        state[name], state[f"{name}_was_on"] = value, page


def _write(name: str, *resets: str, **pins: str) -> None:
    value = st.session_state[name]
    others = {other: [pins[other]] if other in pins else [] for other in (*resets, *pins)}
    _replace(others | {name: value if type(value) is list else [value]})


def _replace(changes: dict[str, list[Any]]) -> None:
    """Change the parameters all at once, so that one press of the Back button undoes it."""
    values = {name: st.query_params.get_all(name) for name in st.query_params} | changes
    st.query_params.from_dict({name: own for name, own in values.items() if own})
