"""Connects a page to `browser.js`, which does what Streamlit cannot do from the server."""

import html
import uuid
from pathlib import Path

import address
import streamlit as st

from toolkit.plots.legend_script import LEGEND_SCRIPT

_SCRIPT = LEGEND_SCRIPT + Path(__file__).with_name("browser.js").read_text(encoding="utf-8")
_NARROWEST_PX = 240


def connect() -> None:
    _mount("screen", {"narrow": narrow_width(), "shared": address.SHARED})


def narrow_width() -> int | None:
    """Return the page's width in pixels, if it has no room for charts side by side."""
    width = st.session_state.get("screen", {}).get("narrow")
    return max(_NARROWEST_PX, width) if type(width) is int else None


def go(url: str) -> None:
    """Go to a URL of the dashboard.

    `st.switch_page` first gives the old page the new page's parameters, so Back loses the view.
    """
    _mount(f"go_{uuid.uuid4().hex}", {"url": url})


def anchor(url: str, text: str) -> str:
    """Return the HTML of a link that `browser.js` follows without loading the dashboard again."""
    return f'<a class="inner" href="{html.escape(url)}">{html.escape(text)}</a>'


def _mount(key: str, data: dict[str, object]) -> None:
    component = st.components.v2.component("opgauge_browser", js=_SCRIPT, isolate_styles=False)
    component(key=key, data=data, on_narrow_change=lambda: None)
