"""The dashboard as a user meets it: a real server, real sweeps and real Chromium."""

import os
import re
import socket
import subprocess
import sys
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import pandas as pd
import psutil
import pytest

import toolkit as tk
from tests.analysis.rows import ROOT
from tests.app.browser import chromium
from tests.jobs.waiting import living, until

pytestmark = pytest.mark.slow

# Its trials hang until the test lets them go, so a sweep is midway for as long as the test needs.
GATED = """
import os, time
import torch


class Model(torch.nn.Module):
    def forward(self, x):
        while not os.path.exists(__file__ + ".open"):
            time.sleep(0.1)
        return x.softmax(-1)


def get_inputs():
    return [torch.randn(16, 64)]
"""
MARKS = ".scatterlayer .trace:has(.errorbar) .point"


@pytest.fixture
def page():
    with chromium() as opened:
        yield opened


@pytest.fixture
def server(tmp_path):
    """`streamlit run app`, as someone who has never run Streamlit starts it at a desktop."""
    with socket.create_server(("localhost", 0)) as free:
        port = free.getsockname()[1]
    environment = os.environ | {
        "HOME": str(tmp_path),
        "OPGAUGE_HOME": str(tmp_path),
        "BROWSER": f"sh -c 'echo \"$0\" > {tmp_path}/opened' %s",
        # With no C++ compiler, Inductor and its minutes of compiling stay out of the suite.
        "CXX": "no-compiler",
    }
    command = [sys.executable, "-m", "streamlit", "run", "app", "--server.headless=false"]
    log = tmp_path / "server.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [*command, f"--server.port={port}"],
            cwd=ROOT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )

    def listening():
        assert process.poll() is None, log.read_text()
        connections = psutil.Process(process.pid).net_connections()
        return {c.laddr.ip for c in connections if c.status == psutil.CONN_LISTEN}

    try:
        assert until(listening) <= {"127.0.0.1", "::1"}
        url, store = f"http://localhost:{port}", tmp_path / "runs.db"
        yield SimpleNamespace(url=url, store=store, process=psutil.Process(process.pid))
    finally:
        process.kill()
        process.wait()


def button(page, name):
    return page.get_by_role("button", name=re.compile(rf"\b{name}$"))


def settle(page):
    """Streamlit replaces elements as it reruns, and a click on an old one is lost."""
    page.wait_for_function(
        """() => document.querySelector('[data-test-script-state=notRunning]')
            && !document.querySelector('[data-testid=stSkeleton], [data-stale=true]')
            && !document.querySelector('.st-key-the_rest')"""
    )
    assert not page.get_by_test_id("stException").all_inner_texts()


def expect_text(page, text):
    page.get_by_text(text).or_(page.get_by_test_id("stException")).first.wait_for()
    settle(page)


def enter(page, label, text):
    field = page.get_by_role("textbox", name=label, exact=True)
    field.fill(text)
    field.press("Enter")


def query(page):
    found = parse_qs(page.evaluate("location.search").removeprefix("?"))
    return {name: value for name, (value, *_) in found.items()}


def move_budget(page, key):
    before = query(page).get("budget")
    page.get_by_role("slider").press(key)
    until(lambda: query(page).get("budget") != before)
    settle(page)
    return float(query(page)["budget"])


def click_highest_mark(page):
    """Of the first panel. Gives the trial that has opened, if one has."""
    marks = page.locator(f".subplot.xy {MARKS}")
    boxes = marks.evaluate_all(
        """marks => {
            marks[0]?.scrollIntoView({block: "center"});
            return marks.map(mark => mark.getBoundingClientRect().toJSON());
        }"""
    )
    if boxes and "trial" not in query(page):
        box = min(boxes, key=lambda box: box["y"])
        page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2, steps=3)
        page.wait_for_timeout(500)
        if page.locator(".hovertext").count():  # Plotly clicks on what it hovers over.
            page.mouse.down()
            page.mouse.up()
            page.wait_for_timeout(3000)
    return query(page).get("trial")


