"""The dashboard: `streamlit run app`, or `opgauge app`.

Names and messages come from users' models, so they go only to elements that read no Markdown.
"""

from pathlib import Path

import address
import source
import streamlit as st

from toolkit.analysis.wording import visible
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
with st.container(horizontal=True, key="menu", gap="xsmall"):
    for path, (_, title, _) in address.PAGES.items():
        address.link(path, title)
st.sidebar.title("opgauge", anchor=False)
with st.sidebar.container(key="store"):
    st.text(f"Your store: {visible(str(source.store_path()))}")

try:
    page.run()
except UsageError as error:
    st.error("This store cannot be read. Name another with `opgauge app --store FILE`.")
    st.text(visible(str(error)))
