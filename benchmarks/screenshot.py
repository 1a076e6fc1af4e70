"""Retake docs/dashboard.png from the recorded runs: `python -m benchmarks.screenshot`."""

import tempfile
from pathlib import Path
from urllib.parse import urlencode

from benchmarks.dashboard_browser import MARKS, ROOT, served, settle, tab

_CASES = ["conv3d/valid", "fc_add_layer_norm/broadcast", "instance_norm/3d", "softmax_linear/h4"]
_VIEW = {"source": "recorded", "mode": "forward", "case": _CASES, "budget": "1e-3"}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "runs.db")
        with served(store) as address, tab(1440, 1260) as page:
            page.goto(f"{address}/?{urlencode(_VIEW, doseq=True)}")
            page.locator(MARKS).first.wait_for()
            settle(page)
            page.add_style_tag(content=".st-key-store { display: none; }")  # A temporary path.
            page.wait_for_timeout(2000)
            page.screenshot(path=ROOT / "docs" / "dashboard.png")


if __name__ == "__main__":
    main()
