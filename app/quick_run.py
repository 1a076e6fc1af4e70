"""The button that runs the quick suite, and its progress."""

import threading
import time
from pathlib import Path

import streamlit as st

import toolkit as tk
from toolkit.analysis.wording import tally
from toolkit.errors import summarise

# A first look should not take long. Noisier timings show as wider intervals.
TIMING_BUDGET_S = 0.5


class QuickRun:
    """A sweep in a thread of its own, as any click would stop one in the page's thread."""

    def __init__(self, store: Path) -> None:
        self._store, self._lock = store, threading.Lock()
        self.running = False
        self.share, self.text = 0.0, ""
        self.outcome = self.problem = ""

    def start(self) -> None:
        with self._lock:
            if self.running:
                return
            self.running, self.share, self.text = True, 0.0, "Starting..."
            self.outcome = self.problem = ""
        threading.Thread(target=self._sweep, daemon=True).start()

    def _sweep(self) -> None:
        try:
            rows = tk.sweep(
                "quick", store=self._store, timing_budget=TIMING_BUDGET_S, progress=self._hear
            )
            self.outcome = tally(rows["status"])
        except Exception as error:
            self.problem = str(error) if isinstance(error, tk.UsageError) else summarise(error)
        finally:
            self.running = False

    def _hear(self, done: int, total: int, label: str) -> None:
        if not done:
            self._began = time.monotonic()
        self.share = done / total
        left = ""
        if done:
            seconds = (time.monotonic() - self._began) * (total - done) / done
            left = f"{seconds / 60:.0f} min" if seconds > 90 else f"{seconds:.0f} s"
        self.text = f"{done} of {total} trials done" + (left and f", about {left} left")
        self.text += label and f". Now: {label}"


@st.cache_resource(show_spinner=False)
def _run_for(store: str) -> QuickRun:
    """Shared by every browser tab, so that a reload finds the sweep again."""
    return QuickRun(Path(store))


def button(store: Path) -> None:
    run = _run_for(str(store))
    st.button(
        "Run the quick suite",
        type="primary",
        width="stretch",
        disabled=run.running,
        on_click=run.start,
    )


def status(store: Path) -> None:
    run = _run_for(str(store))
    with st.container():
        if run.running:
            st.session_state["watched"] = True
            _progress(run)
        elif run.problem:
            st.error("The quick suite stopped. The rows that it finished are kept.")
            st.text(run.problem)
        elif run.outcome and st.session_state.pop("watched", False):
            st.success(f"The quick suite finished: {run.outcome}.")


# Only this part is redrawn meanwhile: redrawing charts would disturb the timings.
@st.fragment(run_every=1)
def _progress(run: QuickRun) -> None:
    if not run.running:
        st.rerun()
    st.progress(run.share)
    st.text(run.text)
