import ctypes
import os
import signal
import subprocess
import sys
import time

import pandas as pd
import psutil
import pytest
import torch
from torch import nn

import toolkit as tk
from toolkit.backends import Backend, Compiled

X = torch.linspace(-1, 1, 8)


@pytest.fixture
def sweep(tmp_path):
    settings = {"store": tmp_path / "runs.db", "timing_budget": 0.01, "device": "cpu"}
    return lambda *args, **kwargs: tk.sweep(*args, **settings | kwargs)


class Misbehaving(nn.Module):
    """Fails in float16 alone, so that the reference and the other precisions are sound."""

    def __init__(self, how):
        super().__init__()
        self.how = how

    def forward(self, x):
        print("chatter that must not reach the pipe")
        if x.dtype == torch.float16:
            {
                "segfault": lambda: ctypes.string_at(0),
                "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
                "hangs": lambda: time.sleep(600),
                "exits": lambda: sys.exit(3),
            }[self.how]()
        return x.sin()


class Independent(Backend):
    name = "independent"

    def compile(self, program):
        return Compiled(torch.sin)


def test_each_failure_is_one_row_and_the_sweep_goes_on(sweep, tmp_path):
    cases = [tk.Case(Misbehaving(how), X, name=how) for how in ("segfault", "killed", "exits")]
    df = sweep(cases, "eager", ["fp16", "fp32"])
    assert df["status"].tolist() == ["crash", "ok", "crash", "ok", "error", "ok"]
    assert "SIGSEGV" in df.loc[0, "message"]
    assert "out of memory" in df.loc[2, "message"]
    pd.testing.assert_frame_equal(df, tk.load(tmp_path / "runs.db"))


def test_a_hang_in_eager_times_out_eager_alone(sweep):
    df = sweep(tk.Case(Misbehaving("hangs"), X), [Independent(), "eager"], "fp16", timeout=8)
    assert df["status"].tolist() == ["ok", "timeout"]
    assert df.loc[1, "stage"] == "run"


def test_rows_are_committed_as_they_finish_and_survive_an_interrupt(sweep, tmp_path):
    def interrupt(done, total, label):
        assert (len(tk.load(tmp_path / "runs.db")), total) == (done, 3)
        if done == 2:
            raise KeyboardInterrupt

    others = set(psutil.Process().children())
    with pytest.raises(KeyboardInterrupt):
        sweep(tk.Case(torch.sin, X), "eager", "fp32,fp16,bf16", progress=interrupt)
    assert tk.load(tmp_path / "runs.db")["precision"].tolist() == ["fp32", "fp16"]
    assert set(psutil.Process().children()) <= others


def test_the_callers_model_and_inputs_never_change(sweep):
    model, x = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(8, 2)), X.clone()
    weight = model[1].weight.detach().clone()
    df = sweep(tk.Case(model, x), "eager,onnxruntime", "bf16", mode="train")
    assert df["status"].tolist() == ["ok", "unsupported"]
    assert df.loc[0, "mutates_inputs"]
    assert torch.equal(x, X)
    assert torch.equal(model[1].weight, weight)
    assert model[1].weight.grad is None


def test_a_device_that_is_not_here_gives_rows_with_the_remedy(sweep):
    df = sweep("conv3d/small", "eager", "fp32", device="cuda:63")
    assert df["status"].tolist() == ["unavailable"]
    assert "CUDA" in df.loc[0, "message"]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"precisions": "fp61"}, "did you mean 'fp"),
        ({"precisions": "float16"}, "did you mean 'fp16'"),
        ({"precisions": []}, "No precision"),
        ({"mode": "backwards"}, "did you mean 'backward'"),
        ({"device": "gpu"}, "Unknown device"),
        ({"timeout": 0}, "timeout must be a positive number"),
        ({"threads": 0}, "threads must be"),
        ({"rtol": -1}, "rtol must be"),
    ],
)
def test_a_wrong_call_stops_before_anything_is_written(sweep, tmp_path, options, complaint):
    with pytest.raises(tk.UsageError, match=complaint):
        sweep("conv3d/small", "eager", **options)
    assert not list(tmp_path.iterdir())


UNGUARDED = """
import os, time, torch, toolkit as tk
print("script ran")
SHIFT = torch.ones(8)

class Net(torch.nn.Module):
    def forward(self, x):
        if os.path.exists("hang"):
            open("pid", "w").write(str(os.getpid()))
            time.sleep(600)
        return torch.tanh(x + SHIFT)

df = tk.sweep(tk.Case(Net(), torch.randn(8)), "eager", "bf16", store="r.db", timing_budget=0.01)
print(*df["status"])
"""


@pytest.mark.parametrize("command", [["script.py"], ["-c", "import script"]])
def test_a_script_without_a_guard_runs_once(tmp_path, command):
    (tmp_path / "script.py").write_text(UNGUARDED)
    done = subprocess.run([sys.executable, *command], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "script ran\nok\n", done.stderr
    assert "1/1" in done.stderr
    assert "left" in done.stderr


def test_a_worker_dies_with_its_killed_parent(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED)
    (tmp_path / "hang").touch()
    parent = subprocess.Popen([sys.executable, "script.py"], cwd=tmp_path)
    pid = tmp_path / "pid"
    while parent.poll() is None and not (pid.exists() and pid.read_text()):
        time.sleep(0.05)
    worker = psutil.Process(int(pid.read_text()))
    parent.kill()
    parent.wait()
    _, alive = psutil.wait_procs([worker], timeout=5)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


def test_a_fresh_worker_can_compile_after_its_first_reference(sweep):
    df = sweep("conv3d/small", "eager,inductor", "fp32")
    assert df["status"].tolist() == ["ok", "ok"], df["message"].tolist()
