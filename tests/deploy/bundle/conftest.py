import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest


@pytest.fixture(scope="module", autouse=True)
def short_report():
    """Drawing the figures would take longer than all else in saving a small model."""
    with pytest.MonkeyPatch.context() as patch:
        stand_in = SimpleNamespace(html_report=lambda rows: f"{len(rows)} rows")
        patch.setitem(sys.modules, "toolkit.plots.report", stand_in)
        yield


@pytest.fixture
def released(tmp_path):
    """Returns a copy of a bundle that was saved in format 1."""
    stored = Path(__file__).parent / "format-1"
    return lambda runtime="onnxruntime": shutil.copytree(stored / runtime, tmp_path / runtime)
