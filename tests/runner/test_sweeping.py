import subprocess
import sys

import psutil
import pytest
import torch
from torch import nn

import toolkit as tk
from toolkit.base.limits import DEFAULT_LIMITS
from toolkit.runner.machine import find_devices
from toolkit.runner.request import read_request

X = torch.linspace(-1, 1, 8)


@pytest.mark.own_supervisor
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
        ({"precisions": "f16p"}, "Unknown precision"),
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
import torch, toolkit as tk
print("script ran")
SHIFT = torch.ones(8)

class Net(torch.nn.Module):
    def forward(self, x):
        return torch.tanh(x + SHIFT)

df = tk.sweep(tk.Case(Net(), torch.randn(8)), "eager", "bf16", store="r.db", timing_budget=0.01)
print(*df["status"])
"""


@pytest.mark.parametrize("command", [["script.py"], ["-c", "import script"]])
@pytest.mark.slow
def test_a_script_without_a_guard_runs_once(tmp_path, command):
    (tmp_path / "script.py").write_text(UNGUARDED)
    done = subprocess.run([sys.executable, *command], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "script ran\nok\n", done.stderr
    assert "1/1" in done.stderr
    assert "left" in done.stderr


@pytest.mark.slow
def test_a_fresh_worker_can_compile_after_its_first_reference(sweep):
    df = sweep("conv3d/small", "eager,inductor", "fp32")
    assert df["status"].tolist() == ["ok", "ok"], df["message"].tolist()


def test_a_sweep_file_sets_what_the_call_leaves_open(tmp_path):
    file = tmp_path / "sweep.toml"
    file.write_text('targets = ["quick"]\nbackends = ["eager"]\nmode = "train"\nseed = 3\n')
    request = read_request([file, "conv3d/same"], {"mode": "forward", "seed": None}, DEFAULT_LIMITS)
    assert request.cases[-1]().name == "conv3d/same"
    assert (request.settings.mode, request.settings.seed) == ("forward", 3)
    assert request.backends == ["eager"]
    (other := tmp_path / "other.toml").write_text(file.read_text().replace("3", "4"))
    with pytest.raises(tk.UsageError, match="sets seed to 4"):
        read_request([file, other], {}, DEFAULT_LIMITS)


@pytest.mark.parametrize(
    ("names", "count", "expected"),
    [(None, 0, "cpu"), (None, 2, "cuda:0 cuda:1"), ("cuda:2, cuda:0", 3, "cuda:2 cuda:0")],
)
def test_every_gpu_gets_an_executor_unless_some_are_named(monkeypatch, names, count, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
    assert " ".join(map(str, find_devices(names))) == expected
