"""Whatever a trial does to its worker costs one row, and nothing outlives the sweep."""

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
from toolkit.judge.shadow import Shadow

X = torch.linspace(-1, 1, 8)


def poison():
    """As after a device-side assert: this call fails, and so does every later one."""

    def fail(*args, **kwargs):
        raise RuntimeError("CUDA error: device-side assert triggered")

    torch.Tensor.add = torch.Tensor.sin = fail
    fail()


class Misbehaving(nn.Module):
    """Fails in float16 alone, so that the other precisions are sound."""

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
                "greedy": lambda: torch.empty(2**50),
                "poisons": poison,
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
    assert "in forward" in df.loc[0, "traceback"]
    assert "out of memory" in df.loc[2, "message"]
    pd.testing.assert_frame_equal(df, tk.load(tmp_path / "runs.db"))


@pytest.mark.slow
def test_a_hang_in_eager_times_out_eager_alone(sweep):
    df = sweep(tk.Case(Misbehaving("hangs"), X), [Independent(), "eager"], "fp16", timeout=8)
    assert df["status"].tolist() == ["ok", "timeout"]
    assert df.loc[1, "stage"] == "run"


@pytest.mark.slow
def test_a_refused_allocation_or_a_poisoned_process_is_blamed_on_its_own_trial(sweep):
    cases = [tk.Case(Misbehaving(how), X, name=how) for how in ("greedy", "poisons")]
    df = sweep(cases, [Independent(), "eager"], ["fp16", "fp32"])
    assert df["status"].tolist() == ["ok", "crash", "ok", "ok", "ok", "error", "ok", "ok"]
    assert "out of memory" in df.loc[1, "message"]
    assert "device-side assert" in df.loc[5, "message"]


@pytest.mark.gpu
def test_a_real_device_side_assert_costs_one_row(sweep):
    def gather(x):
        return x[torch.full((1,), 99 if x.dtype == torch.float16 else 0, device=x.device)] + x

    df = sweep(tk.Case(gather, X), "eager", ["fp16", "fp32"], device="cuda:0")
    assert df["status"].tolist() == ["error", "ok"]


@pytest.mark.slow
def test_a_reference_that_kills_the_worker_is_tried_twice_at_most(sweep, tmp_path):
    def noting(x, notes=str(tmp_path / "tries")):
        with open(notes, "a") as file:  # noqa: PTH123
            file.write(".")
        return ctypes.string_at(0) if isinstance(x, Shadow) else x.sin()

    df = sweep([tk.Case(noting, X), tk.Case(torch.sin, X)], "eager", "fp32,fp16,bf16")
    assert df["status"].tolist() == ["crash"] * 3 + ["ok"] * 3
    assert df["stage"].tolist()[:3] == ["reference"] * 3
    assert (tmp_path / "tries").read_text() == ".."


@pytest.mark.slow
@pytest.mark.parametrize("in_reference", [True, False])
def test_a_kill_that_does_not_recur_costs_one_row(sweep, tmp_path, in_reference):
    def once(x, note=tmp_path / "killed"):
        if isinstance(x, Shadow) == in_reference and not note.exists():
            note.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return x.sin()

    df = sweep(tk.Case(once, X), "eager", "fp32,fp16")
    assert df["status"].tolist() == ["crash", "ok"]
    assert df.loc[1, "speedup"] > 0


def test_a_worker_that_dies_in_an_optional_measurement_keeps_its_finished_trial(sweep):
    class BreaksTheRoofline(Independent):
        def compile(self, program):
            torch.nn.functional.conv2d = lambda *args: os.abort()
            return super().compile(program)

    (row,) = sweep(tk.Case(torch.sin, X), BreaksTheRoofline(), "fp32").to_dict("records")
    assert (row["status"], row["speedup"] > 0) == ("ok", True)
    assert pd.isna(row["roofline_share"])


FROM_A_THREAD = """
import threading, toolkit as tk

sweep, planned = tk.sweep, threading.Event()

def progress(done, total, label):
    planned.set()
    threading.main_thread().join()

def work():
    sweep(["a.py", "b.py"], "eager", "fp32", store="r.db", timing_budget=0.01, progress=progress)
    planned.set()

threading.Thread(target=work).start()
planned.wait(300)
"""
PREPARES_ITS_SURROUNDINGS = """
import os, torch

torch.library.define("once::nothing", "(Tensor x) -> Tensor")

class Model(torch.nn.Module):
    def forward(self, x):
        assert os.environ["PREPARED"] and os.getcwd().endswith("data")
        return x.sin()

def get_inputs():
    os.environ["PREPARED"] = "1"
    os.chdir(os.path.dirname(__file__) + "/data")
    return [torch.randn(8)]
"""


@pytest.mark.slow
def test_a_file_may_prepare_its_surroundings_and_a_sweep_outlive_the_main_thread(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "a.py").write_text(PREPARES_ITS_SURROUNDINGS)
    (tmp_path / "b.py").write_text(PREPARES_ITS_SURROUNDINGS.replace("once::", "again::"))
    subprocess.run([sys.executable, "-c", FROM_A_THREAD], cwd=tmp_path, check=True)
    assert tk.load(tmp_path / "r.db")["status"].tolist() == ["ok", "ok"]


HANGS_WITH_A_DAEMON = """
import os, psutil, subprocess, time, torch, toolkit as tk

def model(x):
    daemon = subprocess.Popen(["sleep", "600"], start_new_session=True)
    scratch = psutil.Process().cmdline()[6]
    open("pids.new", "w").write(f"{os.getpid()} {daemon.pid} {scratch}")
    os.rename("pids.new", "pids")
    time.sleep(600)

def progress(done, total, label):
    if not os.fork():  # As a data loader does. It holds the worker's pipe open.
        open("bystander", "w").write(str(os.getpid()))
        time.sleep(600)

tk.sweep(tk.Case(model, torch.randn(8)), "eager", "fp32", store="r.db", progress=progress)
"""


@pytest.mark.parametrize(
    "ending", [signal.SIGKILL, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)]
)
def test_no_process_or_scratch_file_outlives_a_killed_sweep(tmp_path, ending):
    (tmp_path / "script.py").write_text(HANGS_WITH_A_DAEMON)
    parent = subprocess.Popen([sys.executable, "script.py"], cwd=tmp_path)
    while parent.poll() is None and not (tmp_path / "pids").exists():
        time.sleep(0.05)
    worker, daemon, scratch = (tmp_path / "pids").read_text().split()
    supervisor = psutil.Process(int(worker)).parent()
    family = [supervisor, *supervisor.children(recursive=True)]
    assert int(daemon) in [process.pid for process in family]
    assert os.path.isdir(scratch)  # noqa: PTH112
    parent.send_signal(ending)
    parent.wait()
    _, alive = psutil.wait_procs(family, timeout=5)
    os.kill(int((tmp_path / "bystander").read_text()), signal.SIGKILL)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)
    assert not os.path.isdir(scratch)  # noqa: PTH112
