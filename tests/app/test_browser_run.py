"""The Run page in real Chromium, on one server with real sweeps."""

import re
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from streamlit.proto.BackMsg_pb2 import BackMsg

import toolkit as tk
from tests.app.browser import chromium
from tests.app.test_browser import GATED, MARKS, button, enter, expect_text, settle
from tests.jobs.waiting import until

pytestmark = pytest.mark.slow

MODEL = "Case file or model"
LINEAR = """
import torch


def Model():
    return torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 4))


def get_inputs():
    return [torch.randn(8, 16)]
"""
CAUSE = "the real cause, " + "at length, " * 12 + "**to** its end"
NOISY = f"""
import atexit, sys

atexit.register(print, "closing the log", file=sys.stderr)
print("1/3 loading", file=sys.stderr)
raise ValueError({CAUSE!r})
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    pytest.importorskip("playwright", reason="needs playwright")
    from benchmarks.dashboard_browser import served

    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPGAUGE_HOME", str(home))
        patch.setenv("CXX", "no-compiler")  # It keeps Inductor's minutes of compiling out.
        with served(home / "runs.db") as url, chromium() as first:
            yield SimpleNamespace(url=url, store=home / "runs.db", context=first.context)


@pytest.fixture
def page(server):
    yield visit(server.context.new_page(), f"{server.url}/run")
    for tab in server.context.pages[1:]:
        tab.close()


def visit(page, url):
    page.goto(url)
    expect_text(page, "The same in a terminal")
    return page


def command(page):
    return page.get_by_test_id("stCode").filter(has_text="--store").text_content()


def expect_command(page, text, present=True):
    until(lambda: (text in command(page)) == present)
    settle(page)


def control(page, name):
    return page.locator(f".st-key-form-{name}")


def choose(page, name, option):
    control(page, name).get_by_text(option, exact=True).click()


def keep_only(page, backend, *precisions):
    for other in {"eager", "onnxruntime", "openvino"} - {backend}:
        if f"-b {other}" in command(page):
            page.locator(f".st-key-backend-{other} label").first.click()
            expect_command(page, f"-b {other}", present=False)
    for other in set(re.search(r"-p (\S+)", command(page))[1].split(",")) - set(precisions):
        before = command(page)
        choose(page, f"precisions-cpu-{'--mode train' in before}", other)
        expect_command(page, before, present=False)
    page.get_by_role("spinbutton", name="Timing per trial").fill("0.01")
    page.keyboard.press("Enter")
    expect_command(page, "--timing-budget")


def start(page, server, ending):
    """Start, wait for the ending, and return the new rows."""
    known = len(tk.load(server.store)) if server.store.exists() else 0
    button(page, "Start").click()
    button(page, "Cancel").wait_for()
    expect_text(page, ending)
    return tk.load(server.store)[known:] if server.store.exists() else []


def test_a_grid_runs_what_was_typed_without_its_illegal_part_and_survives_a_reload(page, server):
    enter(page, "shape", "1x3x6x8x8")
    expect_command(page, "shape=1x3x6x8x8")
    enter(page, "padding", "2")
    expect_command(page, "padding=2 ")
    page.get_by_text("Grid", exact=True).click()
    for name, value in {"filters": 2, "kernel": 3, "groups": 3}.items():
        field = control(page, f"conv3d-{name}-several").locator("input")
        field.press_sequentially(str(value))
        field.press("Enter")
        expect_command(page, f"{name}={value}")
        field.press("Escape")
    expect_text(page, "2 of 8 combinations cannot run")
    expect_text(page, "groups must divide the 3 input channels and the 2 filters")
    keep_only(page, "eager", "fp32")

    filled = command(page)
    page.reload()
    expect_text(page, "6 trials: 6 cases")
    assert command(page) == filled
    rows = start(page, server, "The sweep finished: 6 ok")
    assert set(rows["case"]) == {
        f"conv3d:shape=1x3x6x8x8:filters={filters}:kernel={kernel}:padding=2:groups={groups}"
        for filters, groups in [(6, 1), (6, 3), (2, 1)]
        for kernel in (6, 3)
    }

    page.get_by_role("link", name="Compare").click()
    page.wait_for_url("**/compare*")
    settle(page)
    page.go_back()
    expect_text(page, "6 trials: 6 cases")
    assert command(page) == filled


def test_an_onnx_file_in_quotes_is_scored_in_int8_on_its_data_and_alone(page, server, tmp_path):
    (folder := tmp_path / "my models").mkdir()
    model, data = folder / "linear.onnx", folder / "data.npz"
    program = torch.nn.Linear(16, 4).eval(), (torch.randn(8, 16),)
    torch.onnx.export(*program, model, input_names=["x"], dynamo=True)
    np.savez(data, x=np.random.default_rng(0).normal(size=(32, 16)).astype("float32"))
    enter(page, MODEL, f'"{model}"')
    enter(page, "Data", f"'{data}'")
    expect_command(page, "data=")
    control(page, "metric").locator("input").click()
    page.get_by_role("option", name="cosine").click()
    expect_command(page, "metric=cosine")
    keep_only(page, "onnxruntime", "int8")
    (row,) = start(page, server, "The sweep finished: 1 ok").itertuples()
    assert (row.case, row.precision, row.metric, row.examples) == ("linear", "int8", "cosine", 32)


def test_a_refusal_gives_its_whole_cause_and_not_what_the_file_printed(page, server, tmp_path):
    (file := tmp_path / "noisy.py").write_text(NOISY)
    enter(page, MODEL, str(file))
    expect_command(page, "noisy.py")
    page.set_viewport_size({"width": 390, "height": 800})
    assert not len(start(page, server, "The sweep cannot run"))
    panel = page.locator(".st-key-sweep")
    assert not re.search("closing the log|1/3|1 of 3", panel.inner_text())
    cause = panel.get_by_test_id("stText").filter(has_text=CAUSE)
    assert cause.evaluate("text => text.scrollWidth <= text.clientWidth")


def test_a_failed_trial_s_name_and_message_can_be_read_in_full(page, server, tmp_path):
    (file := tmp_path / f"{'a_long_name_' * 9}.py").write_text(
        LINEAR.replace("import torch", "import os, torch; print('last words'); os.abort()")
    )
    enter(page, MODEL, str(file))
    expect_command(page, file.name)
    keep_only(page, "eager", "fp32")
    page.set_viewport_size({"width": 390, "height": 800})
    (row,) = start(page, server, "Why trials are not ok").itertuples()
    text = page.locator(".st-key-sweep").get_by_test_id("stText").filter(has_text=row.message)
    assert file.stem in text.inner_text()
    assert text.evaluate("text => text.scrollWidth <= text.clientWidth")
    expect_text(page, "The sweep finished")


def test_a_second_tab_follows_a_training_sweep_to_its_drift(page, server, tmp_path):
    source = GATED.replace("def forward", "def __init__(self):\n        {}\n\n    def forward")
    source = source.format("super().__init__(); self.layer = torch.nn.Linear(64, 8)")
    source = source.replace("x.softmax(-1)", "self.layer(x)") + "print('1/3 loading')"
    (file := tmp_path / "gated.py").write_text(source)
    enter(page, MODEL, str(file))
    choose(page, "mode", "train")
    expect_command(page, "--mode train")
    keep_only(page, "eager", "amp-bf16")
    button(page, "Start").click()
    expect_text(page, "0 of 1 trials done")

    other, errors, ticks = server.context.new_page(), [], []
    other.on("pageerror", lambda error: errors.append(str(error)))

    def relay(socket):
        """A timer's run that names another page makes the browser clear the page under it."""
        upstream = socket.connect_to_server()

        def send(data):
            if (message := BackMsg.FromString(data)).rerun_script.fragment_id:
                ticks.append(message)
                if len(ticks) == 1:
                    message.rerun_script.page_script_hash = ""
            upstream.send(message.SerializeToString())

        socket.on_message(send)

    other.route_web_socket(re.compile("stream"), relay)
    other.goto(f"{server.url}/run")
    until(lambda: other.title() and (errors or len(ticks) > 2))
    (tmp_path / "gated.py.open").touch()
    assert not errors
    expect_text(other, "The sweep finished: 1 ok")
    page.get_by_role("link", name="See the drift in training").click()
    expect_text(page, "Drift in training")


