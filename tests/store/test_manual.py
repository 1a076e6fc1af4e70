"""The manual's sweep file, and its export and import commands, work as written."""

import re
import shlex

import pytest

import toolkit as tk
from tests.analysis.rows import ROOT, row, write_store
from toolkit.cli import main
from toolkit.runner.sweep_file.reader import read_sweep_file


def first_block(page, heading):
    section = (ROOT / "docs" / page).read_text().split(f"# {heading}\n")[1]
    return re.search(r"```\w+\n(.*?)```", section, flags=re.DOTALL)[1]


@pytest.fixture
def sweep_file(tmp_path):
    (tmp_path / "models").mkdir()
    model = "from torch import nn, randn\nModel = nn.GELU\nget_inputs = lambda: [randn(8)]"
    (tmp_path / "models/gelu.py").write_text(model)
    (tmp_path / "nightly.toml").write_text(first_block("reference.md", "Sweep files"))
    return tmp_path / "nightly.toml"


def test_the_sweep_file_names_three_backends(sweep_file):
    assert len(read_sweep_file(sweep_file).backends) == 3


@pytest.mark.slow
def test_the_sweep_file_runs(sweep_file, tmp_path):
    df = tk.sweep(sweep_file, "eager", store=tmp_path / "runs.db", timing_budget=0.01)
    assert set(df["status"]) == {"ok"}
    assert df["precision"].value_counts().to_dict() == {"fp32": 6, "fp16": 6}


def test_the_export_and_import_commands_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPGAUGE_HOME", str(tmp_path))
    write_store(tmp_path / "runs.db", row(), row(minute=1))
    for line in first_block("results.md", "Export and import").splitlines():
        assert main(shlex.split(line)[1:]) == 0
    assert tk.load("all.db").equals(tk.load())
