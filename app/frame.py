"""Draws what surrounds every page: the menu, the style and the name of the store.

Names and messages come from users' models, so they go only to elements that read no Markdown.
"""

from pathlib import Path

import address
import browser
import charts
import first_chart
import source
import streamlit as st

from toolkit.base.errors import UsageError
from toolkit.base.texts import visible


def show() -> None:
    st.set_page_config(layout="wide", initial_sidebar_state=260)
    st.html(Path(__file__).with_name("style.css"))
    pages = [
        st.Page(
            address.script(path),
            title=f"{title} - opgauge",
            url_path=path or None,
            default=not path,
        )
        for path, (_, title, _) in address.PAGES.items()
    ]
    # Streamlit's own menu would drop the filters from the URL.
    page = st.navigation(pages, position="hidden")
    st.session_state[address.SHOWN_PAGE] = page.url_path
    # An unseen chart makes the browser start Plotly while the server works, and before the
    # libraries of the tables and the code.
    st.session_state[address.UNSEEN] = unseen = st.container(key="preload")
    preload = unseen.empty()
    first_chart.begin(st.session_state.setdefault("first_visit", True))
    if st.session_state["first_visit"]:
        st.session_state["first_visit"] = False
        preload.plotly_chart(charts.blank())
    with st.container(horizontal=True, key="menu", gap="xsmall"):
        for path, (_, title, _) in address.PAGES.items():
            address.link(path, title)
    with st.container(key="browser"):
        if not first_chart.is_awaited():
            browser.connect()
    st.session_state[address.NOTICES] = st.container(key="notices")
    st.sidebar.title("opgauge", anchor=False)

    with st.sidebar.container(key="store"):
        st.text(f"Your store: {visible(str(source.store_path()))}")

    try:
        page.run()
    except UsageError as error:
        st.error("This store cannot be read. Name another with `opgauge app --store FILE`.")
        st.text(visible(str(error)))
    preload.empty()
