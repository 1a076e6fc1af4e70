"""Scripts written for the release keep their flags and exit codes."""

import signal
import threading
import time

import pytest

import toolkit as tk
from tests.release.surface import flags, released
from toolkit.cli import main

FLAGS = released("flags")
CASE_FILE = """
import os, pathlib, time
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        {body}

def get_inputs():
    return [torch.linspace(1, 2, 32).reshape(4, 8)]
"""


@pytest.fixture
def opgauge(tmp_path, monkeypatch):
    """Gives a command's exit code. Its files and its default store are in a folder of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPGAUGE_HOME", str(tmp_path))

    def run(line, forward="return x * 2"):
        (tmp_path / "model.py").write_text(CASE_FILE.format(body=forward))
        return main(line.split())

    return run


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_keeps_its_flags_and_their_defaults(command):
    before, now = FLAGS[command], flags(*command.split())
    assert {flag: now.get(flag) for flag in before} == before
    assert [flag for flag in now.keys() - before if "required" in now[flag]] == []


def test_the_version_is_printed(opgauge, capfd):
    assert opgauge("--version") == 0
    assert capfd.readouterr().out == f"opgauge {tk.__version__}\n"


@pytest.mark.parametrize(
    "line",
    [
        "results --store case-rows.db --run last --format table",
        "results --store case-rows.db --run release --format json",
        "results --store case-rows.db --table shapes --format csv",
        "export rows.parquet --store case-rows.db",
        "export rows.csv --store case-rows.db",
        "export report.html --store case-rows.db",
        "import case-rows.db",
        "compare case-rows.db case-rows.db --check",
    ],
)
def test_a_finished_command_exits_with_0(line, opgauge, released_store):
    assert opgauge(line) == 0


@pytest.mark.parametrize(
    "line",
    [
        "no-such-command",
        "sweep",
        "sweep quick --no-such-flag",
        "sweep no-such-family",
        pytest.param("sweep missing.py", marks=pytest.mark.slow),
        "sweep quick -p fp17",
        "sweep quick --max-trials 1",
        "results --store model.py",
        "app --store model.py",
        "scan no-such-family",
        "explain no-such-family",
        "repair conv3d/small -p fp32",
        "compare missing.db missing.db",
        "export rows.unknown",
        "import missing.csv",
    ],
)
def test_a_wrong_call_exits_with_2_and_says_why(line, opgauge, capfd):
    assert opgauge(line) == 2
    out, err = capfd.readouterr()
    assert err.strip() and "Traceback" not in err and not out


@pytest.mark.slow
def test_a_case_file_that_raises_exits_with_2(opgauge, tmp_path):
    (tmp_path / "broken.py").write_text("raise RuntimeError('no weights')")
    assert opgauge("sweep broken.py -b eager -p fp32") == 2


@pytest.mark.slow
def test_a_failed_row_exits_with_1_only_under_check(opgauge):
    line, overflow = "sweep model.py -b eager -p fp16 --device cpu", "return x * 2**20 / 2**20"
    assert opgauge(line, overflow) == 0
    assert opgauge(f"{line} --check --resume", overflow) == 1
    assert tk.load()["status"].tolist() == ["nonfinite"]


def test_compare_exits_with_1_only_under_its_gates(opgauge, released_store):
    rows = tk.load(released_store)
    rows.assign(status="inaccurate").to_csv("worse.csv", index=False)
    rows[1:].to_csv("fewer.csv", index=False)
    assert opgauge("compare case-rows.db worse.csv") == 0
    assert opgauge("compare case-rows.db worse.csv --check") == 1
    assert opgauge("compare case-rows.db fewer.csv --check") == 0
    assert opgauge("compare case-rows.db fewer.csv --strict") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("doctor", 0),
        ("sweep model.py -b eager -p fp32 --device cpu --timing-budget 0.001 --check", 0),
        ("explain model.py", 0),
        ("repair model.py --timing-budget 0.001", 0),
        ("scan conv_norm_pool -n 2 --check", 0),
        ("scan conv_norm_pool -n 2 -b eager:cuda_graphs=true --device cpu", 0),
        ("scan conv_norm_pool -n 2 -b eager:cuda_graphs=true --device cpu --check", 1),
    ],
)
def test_a_command_that_runs_trials_has_its_exit_code(line, code, opgauge):
    assert opgauge(line) == code


@pytest.mark.slow
def test_explain_exits_with_1_if_the_model_crashes(opgauge):
    assert opgauge("explain model.py", "os._exit(3)") == 1


@pytest.mark.slow
def test_repair_exits_with_1_if_the_budget_is_not_met(opgauge):
    assert opgauge("repair model.py --budget 1e-12 --timing-budget 0.001", "return x.exp()") == 1


@pytest.mark.slow
def test_ctrl_c_exits_with_130(opgauge, tmp_path):
    started, over = tmp_path / "started", threading.Event()

    def interrupt():
        while not (started.exists() or over.is_set()):
            time.sleep(0.05)
        if not over.is_set():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    # A shell starts background jobs with Ctrl-C ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt, daemon=True).start()
    hang = f"pathlib.Path({str(started)!r}).touch(); time.sleep(600)"
    try:
        assert opgauge("sweep model.py -b eager -p fp32 --timeout 60", hang) == 130
    finally:
        over.set()
        signal.signal(signal.SIGINT, handler)
