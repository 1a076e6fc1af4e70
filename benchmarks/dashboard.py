"""Times the dashboard's first chart, and its response to a filter, on a large store.

    python -m benchmarks.dashboard [--rows 100000] [--repeats 3]

Every first chart is drawn in a new Chromium. A new server has had no visitor, but has had the few
seconds that the browser takes to start; a starting server is asked the moment that it listens. The
store holds the recorded rows over and over, as other cases on three machines, with every trial run
twice. It exits with 1 if a filter takes over 1 s, or a first chart over 1.15 times a bare page's.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from playwright.sync_api import Page

from benchmarks.dashboard_browser import MARKS, served, settle, tab
from toolkit.analysis.groups import complete
from toolkit.store import database, load
from toolkit.store.recorded import recorded_files

_NEW, _RUNNING, _CHANGE = "first chart, new server", "first chart, running server", "filter change"
_MOST_OVER_BARE, _SLOWEST_CHANGE_S = 1.15, 1
_STARTING = "first chart, starting server"
_BARE = "first chart, bare Streamlit"
# This page gives the least time that Streamlit needs to show any Plotly chart.
_BARE_SCRIPT = """
import streamlit as st
st.plotly_chart({"data": [{"type": "scatter", "y": [1, 2], "error_y": {"array": [1, 1]}}]})
"""
# Streamlit draws a chart unseen at first, and again once it knows the width.
_SEEN = f"document.querySelector('{MARKS}')?.checkVisibility({{visibilityProperty: true}})"
_CHARTED = """JSON.stringify(document.querySelector('.st-key-chart_tradeoff .js-plotly-plot')
    ._fullData.flatMap(trace => trace.customdata || []))"""


def write_store(path: Path, count: int) -> None:
    recorded = complete(load(recorded_files()[0]))
    copies = (_copy(recorded, number) for number in range(count // len(recorded) + 1))
    rows = pd.concat(copies).head(count)
    rows["created_at"] = rows["created_at"].map(pd.Timestamp.isoformat)
    values = rows.astype(object).where(rows.notna(), None).itertuples(index=False)
    with database.writing(path) as connection:
        database.insert(connection, "trials", list(rows.columns), values)


def _copy(rows: pd.DataFrame, number: int) -> pd.DataFrame:
    variant = number // 2
    return rows.assign(
        case=rows["case"] + f"-{variant}",
        case_key=rows["case_key"].str[:14] + f"{variant:06}",
        trial_key=rows["trial_key"].str[:14] + f"{variant:06}",
        run_id=rows["run_id"].str[:6] + f"{number:06}",
        machine=f"machine {variant % 3}",
        created_at=rows["created_at"] + pd.Timedelta(days=number),
    )


def first_chart(page: Page, address: str) -> float:
    start = time.perf_counter()
    page.goto(address, wait_until="commit")
    page.wait_for_function(_SEEN)
    return time.perf_counter() - start


def visible_filters(page: Page, store: Path) -> list[tuple[str, str]]:
    """Return filter values that each visibly change the chart when they are chosen in turn."""
    settle(page)
    rows = load(store, columns=["trial_key", "precision", "machine"])
    charted = rows[rows["trial_key"].isin([key for _, key in json.loads(page.evaluate(_CHARTED))])]
    elsewhere = min(set(rows["machine"]) - set(charted["machine"]))
    precisions = [("Precision", name) for name in charted["precision"].unique()[:3]]
    return [*precisions, ("Machine", elsewhere), ("Backend", "eager")]


def filter_changes(page: Page, filters: list[tuple[str, str]]) -> Iterator[float]:
    """Time each filter from the click on a value until the chart shows other trials."""
    for label, value in filters:
        settle(page)
        before = page.evaluate(_CHARTED)
        page.get_by_role("combobox", name=label).click()
        option = page.get_by_role("option", name=value, exact=True)
        option.hover()
        start = time.perf_counter()
        page.mouse.down()
        page.mouse.up()
        changed = f"before => {_SEEN} && {_CHARTED} !== before"
        page.wait_for_function(changed, arg=before)
        yield time.perf_counter() - start
        page.keyboard.press("Escape")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000, help="at least 5000")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    seconds: dict[str, list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        write_store(store := Path(folder, "runs.db"), arguments.rows)
        (bare := Path(folder, "bare.py")).write_text(_BARE_SCRIPT)
        for _ in range(arguments.repeats):
            with served(store, str(bare)) as address, tab() as page:
                seconds[_BARE].append(first_chart(page, address))
            with served(store) as address:
                with tab() as page:
                    seconds[_NEW].append(first_chart(page, address))
                    seconds[_CHANGE] += filter_changes(page, visible_filters(page, store))
                with tab() as page:
                    seconds[_RUNNING].append(first_chart(page, address))
            with tab() as page, served(store) as address:
                seconds[_STARTING].append(first_chart(page, address))
    print(f"{arguments.rows:,} rows; seconds\n{'':28}  median  slowest  target")
    medians = {name: statistics.median(values) for name, values in seconds.items()}
    lines = {n: f"{n:28}  {medians[n]:6.2f}  {max(own):7.2f}" for n, own in seconds.items()}
    targets = dict.fromkeys([_NEW, _RUNNING], _MOST_OVER_BARE * medians[_BARE])
    targets[_CHANGE] = _SLOWEST_CHANGE_S
    for name, target in targets.items():
        verdict = "met" if medians[name] <= target else "MISSED"
        print(f"{lines[name]}  {target:6.2f}  {verdict}")
    for name in (_STARTING, _BARE):
        print(lines[name])
    print(
        f"A new server's first chart takes {medians[_NEW] / medians[_BARE]:.2f} times the bare one."
    )
    raise SystemExit(any(medians[name] > target for name, target in targets.items()))


if __name__ == "__main__":
    main()
