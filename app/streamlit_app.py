"""The dashboard: `streamlit run app`, or `opgauge app`.

Names and messages come from users' models, so they go only to elements that read no Markdown.
"""

import address
import streamlit as st

st.set_page_config(page_title="opgauge", layout="wide")
pages = [
    st.Page(
        address.script(path), title=f"{title} - opgauge", url_path=path or None, default=not path
    )
    for path, (_, title, _) in address.PAGES.items()
    if address.script(path).exists()
]
# Streamlit's own menu would drop the filters from the URL.
page = st.navigation(pages, position="hidden")
with st.container(horizontal=True, key="menu"):
    for path, (_, title, _) in address.PAGES.items():
        if address.script(path).exists():
            address.link(path, title)
page.run()
