"""Holds back most of a visit's first page until its chart is drawn.

The browser would first fetch and compile the libraries of the filters, the tables and the code.
"""

import address
import streamlit as st

# A component could tell the server too, but would itself load a library.
_ASK_FOR_THE_REST = """<script>{
  const timer = setInterval(() => {
    if (!document.querySelector(".st-key-chart_tradeoff .main-svg")) return;
    document.querySelector(".st-key-the_rest button")?.click();
    clearInterval(timer);
  }, 100);
}</script>"""


def begin(is_first_run: bool) -> None:
    # Streamlit's own test runner has no browser, and so no URL.
    on_first_page = st.session_state[address.SHOWN_PAGE] == "" and bool(st.context.url)
    st.session_state["awaits_chart"] = is_first_run and on_first_page


def is_awaited() -> bool:
    return bool(st.session_state["awaits_chart"])


def give_up() -> None:
    """Start the page again in full, since it will have no chart."""
    if is_awaited():
        st.rerun()


def stop_until_drawn() -> None:
    """End the page here. Once the chart is drawn, the browser asks for all of it."""
    if is_awaited():
        st.button("Show the rest", key="the_rest")
        st.html(_ASK_FOR_THE_REST, unsafe_allow_javascript=True)
        st.skeleton(height=100)
        st.stop()