def test_a_tuning_draws_its_frontier_and_only_this_machine_gets_its_bundle(page, server, tmp_path):
    (file := tmp_path / "linear.py").write_text(LINEAR)
    enter(page, MODEL, str(file))
    choose(page, "task", "Tune")
    expect_command(page, "opgauge tune")
    button(page, "Start").click()
    page.locator(f".st-key-sweep {MARKS}").first.wait_for()
    assert button(page, "Cancel").is_visible()
    usable = "tool == 'tune' and status == 'ok' and error < 0.01 and not emulated"
    until(lambda: {"onnxruntime", "openvino"} & set(tk.load(server.store).query(usable)["backend"]))
    until(lambda: page.locator(f".st-key-sweep {MARKS}").count() > 1)
    button(page, "Finish with the best so far").click()
    expect_text(page, "within the budget of 0.01 on error")
    with page.expect_download() as download:
        button(page, "Download the bundle").click()
    with zipfile.ZipFile(download.value.path()) as archive:
        archive.extractall(tmp_path)
    case = tk.load_case(file)
    got = tk.load_bundle(tmp_path / "bundle")(*case.args)
    torch.testing.assert_close(got.float(), case.model(*case.args), atol=0.02, rtol=0.02)

    # Chromium takes this name to loopback, and the server takes it for another machine's.
    link = page.url.replace("localhost", "elsewhere.localhost")
    visitor = server.context.new_page()
    visitor.goto(f"{link}&form-model={file}&form-models=minilm&start=1")
    expect_text(visitor, "Files and hub models can be named only")
    expect_text(visitor, "Choose one case to tune")
    assert button(visitor, "Start").is_disabled()
    for absent in (MODEL, "Real models", "Download the bundle", "Cancel"):
        assert not visitor.get_by_text(absent).count()
