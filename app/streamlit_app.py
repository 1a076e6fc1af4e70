"""The dashboard: `streamlit run app`, or `opgauge app`.

Names and messages come from users' models, so they go only to elements that read no Markdown.
"""

import argparse

import quick_run
import results_page
import streamlit as st

from toolkit.errors import UsageError
from toolkit.store import load
from toolkit.store.database import store_path

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--store")
path = store_path(parser.parse_known_args()[0].store)

st.set_page_config(page_title="opgauge", layout="wide")
st.html("<style>.stMainBlockContainer {padding: 2.5rem 2.5rem 4rem}</style>")
heading, action = st.columns([4, 1], vertical_alignment="center")
heading.title("opgauge", anchor=False)
st.caption(
    "Which compiler and precision is fastest, what does it cost in accuracy, and can that "
    "measurement be trusted?"
)

try:
    # A store that is named but not there yet is where the first sweep will go.
    trials = load(path) if path.exists() else None
except UsageError as error:
    st.error("This store cannot be read. Name another with `opgauge app --store FILE`.")
    st.text(str(error))
    st.stop()

with action:
    quick_run.button(path)
quick_run.status(path)

if trials is None or trials.empty:
    results_page.welcome(path)
else:
    results_page.show(trials, path)
