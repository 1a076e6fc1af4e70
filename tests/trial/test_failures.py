"""What a row keeps, and what it says, when part of a trial raises."""

import errno
import sys

import pytest
import torch
from torch import nn

import toolkit as tk
from toolkit.backends import Backend, Compiled
from toolkit.backends.contract import Unsupported
from toolkit.backends.registry import find_backend
from toolkit.base.precisions import FP32
from toolkit.base.settings import Settings
from toolkit.cases.frozen import FrozenCase
from toolkit.timing import first_call
from toolkit.trial import stages
from toolkit.trial.failures import format_traceback

SINE = tk.Case(torch.sin, torch.linspace(0, 1, 8))
SPEED_UP = {"speedup", "speedup_low", "speedup_high", "inconclusive"}


class Compiling(Backend):
    name = "compiling"

    def __init__(self, compile):
        self._compile = compile

    def compile(self, program):
        return self._compile(program)


def broken(*args):
    raise RuntimeError("planted")


def test_a_failed_roofline_leaves_only_its_own_columns_empty(trial, monkeypatch):
    whole = trial(SINE).row
    monkeypatch.setattr(stages, "roofline", broken)
    row = trial(SINE).row
    lost = whole.keys() - row.keys() - {"latency_p95_ms"}
    assert lost == {"peak_gflops", "peak_gbps", "bound", "roofline_share"}
    assert (row["status"], row["error"]) == ("ok", whole["error"])
    assert row["message"] == "The roofline could not be measured (RuntimeError: planted)."


def test_failed_residuals_leave_the_verdict(trial, monkeypatch):
    monkeypatch.setattr(stages, "residual_records", broken)
    outcome = trial(SINE)
    assert (outcome.row["status"], outcome.details["residuals"]) == ("ok", [])
    assert outcome.row["message"] == "The residuals could not be measured (RuntimeError: planted)."


@pytest.mark.parametrize("probe", [broken, lambda device: broken], ids=["before", "after"])
def test_a_failed_memory_probe_is_not_blamed_on_the_call(trial, monkeypatch, probe):
    monkeypatch.setattr(first_call, "_resident_peak", probe)
    row = trial(SINE).row
    assert (row["status"], row["peak_memory_mb"]) == ("ok", None)
    assert row["first_call_ms"] > 0
    assert "peak memory could not be measured (RuntimeError: planted)" in row["message"]


def test_a_provisional_outcome_is_announced_before_the_probes_start(monkeypatch):
    def never_returns(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(stages, "roofline", never_returns)
    frozen, kept = FrozenCase.of(SINE, Settings(timing_budget=1e-3)), []
    runner = stages.CaseRunner(frozen, torch.device("cpu"))
    with pytest.raises(KeyboardInterrupt):
        runner.run(find_backend("eager"), FP32, provisional=kept.append)
    (outcome,) = kept
    assert outcome.row["status"] == "ok"
    assert outcome.row["speedup"] > 0
    assert "roofline" in outcome.row["message"]
    assert outcome.details["outputs"]


@pytest.mark.parametrize("factor", [1, 2])
def test_a_failed_inspection_keeps_the_measurements_but_claims_no_speed_up(trial, factor):
    backend = Compiling(lambda program: Compiled(lambda x: factor * program.module(x), broken))
    outcome = trial(SINE, backend)
    row = outcome.row
    assert (row["status"], row["stage"]) == ("error", "inspect")
    assert row["error"] == pytest.approx(factor - 1, abs=1e-6)
    assert row["latency_ms"] > 0
    assert not SPEED_UP & (row.keys() | outcome.details["shapes"][0].keys())
    assert ("rounding explains" in row["message"]) == (factor == 2)
    assert "in broken" in row["traceback"]


def test_a_row_from_an_exception_has_its_traceback_and_its_cause(trial):
    def compile(program):
        try:
            broken()
        except RuntimeError as error:
            raise ValueError("\x1b[31mred\x1b[0m") from error

    outcome = trial(SINE, Compiling(compile))
    assert "in broken" in outcome.row["traceback"]
    assert outcome.row["traceback"].endswith("ValueError: red")
    assert outcome.row["flops"] is not None
    assert not outcome.retry
    assert "traceback" not in trial(SINE).row


def test_a_long_traceback_keeps_its_first_cause_and_its_last_error():
    error = KeyError("first \udcff")
    for link in range(50):
        cause, error = error, ValueError(f"link {link} " + 100_000 * "x")
        error.__cause__ = cause
    text = format_traceback(error)
    assert len(text.encode()) <= 16_000
    assert "KeyError: 'first" in text
    assert "link 49" in text


@pytest.mark.parametrize("wrapper", [RuntimeError, Unsupported])
def test_a_full_disk_is_named_and_marked_for_another_try(trial, wrapper):
    def compile(program):
        raise wrapper("The export failed.") from OSError(errno.ENOSPC, "No space left on device")

    outcome = trial(SINE, Compiling(compile))
    assert (outcome.row["status"], outcome.row["stage"]) == ("error", "compile")
    assert outcome.row["message"].startswith("The disk is full (OSError")
    assert "another backend" not in outcome.row["message"]
    assert outcome.retry


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 2)

    def forward(self, x):
        return self.linear(x)


@pytest.mark.parametrize("mode", ["forward", "train"])
def test_inputs_of_the_wrong_shape_are_traced_to_the_users_line(trial, mode):
    row = trial(tk.Case(Net(), torch.ones(4, 5)), mode=mode).row
    assert (row["status"], row["stage"]) == ("error", "reference")
    assert "RuntimeError" in row["message"]
    assert f"at {__file__}, line {Net.forward.__code__.co_firstlineno + 1}:" in row["message"]
    assert "float64" not in row["message"]
    assert row["traceback"].count("Traceback") == 1


def test_without_a_line_of_the_users_the_layer_is_named(trial):
    row = trial(tk.Case(nn.Sequential(nn.ReLU(), nn.Linear(3, 2)), torch.ones(4, 5))).row
    assert "in layer 1 (torch.nn.modules.linear.Linear)" in row["message"]


def test_a_model_that_exits_is_not_blamed_on_float64(trial):
    row = trial(tk.Case(lambda x: sys.exit(3), torch.ones(2))).row
    assert f"(SystemExit: 3) at {__file__}" in row["message"]


def insisting_on(dtype):
    def picky(x):
        assert x.dtype == dtype
        return x.sin()

    return tk.Case(picky, torch.ones(2, dtype=dtype))


def test_a_model_that_insists_on_float32_has_a_reference(trial):
    assert trial(insisting_on(torch.float32)).row["status"] == "ok"


def test_the_reference_is_blamed_when_the_model_runs_in_its_own_dtype(trial):
    row = trial(insisting_on(torch.bfloat16)).row
    assert (row["status"], row["stage"]) == ("error", "reference")
    assert "check that the model runs in float64" in row["message"]
    assert "in picky" in row["traceback"]
