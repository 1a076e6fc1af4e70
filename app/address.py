"""Keeps the pages' state in the URL, so that any view can be bookmarked, shared or reloaded."""

import difflib
import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import streamlit as st

from toolkit.base.texts import visible

PAGES = {
    "": ("tradeoffs_page.py", "Trade-offs", "scatter_plot"),
    "matrix": ("matrix_page.py", "Matrix", "grid_on"),
    "scaling": ("scaling_page.py", "Scaling", "trending_up"),
    "trial": ("trial_page.py", "Trial", "biotech"),
    "compare": ("compare_page.py", "Compare", "compare_arrows"),
    "run": ("run_page.py", "Run", "play_arrow"),
}
FILTERS = ("run", "machine", "family", "case", "backend", "precision", "mode")
FILTERS_WHERE_VARIED = ("distribution", "threads", "host")
SHOWN_PAGE, NOTICES, UNSEEN = "shown_page", "notices", "unseen"
ALL_FILTERS = (*FILTERS, *FILTERS_WHERE_VARIED)
SHARED = ("source", *ALL_FILTERS, "budget", "metric")
_OF_ONE_PAGE = ("page", "cases", "table", "value", "view", "x", "trial", "of", "old", "new")
_MOST_NAMED = 6


def script(path: str) -> Path:
    return Path(__file__).with_name(PAGES[path][0])


def shared() -> dict[str, list[str]]:
    """Return the parameters that follow the user from page to page."""
    given = set(st.query_params)
    return {name: st.query_params.get_all(name) for name in SHARED if name in given}


def values(name: str) -> list[str]:
    return list(dict.fromkeys(filter(None, st.query_params.get_all(name))))


def link(path: str, label: str, **parameters: str) -> None:
    icon = f":material/{PAGES[path][2]}:"
    # A sweep goes into the user's own store, which the recorded runs' filters would hide.
    kept = {} if path == "run" and st.query_params.get("source") == "recorded" else shared()
    st.page_link(script(path), label=label, icon=icon, query_params=kept | parameters)


def trial_url(run_id: str, trial_key: str) -> str:
    return "trial?" + urlencode(shared() | {"trial": [trial_key], "of": [run_id]}, doseq=True)


def report_unread(name: str, value: str, remedy: str) -> None:
    """Say at the top of the page that it does not follow a part of its URL."""
    with st.session_state[NOTICES]:
        st.text(visible(f"This link's {name}={value} is not used: {remedy}"))


def report_unknown_names() -> None:
    for name in st.query_params:
        if name not in (*SHARED, *_OF_ONE_PAGE):
            close = difflib.get_close_matches(name.lower(), (*SHARED, *_OF_ONE_PAGE), 1)
            advice = f"did you mean {close[0]}?" if close else "no page takes that name."
            report_unread(name, st.query_params[name], advice)
        elif name not in ALL_FILTERS:
            *others, last = st.query_params.get_all(name) or [""]
            for other in dict.fromkeys(value for value in others if value != last):
                report_unread(name, other, f"it also has {name}={last}, and can take only one.")


def select_one(
    widget: Callable[..., Any],
    label: str,
    name: str,
    options: Sequence[str],
    default: str | None = None,
    resets: Sequence[str] = (),
    pins: Mapping[str, str] | None = None,
    expected: str = "",
    **style: Any,
) -> str:
    """Show a widget for one of `options`, kept in the parameter `name`.

    A change drops the parameters `resets`, and writes `pins`. `expected` says what the parameter
    takes, where a list of the options would not.
    """
    given, shown = st.query_params.get(name), style.get("format_func", str)
    value = given if given in options else default or options[0]
    if given not in (None, value):
        few = len(options) <= _MOST_NAMED
        expected = expected or (
            f"one of {', '.join(options)}" if few else f"a value from the list {label}"
        )
        report_unread(name, str(given), f"it must be {expected}. The page uses {value}.")
    sync_widget(name, value, shown(value))

    def write() -> None:
        if st.session_state[name] in options:  # The browser may send back an outdated label.
            _write(name, *resets, **(pins or {}))

    return str(widget(label, options, key=name, on_change=write, **style))


def select_many(label: str, name: str, options: Sequence[str], **style: Any) -> list[str]:
    """Show a multiselect. A value that only the URL has stays, or the filter would widen."""
    given = values(name)
    sync_widget(name, given, list(map(style.get("format_func", str), given)))
    offered = list(dict.fromkeys([*options, *given]))
    return st.multiselect(label, offered, key=name, on_change=_write, args=(name, "page"), **style)


def page_of(count: int, size: int, pins: Mapping[str, str] | None = None) -> slice:
    """Return which of `count` things to show, and draw a pager if they take several pages."""
    pages, text = max(1, math.ceil(count / size)), st.query_params.get("page", "1")
    number = min(pages, max(1, int(text))) if re.fullmatch(r"[0-9]{1,9}", text) else 1
    if text != str(number):
        report_unread("page", text, f"it must be from 1 to {pages}. This is page {number}.")
    # The pager warns when its state is set, so each page gets a pager of its own.
    key = f"page_{number}_of_{pages}"

    def turn() -> None:
        pinned = {name: [value] for name, value in (pins or {}).items()}
        _replace(pinned | {"page": [st.session_state[key]]})

    if pages > 1:
        st.pagination(pages, default=number, max_visible_pages=5, key=key, on_change=turn)
    return slice((number - 1) * size, number * size)


def drop(*names: str) -> None:
    if any(name in st.query_params for name in names):
        _replace({name: [] for name in names})


# Streamlit's own `bind` would put a run's label in the URL instead of its id, and silently drop
# values that the store no longer has.
def sync_widget(name: str, value: Any, label: Any = None) -> None:
    """Make a widget show what the URL says. The browser knows its value only by its `label`."""
    # Setting it on every run would undo a click made meanwhile. Each page has its own widget.
    state, shown = st.session_state, (st.session_state.get(SHOWN_PAGE), label)
    if state.get(name) != value or state.get(f"{name}_was_on") != shown:
        state[name], state[f"{name}_was_on"] = value, shown


def _write(name: str, *resets: str, **pins: str) -> None:
    value = st.session_state[name]
    others = {other: [pins[other]] if other in pins else [] for other in (*resets, *pins)}
    _replace(others | {name: value if type(value) is list else [value]})


def _replace(changes: dict[str, list[Any]]) -> None:
    """Change the parameters all at once, so that one press of the Back button undoes it."""
    wanted = {name: st.query_params.get_all(name) for name in st.query_params} | changes
    st.query_params.from_dict({name: own for name, own in wanted.items() if own})
