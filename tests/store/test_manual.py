"""The examples of docs/files.md work as written, and docs/cli.md lists what the program has."""

import re
import shlex

import pytest
import typer

import toolkit as tk
from tests.analysis.rows import ROOT, row, write_store
from toolkit.cli import main
from toolkit.cli.program import program
from toolkit.runner.sweep_file.reader import read_sweep_file


def blocks(language):
    page = (ROOT / "docs/files.md").read_text()
    return re.findall(rf"```{language}\n(.*?)```", page, flags=re.DOTALL)


@pytest.fixture
def sweep_file(tmp_path):
    (tmp_path / "models").mkdir()
    model = "from torch import nn, randn\nModel = nn.GELU\nget_inputs = lambda: [randn(8)]"
    (tmp_path / "models/gelu.py").write_text(model)
    (tmp_path / "nightly.toml").write_text(*blocks("toml"))
    return tmp_path / "nightly.toml"


def test_the_sweep_file_names_three_backends(sweep_file):
    assert len(read_sweep_file(sweep_file).backends) == 3


@pytest.mark.slow
def test_the_sweep_file_runs(sweep_file, tmp_path):
    df = tk.sweep(sweep_file, "eager", store=tmp_path / "runs.db", timing_budget=0.01)
    assert set(df["status"]) == {"ok"}
    assert df["precision"].value_counts().to_dict() == {"fp32": 9, "fp16": 9}


def test_the_export_and_import_commands_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPGAUGE_HOME", str(tmp_path))
    write_store(tmp_path / "runs.db", row(), row(minute=1))
    for line in "".join(blocks("sh")).splitlines():
        assert main(shlex.split(line)[1:]) == 0
    assert tk.load("all.db").equals(tk.load())


def test_every_command_and_every_option_of_sweep_is_listed():
    page, commands = (ROOT / "docs/cli.md").read_text(), typer.main.get_command(program).commands
    flags = [flag for option in commands["sweep"].params for flag in option.opts if flag[0] == "-"]
    assert [name for name in [*commands, *flags] if not re.search(f"`{name}[` ]", page)] == []
