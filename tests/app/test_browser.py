import os
import shutil
import socket
import subprocess
import sys
import time
from urllib.parse import urlsplit

import psutil
import pytest

import toolkit as tk
from tests.analysis.rows import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture
def page():
    playwright = pytest.importorskip("playwright.sync_api", reason="needs playwright")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("needs chromium on PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium)
        yield browser.new_page(viewport={"width": 1440, "height": 1000})
        browser.close()


@pytest.fixture
def server(tmp_path):
    """`streamlit run app`, as someone who has never run Streamlit starts it at a desktop."""
    with socket.create_server(("localhost", 0)) as free:
        port = free.getsockname()[1]
    environment = os.environ | {
        "HOME": str(tmp_path),
        "OPGAUGE_HOME": str(tmp_path),
        "BROWSER": "true",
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
    try:
        deadline = time.monotonic() + 60
        while not (addresses := _listening(process.pid)):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        assert addresses <= {"127.0.0.1", "::1"}
        yield f"http://localhost:{port}"
    finally:
        process.kill()
        process.wait()


def _listening(pid):
    connections = psutil.Process(pid).net_connections()
    return {c.laddr.ip for c in connections if c.status == psutil.CONN_LISTEN}


def test_a_click_runs_the_quick_suite_and_plots_it(page, server, tmp_path):
    hosts = set()
    page.on("request", lambda request: hosts.add(urlsplit(request.url).hostname))
    page.set_default_timeout(120_000)
    page.goto(server)
    page.get_by_text("No results yet").wait_for()
    page.get_by_role("button", name="Run the quick suite").click()
    page.get_by_text("left. Now:").wait_for()
    page.get_by_text("The quick suite finished").wait_for(timeout=600_000)
    markers = page.locator(".scatterlayer .trace:has(.errorbar) .point")
    markers.first.wait_for()

    rows = tk.load(tmp_path / "runs.db")
    assert markers.count() == (rows["speedup"].notna() & (rows["error"] < float("inf"))).sum() > 0
    for case in set(rows["case"]):
        assert page.locator(".annotation-text", has_text=case).count() == 1
    assert hosts - {None} == {"localhost"}
