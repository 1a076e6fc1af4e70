"""Retake docs/dashboard.png from the recorded runs: `python -m benchmarks.screenshot`."""

import tempfile
from pathlib import Path

from benchmarks.dashboard_browser import MARKS, ROOT, served, settle, tab


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "runs.db")
        with served(store) as address, tab(1440, 1070) as page:
            page.goto(address)
            page.locator(MARKS).first.wait_for()
            settle(page)
            page.add_style_tag(content=".st-key-store { display: none; }")  # A temporary path.
            page.wait_for_timeout(2000)
            page.screenshot(path=ROOT / "docs" / "dashboard.png")


if __name__ == "__main__":
    main()
