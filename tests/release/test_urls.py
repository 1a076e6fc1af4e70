"""A bookmark of the released dashboard opens the same view."""

import re
import shutil
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pandas as pd
import pytest

import toolkit as tk
from tests.release.surface import FIXTURES
from toolkit.cli import main

AppTest = pytest.importorskip("streamlit.testing.v1").AppTest
SCRIPT = Path(__file__).parents[2] / "app" / "streamlit_app.py"
# For each filter, the value that only the case `only_<filter>` has.
FILTERS = {
    "run": "other",
    "machine": "Other",
    "family": "conv3d",
    "case": "only_case",
    "backend": "inductor",
    "precision": "bf16",
    "mode": "backward",
    "distribution": "uniform",
    "threads": 2,
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dashboard")
    row = tk.load(shutil.copy(FIXTURES / "case-rows.db", folder)).iloc[0].to_dict()
    rows = [
        row
        | dict.fromkeys(["case", "case_key", "trial_key"], f"only_{name}")
        | {"run_id" if name == "run" else name: value}
        for name, value in FILTERS.items()
    ]
    repeated = row | {"case": "repeated", "case_key": "repeated", "trial_key": "repeated"}
    rows += [repeated | {"run_id": run, "message": f"said_in_{run}"} for run in "abc"]
    rows += [
        row
        | dict.fromkeys(["case", "case_key", "trial_key"], f"sized_{batch}_{hidden}")
        | {"family": "softmax_linear", "params": f'{{"batch": {batch}, "hidden": {hidden}}}'}
        for batch, hidden in [(2, 2), (2, 4), (4, 2)]
    ]
    pd.DataFrame(rows).to_csv(folder / "rows.csv", index=False)
    assert main(["import", str(folder / "rows.csv"), "--store", str(folder / "runs.db")]) == 0
    return folder


@pytest.fixture
def visit(home, monkeypatch):
    monkeypatch.setenv("OPGAUGE_HOME", str(home))
    monkeypatch.setattr("sys.argv", [str(SCRIPT)])
    monkeypatch.syspath_prepend(SCRIPT.parent)

    def open_url(url):
        page, parts = AppTest.from_file(str(SCRIPT), default_timeout=120), urlsplit(url)
        page.query_params["backend"] = "none such"  # The first page then ends early.
        # AppTest's public way to a page is its file's name, which is no part of the URL.
        pages = page.run()._registered_pages
        by_path = {f"/{info['url_pathname']}": key for key, info in pages.items()}
        page._page_hash, page.query_params = by_path[parts.path], parse_qs(parts.query)
        assert not page.run().exception
        return page

    return open_url


def drawn(page):
    charts = "".join(chart.proto.spec for chart in page.get("plotly_chart"))
    return set(re.findall(r"only_[a-z]+", charts))


def text(page):
    return "\n".join(element.value for element in page.text)


@pytest.mark.parametrize(
    ("url", "chosen"),
    [
        ("/?budget=2.5e-4&cases=9&source=store", {"budget": "2.5e-4", "cases": "9"}),
        ("/matrix?value=status", {"value": "status"}),
        ("/matrix?value=speedup", {"value": "speedup"}),
        ("/matrix?value=excess", {"value": "excess"}),
        ("/scaling?view=parameters&x=batch", {"view": "parameters", "x": "batch"}),
        ("/scaling?view=parameters&x=hidden", {"view": "parameters", "x": "hidden"}),
        ("/scaling?view=shapes", {"view": "shapes"}),
        ("/scaling?view=roofline", {"view": "roofline"}),
        ("/scaling?view=payback", {"view": "payback"}),
        ("/scaling?view=drift", {"view": "drift"}),
        ("/compare?old=a&new=b", {"old": "a", "new": "b"}),
        ("/compare?old=c&new=a", {"old": "c", "new": "a"}),
    ],
)
def test_a_page_shows_the_choices_in_its_url(url, chosen, visit):
    state = visit(url).session_state
    assert {name: state[name] for name in chosen} == chosen


@pytest.mark.parametrize("name", FILTERS)
def test_a_filter_leaves_its_own_cases(name, visit):
    assert drawn(visit(f"/matrix?{name}={FILTERS[name]}")) == {f"only_{name}"}


def test_a_repeated_filter_takes_each_value_and_pages_divide_them(visit):
    url = "/?case=only_run&case=only_mode&cases=1&page="
    pages = sorted(sorted(drawn(visit(url + number))) for number in "12")
    assert pages == [["only_mode"], ["only_run"]]


def test_the_recorded_runs_replace_the_store(visit):
    page = visit("/matrix?source=recorded")
    assert page.session_state["source"] == "recorded"
    assert page.get("plotly_chart") and not drawn(page)


@pytest.mark.parametrize("run", "ab")
def test_a_link_opens_one_row(run, visit):
    page = visit(f"/trial?trial=repeated&of={run}")
    assert re.findall(r"said_in_(\w)", text(page)) == [run]


@pytest.mark.slow
def test_the_run_page_offers_to_start_a_sweep(visit):
    assert any("start" in button.label.lower() for button in visit("/run").main.button)
