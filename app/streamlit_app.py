"""The dashboard: `streamlit run app`, or `opgauge app`.

Names and messages come from users' models, so they go only to elements that read no Markdown.
"""

import contextlib
from pathlib import Path

import address
import streamlit as st

from toolkit.errors import UsageError

st.set_page_config(layout="wide", initial_sidebar_state=260)
st.html(Path(__file__).with_name("style.css"))
pages = [
    st.Page(
        address.script(path), title=f"{title} - opgauge", url_path=path or None, default=not path
    )
    for path, (_, title, _) in address.PAGES.items()
]
# Streamlit's own menu would drop the filters from the URL.
page = st.navigation(pages, position="hidden")
st.session_state[address.SHOWN_PAGE] = page.url_path
with st.container(horizontal=True, key="menu", gap="xsmall"):
    for path, (_, title, _) in address.PAGES.items():
        address.link(path, title)
st.sidebar.title("opgauge", anchor=False)

# On a first visit the browser fetches Plotly while the server imports pandas and reads the store,
# which it would otherwise do afterwards.
with st.container(key="preload"):
    preload = st.empty()
if st.session_state.setdefault("first_visit", True):
    st.session_state["first_visit"] = False
    preload.plotly_chart({"data": [{"type": "scatter"}]})

import source  # noqa: E402

from toolkit.analysis.wording import visible  # noqa: E402

with st.sidebar.container(key="store"):
    st.text(f"Your store: {visible(str(source.store_path()))}")

try:
    with contextlib.suppress(UsageError):  # The page itself will say what is wrong.
        if page.url_path != "run":
            source.own().results()
    preload.empty()
    page.run()
except UsageError as error:
    st.error("This store cannot be read. Name another with `opgauge app --store FILE`.")
    st.text(visible(str(error)))
