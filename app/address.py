"""The URL, which holds all that the pages show: any view can be bookmarked, shared or reloaded."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import urlencode

import streamlit as st

from toolkit.analysis.wording import Row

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
_SHARED = ("source", *FILTERS, *FILTERS_WHERE_VARIED, "budget")


def script(path: str) -> Path:
    return Path(__file__).with_name(PAGES[path][0])


def shared() -> dict[str, list[str]]:
    """The parameters that follow the user from page to page."""
    return {name: values for name in _SHARED if (values := st.query_params.get_all(name))}


def link(path: str, label: str, **parameters: str) -> None:
    icon = f":material/{PAGES[path][2]}:"
    st.page_link(script(path), label=label, icon=icon, query_params=shared() | parameters)


def trial_url(row: Row) -> str:
    return "trial?" + urlencode(shared() | _naming(row["run_id"], row["trial_key"]), doseq=True)


def open_trial(run_id: str, trial_key: str) -> NoReturn:
    st.switch_page(script("trial"), query_params=shared() | _naming(run_id, trial_key))


def _naming(run_id: str, trial_key: str) -> dict[str, list[str]]:
    return {"trial": [trial_key], "of": [run_id]}


def one(
    widget: Callable[..., Any], label: str, name: str, options: Sequence[str], **style: Any
) -> str:
    """A widget for one of `options`, kept in the parameter `name`. The first is the default."""
    default = style.pop("default", options[0])
    value = st.query_params.get(name, default)
    _follow(name, value if value in options else default)
    return str(widget(label, options, key=name, on_change=_write, args=(name,), **style))


def several(label: str, name: str, options: Sequence[str], **style: Any) -> list[str]:
    """Any of `options`. A value that only the URL has stays, as dropping it would widen a filter."""
    values = list(dict.fromkeys(filter(None, st.query_params.get_all(name))))
    _follow(name, values)
    offered = list(dict.fromkeys([*options, *values]))
    return st.multiselect(label, offered, key=name, on_change=_write, args=(name,), **style)


def clear_filters() -> None:
    for name in (*FILTERS, *FILTERS_WHERE_VARIED):
        st.query_params.pop(name, None)


# Streamlit's own `bind` would put a run's label in the URL instead of its id, and silently drop
# values that the store no longer has.
def _follow(name: str, value: Any) -> None:
    if st.session_state.get(name) != value:
        st.session_state[name] = value


def _write(name: str) -> None:
    if value := st.session_state[name]:
        st.query_params[name] = value
    else:
        st.query_params.pop(name, None)
