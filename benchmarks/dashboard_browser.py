"""Starts a private dashboard server, and a Chromium browser to view it."""

import contextlib
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from playwright.sync_api import Page, sync_playwright

ROOT = Path(__file__).parents[1]
MARKS = ".scatterlayer .trace:has(.errorbar) .point"
_PATIENCE_S = 120
_BROWSER_START_S = 2  # It keeps the processor busy for a while after its first page is there.


@contextlib.contextmanager
def served(store: Path, script: str = "app") -> Iterator[str]:
    """Run `streamlit run app` on the store, and yield its address once it listens."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "streamlit", "run", script, "--server.headless=true"]
    command += ["--server.address=localhost", "--browser.gatherUsageStats=false"]
    command += [f"--server.port={port}", "--", f"--store={store}"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL) as server:
        try:
            deadline = time.monotonic() + _PATIENCE_S
            while not _listens(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit("The dashboard did not start: see its messages above.")
                time.sleep(0.1)
            yield f"http://localhost:{port}"
        finally:
            server.kill()


@contextlib.contextmanager
def tab(width: int = 1280, height: int = 800, **options: Any) -> Iterator[Page]:
    """Yield a page in a new browser with an empty cache."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    # Without a GPU, Chromium would emulate one, which is slower than drawing without it.
    flags: dict[str, Any] = {"executable_path": chromium, "args": ["--disable-gpu"]}
    with sync_playwright() as driver, driver.chromium.launch(**flags) as browser:
        page = browser.new_page(viewport={"width": width, "height": height}, **options)
        page.set_default_timeout(1e3 * _PATIENCE_S)
        page.wait_for_timeout(1e3 * _BROWSER_START_S)
        yield page


def settle(page: Page) -> None:
    """Wait until the script has ended and everything that it made is drawn."""
    page.locator(".st-key-menu").wait_for()
    page.wait_for_function(
        """() => document.querySelector('[data-test-script-state=notRunning]')
            && !document.querySelector('[data-testid=stSkeleton], .st-key-the_rest')
            && [...document.querySelectorAll('.stPlotlyChart')]
                .every(chart => chart.querySelector('svg'))"""
    )


def _listens(port: int) -> bool:
    try:
        socket.create_connection(("localhost", port)).close()
    except OSError:
        return False
    return True
