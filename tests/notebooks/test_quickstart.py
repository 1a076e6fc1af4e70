import json

import pytest

import toolkit as tk
from tests.analysis.rows import ROOT

NOTEBOOK = ROOT / "notebooks" / "quickstart.ipynb"


def test_the_notebook_stores_no_outputs():
    cells = [c for c in json.loads(NOTEBOOK.read_text())["cells"] if c["cell_type"] == "code"]
    assert cells
    assert not any(cell["outputs"] or cell["execution_count"] for cell in cells)


@pytest.mark.slow
def test_the_notebook_sweeps_a_class_of_its_own_and_plots_it(tmp_path, monkeypatch):
    nbclient = pytest.importorskip("nbclient", reason="needs nbclient")
    nbformat = pytest.importorskip("nbformat", reason="needs nbformat")
    monkeypatch.setenv("OPGAUGE_HOME", str(tmp_path))
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=600)

    rows = tk.load(tmp_path / "runs.db")
    assert list(rows.loc[rows["precision"] == "fp32", "status"]) == ["ok", "ok"]
    shown = [out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", [])]
    (figure,) = (data[kind] for data in shown for kind in data if "plotly" in kind)
    points = sum(len(trace["x"]) for trace in figure["data"] if "hovertext" in trace)
    assert points == rows["speedup"].notna().sum()
