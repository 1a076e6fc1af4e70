"""The dashboard: `streamlit run app`, or `opgauge app`.

The server imports this file once, and then runs it as a script for each visit and each click.
"""

import startup
import streamlit as st

if __name__ == "__main__":
    startup.IMPORTED.wait()
    import frame

    frame.show()
else:
    app = st.App(__file__, lifespan=startup.lifespan, middleware=startup.MIDDLEWARE)
