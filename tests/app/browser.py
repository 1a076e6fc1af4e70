"""Real Chromium, for the tests that need to see a page."""

import contextlib
import shutil
from pathlib import Path

import pytest

from tests.jobs.waiting import PATIENCE_S


@contextlib.contextmanager
def chromium():
    playwright = pytest.importorskip("playwright.sync_api", reason="needs playwright")
    with playwright.sync_playwright() as driver:
        path = shutil.which("chromium") or shutil.which("chromium-browser")
        if not path and not Path(driver.chromium.executable_path).exists():
            pytest.skip("needs chromium on PATH, or `playwright install chromium`")
        browser = driver.chromium.launch(executable_path=path)
        page = browser.new_context(viewport={"width": 1440, "height": 1000}).new_page()
        page.context.set_default_timeout(PATIENCE_S * 1000)
        try:
            yield page
        finally:
            browser.close()
