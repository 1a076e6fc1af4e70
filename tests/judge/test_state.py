"""Models whose calls leave something behind."""

import copy

import pytest
import torch
from torch import nn

import toolkit as tk
from toolkit.backends import Backend, Compiled

X = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))


class Forgetful(Backend):
    """Each call runs on a copy of the model, so every write is lost."""

    name = "forgetful"
    differentiable = True

    def compile(self, program):
        def run(x):
            held = {name: buffer.clone() for name, buffer in program.module.named_buffers()}
            if torch.is_grad_enabled():
                return torch.func.functional_call(program.module, held, (x,))
            return copy.deepcopy(program.module)(x)

        return Compiled(run)


class Ring(nn.Module):
    """A buffer that is written at a Python counter, and that a third call would overrun."""

    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(2, 4, 8))
        self.place = 0

    def forward(self, x):
        self.cache[self.place] = x.sin()
        self.place += 1
        return self.cache.sum(0)


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.past = None

    def forward(self, x):
        self.past = x.sin() if self.past is None else torch.cat([self.past, x.sin()])
        return self.past.sum(0)


class History(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, x):
        self.seen.append(x.sin())
        return sum(self.seen)


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x.sin() * self.calls


class Motion(nn.Module):
    """A second call on the same input gives the same result, but one on another does not."""

    previous = None

    def forward(self, x):
        moved = 0 if self.previous is None else x - self.previous
        self.previous = x.clone()
        return x.sin() + moved


class Average(nn.Module):
    """It keeps a statistic in a plain attribute."""

    def __init__(self):
        super().__init__()
        self.mean = torch.zeros(8)

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
        return x.sin()


class Table(nn.Module):
    """It computes a table on first use, and keeps its last result for a look."""

    def forward(self, x):
        if not hasattr(self, "table"):
            self.table = torch.arange(8).cos()
        self.last = x * self.table
        return self.last


@pytest.mark.parametrize(
    ("model", "named"),
    [
        (Ring, "buffer cache"),
        (Growing, "past"),
        (History, "seen[0]"),
        (Motion, "previous"),
        (Average, "buffer mean"),
        (Counting, "call 2 output"),
    ],
)
def test_a_model_with_state_is_judged_and_a_lost_write_is_named(trial, model, named):
    case = tk.Case(model(), X)
    for precision in ("fp32", "bf16"):
        row = trial(case, precision=precision).row
        assert (row["status"], row["speedup"] > 0) == ("ok", True), row["message"]
    row = trial(case, Forgetful()).row
    assert row["status"] == "inaccurate"
    assert named in row["message"]


def test_what_no_later_call_depends_on_is_not_state(trial):
    outcome = trial(tk.Case(Table(), X), Forgetful())
    assert outcome.row["status"] == "ok"
    assert [record["tensor"] for record in outcome.details["outputs"]] == ["output"]


@pytest.mark.parametrize("mode", ["backward", "train"])
def test_running_statistics_are_judged(trial, mode):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh())
    outcome = trial(tk.Case(model, X), mode=mode)
    assert outcome.row["status"] == "ok"
    assert "buffer 1.running_var" in {record["tensor"] for record in outcome.details["outputs"]}
    lost = trial(tk.Case(model, X), Forgetful(), mode=mode)
    assert (lost.row["status"], lost.cause.subject) == ("inaccurate", "buffer")
    assert all(f"1.running_{name}" in lost.row["message"] for name in ("mean", "var"))
