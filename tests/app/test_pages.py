import json
import re
import threading
import time

import pytest
from streamlit.testing.v1 import AppTest

import toolkit as tk
from tests.analysis.rows import ROOT, python, refused, row, write_store

SCRIPT = ROOT / "app" / "streamlit_app.py"
ROWS = (
    row(kernels="aten.conv3d"),
    row("inductor", "bf16", 3, 1e-2),
    refused("onnxruntime", message="No **bf16** here."),
    row(case="[norm](x)", minute=1),
)


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OPGAUGE_HOME", str(tmp_path))
    monkeypatch.setattr("sys.argv", [str(SCRIPT)])
    monkeypatch.syspath_prepend(SCRIPT.parent)
    return tmp_path / "runs.db"


def opened():
    page = AppTest.from_file(str(SCRIPT), default_timeout=60).run()
    assert not page.exception
    return page


def fastest(page):
    table = page.dataframe[0].value
    return dict(zip(table["case"], table["choice"], strict=True))


def plotted(page):
    traces = json.loads(page.get("plotly_chart")[0].proto.spec)["data"]
    return sorted(x for trace in traces if "hovertext" in trace for x in trace["x"])


def test_without_results_it_says_how_to_get_some_and_writes_nothing(store):
    page = opened()
    assert page.subheader[0].value == "No results yet"
    assert page.button[0].label == "Run the quick suite"
    assert not store.exists()


def test_a_bad_store_is_a_message(store):
    store.write_text("not a database" * 20)
    page = opened()
    assert "cannot be read" in page.error[0].value
    assert str(store) in page.text[0].value


def test_it_opens_on_the_default_store(store):
    write_store(store, *ROWS)
    page = opened()
    assert fastest(page) == {"conv": "inductor bf16", "[norm](x)": "eager fp32"}
    assert plotted(page) == [1, 1, 3]
    assert [tab.label for tab in page.tabs] == ["Trade-off", "Trials"]
    trials = page.dataframe[1].value
    assert list(trials["status"]) == ["ok", "ok", "unsupported", "ok"]
    assert (trials["kernels"][0], trials["message"][2]) == ("aten.conv3d", "No **bf16** here.")
    assert not any("norm" in element.value for element in [*page.markdown, *page.caption])


def test_it_opens_on_a_named_store(store, monkeypatch):
    other = write_store(store.with_name("other.db"), row(case="elsewhere"))
    monkeypatch.setattr("sys.argv", [str(SCRIPT), f"--store={other}"])
    assert list(fastest(opened())) == ["elsewhere"]


def test_filters_and_the_budget_change_the_answer(store):
    write_store(store, *ROWS)
    page = opened()
    page.multiselect("run").set_value(["run0"]).run()
    assert (fastest(page), plotted(page)) == ({"conv": "inductor bf16"}, [1, 3])
    page.selectbox("budget").set_value(1e-3).run()
    assert fastest(page) == {"conv": "eager fp32"}
    page.multiselect("backend").set_value(["onnxruntime"]).run()
    assert (fastest(page), plotted(page)) == ({"conv": "none"}, [])
    page.multiselect("precision").set_value(["bf16"]).run()
    assert "No trial matches" in page.info[0].value


def test_shapes_and_drift_appear_where_they_exist(store):
    shapes = [{"shape": shape, "status": "ok", "error": 1e-7} for shape in ("1x8", "32x8")]
    steps = [{"step": 1, "loss_error": 1e-7}]
    write_store(
        store,
        row(details={"shapes": shapes}),
        row(mode="train", details={"shapes": shapes[:1], "steps": steps}),
    )
    page = opened()
    assert [tab.label for tab in page.tabs] == ["Trade-off", "Trials", "Shapes", "Drift"]
    assert list(page.dataframe[2].value["shape"]) == ["1x8", "32x8"]
    assert len(page.get("plotly_chart")) == 2


def test_the_button_shows_progress_and_then_whatever_the_sweep_left(store, monkeypatch):
    halfway, go_on = threading.Event(), threading.Event()

    def sweep(target, *, store, progress, **_):
        progress(0, 2, "first")
        write_store(store, row(case=target))
        progress(1, 2, "second")
        halfway.set()
        go_on.wait(60)
        raise tk.UsageError("The disk is full.")

    monkeypatch.setitem(vars(tk), "sweep", sweep)
    page = opened()
    page.button[0].click().run()
    assert halfway.wait(60)
    page.run()
    assert page.button[0].disabled
    assert re.fullmatch(r"1 of 2 trials done, about \d+ s left. Now: second", page.text[0].value)
    go_on.set()
    deadline = time.monotonic() + 60
    while page.run().button[0].disabled and time.monotonic() < deadline:
        time.sleep(0.05)
    assert page.text[0].value == "The disk is full."
    assert list(fastest(page)) == ["quick"]


def test_viewing_results_never_imports_torch(store):
    write_store(store, *ROWS)
    script = f"""
import sys
from streamlit.testing.v1 import AppTest

sys.path.insert(0, {str(SCRIPT.parent)!r})
page = AppTest.from_file({str(SCRIPT)!r}, default_timeout=60).run()
assert page.get("plotly_chart") and not page.exception
assert "torch" not in sys.modules
"""
    done = python("-c", script)
    assert done.returncode == 0, done.stderr