def start_gated_sweep(page, case_file):
    """Fill in the form, start, and wait until the built-in case is done and the file's hangs."""
    case_file.write_text(GATED)
    expect_text(page, "9 trials: 1 case")
    assert "No C++ compiler" in page.locator(".st-key-backends").inner_text()
    page.locator(".st-key-backend-openvino label").first.click()
    expect_text(page, "6 trials: 1 case")
    page.locator(".st-key-backend-onnxruntime label").first.click()
    expect_text(page, "3 trials: 1 case")
    enter(page, "shape", "1x3x6x9x9")
    page.get_by_text("conv3d:shape=1x3x6x9x9").wait_for(state="attached")
    enter(page, "Case file or model", str(case_file))
    expect_text(page, "6 trials: 2 cases")
    page.locator(".st-key-form-precisions-cpu-False").get_by_text("fp16", exact=True).click()
    expect_text(page, "4 trials: 2 cases")
    button(page, "Start").click()
    expect_text(page, re.compile("2 of 4 trials done.*Now: gated"))


def test_from_an_empty_store_to_a_decision(page, server, tmp_path):
    opened = tmp_path / "opened"
    assert until(lambda: opened.exists() and opened.read_text()) == f"{server.url}/\n"
    hosts = set()
    page.context.on("request", lambda request: hosts.add(urlsplit(request.url).hostname))
    page.goto(server.url)
    page.locator(MARKS).first.wait_for()
    page.get_by_role("link", name="Measure this machine").click()
    start_gated_sweep(page, tmp_path / "gated.py")

    page.reload()
    expect_text(page, "2 of 4 trials done")
    until(lambda: page.locator(".st-key-sweep tbody tr").count() == 2)
    assert button(page, "Run the quick suite").first.is_disabled()
    (tmp_path / "gated.py.open").touch()
    expect_text(page, "The sweep finished: 4 ok")
    rows = tk.load(server.store)
    assert set(rows["case"]) == {"conv3d:shape=1x3x6x9x9", "gated"}

    page.get_by_role("link", name="See its trade-offs").click()
    until(lambda: page.locator(MARKS).count() == len(rows))
    settle(page)
    lines = page.get_by_test_id("stCode").filter(has_text="tk.inference(")
    until(lambda: lines.count() == 2)
    assert move_budget(page, "Home") < rows["error"].min()
    until(lambda: lines.count() == 0)
    while (budget := move_budget(page, "ArrowRight")) < 1e-6:
        pass
    assert set(rows.loc[rows["error"] <= budget, "precision"]) == {"fp32"}
    until(lambda: lines.filter(has_text='precision="fp32"').count() == 2)
    settle(page)

    with page.expect_download() as download:
        page.get_by_test_id("stDownloadButton").get_by_text("CSV").first.click()
    assert list(pd.read_csv(download.value.path())["choice"]) == ["eager fp32"] * 2

    (opened,) = rows[rows["trial_key"] == until(lambda: click_highest_mark(page))].itertuples()
    assert (opened.family, opened.precision) == ("conv3d", "bf16")
    expect_text(page, "Timing samples")
    assert hosts - {None} == {"localhost"}
    assert not any("libtorch" in mapped.path for mapped in server.process.memory_maps())


def test_no_process_outlives_a_cancel_from_another_tab_or_a_killed_server(page, server, tmp_path):
    def started():
        return [child.pid for child in server.process.children(recursive=True)]

    page.goto(f"{server.url}/run")
    start_gated_sweep(page, tmp_path / "gated.py")
    pids = started()
    assert len(living(pids)) >= 3  # The supervisor, the sweep and its worker.
    other = page.context.new_page()
    other.goto(f"{server.url}/run")
    button(other, "Cancel").click()
    expect_text(page, "The sweep was cancelled. Kept 2 finished rows.")
    other.close()
    assert not living(pids)
    assert list(tk.load(server.store)["status"]) == ["ok", "ok"]

    button(page, "Run the quick suite").first.click()
    expect_text(page, re.compile(r"[1-9]\d* of 45 trials done"))
    pids = started()
    assert len(living(pids)) >= 3
    server.process.kill()
    until(lambda: not living(pids))
    rows = tk.load(server.store)[2:]
    assert rows["case"].iloc[0] == "conv3d/small" and "crash" not in set(rows["status"])
