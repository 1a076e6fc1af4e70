"""`explain` and `repair` in the real worker."""

import os
import subprocess
import sys

import pytest
import torch

import toolkit as tk
from tests.diagnose.models import Faulty, nested
from toolkit.diagnose import WorkerFailed

pytestmark = pytest.mark.slow

SCRIPT = """
import io, torch, toolkit as tk

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 4)

    def forward(self, x):
        squares = self.linear(x) ** 2
        return squares / squares.sum()

case = tk.Case(Net(), 1000 * torch.randn(8, 4))
print(tk.explain(case, progress=False)["source"][0])
fixed = tk.repair(case, backend="inductor", timing_budget=0.05, progress=False)
assert type(fixed.model) is Net and fixed.confirmed and fixed.latency_cost > 0, fixed
torch.save(fixed.model, io.BytesIO())
print(fixed.keep_fp32, fixed.keep_low, fixed.rows["status"].iloc[-1])
"""


def test_a_scripts_own_class_keeps_its_source_lines_and_can_be_saved(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    source, kept = done.stdout.splitlines()
    assert source.endswith("script.py:10: squares = self.linear(x) ** 2")
    assert kept == "['(root)'] ['linear'] ok"


def test_a_backend_that_crashes_is_bisected_too(tmp_path):
    case = tk.Case(nested()[1][1], torch.randn(8, 8))
    df = tk.explain(case, "fp32", backend=Faulty("crash"), store=tmp_path / "s.db", progress=False)
    assert df.iloc[0][["module", "status"]].tolist() == ["1", "crash"]
    assert tk.load(tmp_path / "s.db")["status"].tolist() == ["crash"]


def test_a_model_that_crashes_is_a_message_and_a_row(tmp_path):
    case = tk.Case(lambda x: os.abort(), torch.ones(2))
    with pytest.raises(WorkerFailed, match="SIGABRT"):
        tk.explain(case, store=tmp_path / "s.db", progress=False)
    assert tk.load(tmp_path / "s.db")[["tool", "status"]].to_numpy().tolist() == [
        ["explain", "crash"]
    ]
