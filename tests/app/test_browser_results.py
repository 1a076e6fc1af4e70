"""An edited case file and two hosts, as the dashboard shows them in real Chromium."""

import os
import shlex
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest

import toolkit as tk
from tests.analysis.rows import ROOT, row, write_store
from tests.app.browser import chromium
from tests.jobs.waiting import until
from toolkit.analysis.wording import when

pytestmark = pytest.mark.slow

MODEL = """
import torch


class Model(torch.nn.Linear):
    def forward(self, tokens):
        return super().forward(tokens) * {gain} / {gain}


def get_init_inputs():
    return [8, 4]


def get_inputs():
    return [torch.randn(2, 8)]
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A case file is swept, edited so that fp16 overflows, and swept again."""
    folder = tmp_path_factory.mktemp("results")
    store, file = folder / "my runs.db", folder / "net.py"
    write_store(store, row("fast", speedup=2.0, host="alpha"), row("slow", host="beta", minute=1))
    how = {"store": store, "device": "cpu", "timing_budget": 0.01, "progress": False}
    runs = []
    for gain in (1, 1e9):
        file.write_text(MODEL.format(gain=gain))
        runs.append(tk.sweep(file, "eager", ["fp32", "fp16"], threads=[1, 2], **how))
    with socket.create_server(("localhost", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "toolkit", "app", f"--store={store}", f"--port={port}"]
    headless = os.environ | {"STREAMLIT_SERVER_HEADLESS": "true"}
    server = subprocess.Popen(command, cwd=ROOT, env=headless, stdout=subprocess.DEVNULL)

    def listening():
        assert server.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("localhost", port)) == 0

    try:
        until(listening)
        with chromium() as page:
            url = f"http://localhost:{port}"
            yield SimpleNamespace(page=page, url=url, store=store, old=runs[0], new=runs[1])
    finally:
        server.kill()
        server.wait()


def visit(site, path, awaited):
    """Open a page, and return its text once it is complete."""
    page = site.page
    page.goto(f"{site.url}/{path}")
    page.locator(awaited).or_(page.get_by_test_id("stException")).first.wait_for()
    page.wait_for_selector("[data-test-script-state=notRunning]", state="attached")
    assert not page.get_by_test_id("stException").all_inner_texts()
    return " ".join(page.get_by_test_id("stMain").text_content().split())


def version(run):
    return f"version of {when(run['created_at'].min())}"


@pytest.mark.parametrize("width", [390, 1280])
def test_compare_pairs_the_edited_case_and_flags_it(site, width):
    site.page.set_viewport_size({"width": width, "height": 900})
    text = visit(site, "compare", ".scatterlayer .point")
    assert "4 trials compared: 2 regressions." in text
    assert "Edited, and compared with the earlier version: net" in text
    assert "eager fp16: ok -> nonfinite. " in text


def test_scaling_draws_the_newest_version_unless_a_run_is_picked(site):
    for query, run in (("", site.new), (f"?run={site.old['run_id'][0]}", site.old)):
        assert version(run) in visit(site, f"scaling{query}", ".scatterlayer .point")
        drawn = site.page.evaluate(
            "document.querySelector('.js-plotly-plot').data.flatMap(t => t.customdata || [])"
        )
        assert {run_id for run_id, _ in drawn} == set(run["run_id"])


def test_each_host_has_its_own_choice(site):
    text = visit(site, "?case=conv", "[data-testid=stCode]")
    assert "conv (host alpha)" in text and "conv (host beta)" in text


def test_the_trials_commands_run_as_shown(site):
    trial = site.new.iloc[0]
    visit(site, f"trial?trial={trial['trial_key']}&of={trial['run_id']}", "text=tk.inference")
    blocks = site.page.get_by_test_id("stCode")
    repeat, deploy = (
        blocks.filter(has_text=text).first.inner_text() for text in ("opgauge sweep", "inference")
    )
    assert shlex.split(repeat)[-2:] == ["--store", str(site.store)]
    exec(deploy, names := {})
    assert names["model"](*names["case"].args).shape == (2, 4)
