import collections
import json
import logging
import signal
import subprocess
import sys

import pytest
import torch

import toolkit as tk
from toolkit.backends import Backend, Compiled
from toolkit.base.rows import Outcome
from toolkit.cases.description import describe
from toolkit.cases.frozen import FrozenCase
from toolkit.runner import machine, runs
from toolkit.runner.worker import Worker

CASE = """
import torch
import {name}_parts as parts

class Model(torch.nn.Module):
    def forward(self, x):
        return parts.activation(x)

def get_inputs():
    return [torch.randn(8)]
"""


@pytest.fixture
def ran(monkeypatch):
    """The trials that reached a worker, which here gives each the status in `ran.status`."""

    class Started(list):
        status, retry = "ok", False

    def run(worker, request):
        started.append(request.precision.name)
        return Outcome({"status": started.status, "stage": "run"}, retry=started.retry)

    def describe_here(worker, file, settings):
        case = file()
        return describe(case, FrozenCase.of(case, settings))

    started = Started()
    monkeypatch.setattr(Worker, "run", run)
    monkeypatch.setattr(Worker, "describe", describe_here)
    return started


@pytest.fixture
def case_file(tmp_path):
    name = tmp_path.name
    (tmp_path / f"{name}_parts.py").write_text("import torch\nactivation = torch.relu\n")
    (file := tmp_path / "case.py").write_text(CASE.format(name=name))
    return file


def test_only_the_missing_trials_run_and_the_run_goes_on(sweep, ran, case_file, tmp_path):
    first = sweep(case_file, "eager", "fp16")
    df = sweep(case_file, "eager", "fp32,fp16,bf16", resume=True)
    assert ran == ["fp16", "fp32", "bf16"]
    assert df["precision"].tolist() == ["fp32", "fp16", "bf16"]
    assert df.loc[1, "created_at"] == first.loc[0, "created_at"]
    assert set(df["run_id"]) == set(first["run_id"])
    assert sweep(case_file, "eager", "fp32,fp16,bf16", resume=True).equals(df)
    assert len(ran) == len(tk.load(tmp_path / "runs.db")) == 3


def append(file, text):
    file.write_text(file.read_text() + text)


CHANGES = {
    "the case file": lambda file, patch: append(file, "# edited\n"),
    "a module that it imports": lambda file, patch: append(
        next(file.parent.glob("*_parts.py")), "activation = torch.tanh\n"
    ),
    "a library": lambda file, patch: patch.setattr(machine, "versions", lambda: {"torch": "9"}),
    "opgauge": lambda file, patch: patch.setattr(runs, "own_digest", lambda: "edited"),
    "the machine": lambda file, patch: patch.setattr(machine, "machine_name", lambda d: "other"),
    "the tolerance": lambda file, patch: {"rtol": 0.1},
    "the timing budget": lambda file, patch: {"timing_budget": 0.02},
    "the seed": lambda file, patch: {"seed": 1},
    "the threads": lambda file, patch: {"threads": 2},
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_never_taken_for_done(sweep, ran, case_file, monkeypatch, change):
    before = sweep(case_file, "eager", "fp32")
    options = CHANGES[change](case_file, monkeypatch) or {}
    after = sweep(case_file, "eager", "fp32", resume=True, **options)
    assert len(ran) == 2
    assert after.loc[0, "run_id"] != before.loc[0, "run_id"]


def test_a_raced_row_is_not_taken_for_one_with_a_budget_of_2_seconds(sweep):
    how = {"device": "cuda:63", "resume": True}  # No such device exists, so nothing has to run.
    rows = [sweep("conv3d/small", "eager", "fp32", timing_budget=b, **how) for b in (None, 2, None)]
    raced, budgeted, again = (df.loc[0, "run_id"] for df in rows)
    assert raced == again != budgeted


def test_changed_weights_are_never_taken_for_done(sweep, ran):
    case = tk.Case(torch.nn.Linear(2, 2), torch.ones(2))
    for step in (0, 0, 1):
        case.model.bias.data += step
        sweep(case, "eager", "fp32", resume=True)
    assert len(ran) == 2


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


def with_property(value):
    return type("Model", (torch.nn.ReLU,), {"scale": property(lambda self: value)})()


def holding(held):
    return tk.Case(lambda x: (x, held)[0], torch.ones(2))


@pytest.mark.parametrize(
    "make",
    [
        lambda n: holding(slice(n)),
        lambda n: holding(range(n)),
        lambda n: holding(Slotted(n)),
        lambda n: holding(collections.deque([n])),
        lambda n: tk.Case(with_property(n), torch.ones(2)),
        lambda n: tk.Case(torch.sin, torch.ones(2, 2).transpose(0, n)),
        lambda n: tk.Case(torch.sin, torch.ones(2, requires_grad=bool(n))),
    ],
)
def test_cases_that_differ_only_in_layout_or_slots_are_two(sweep, ran, make):
    for n in (0, 0, 1):
        sweep(make(n), "eager", "fp32", resume=True)
    assert len(ran) == 2
    assert len(sweep([make(0), make(1), make(1)], "eager", "fp32")) == 2


def test_a_model_that_logs_is_unchanged_by_other_loggers(sweep, ran):
    for name in ("one", "another"):
        logging.getLogger(f"{__name__}.{name}")
        sweep(holding(logging.getLogger(__name__)), "eager", "fp32", resume=True)
    assert len(ran) == 1


def test_a_constant_that_a_module_imports_counts_as_its_code(sweep, ran, case_file):
    parts = next(case_file.parent.glob("*_parts.py"))
    (config := parts.with_stem(f"{parts.stem}_config")).write_text("SCALE = 1\n")
    append(parts, f"from {config.stem} import SCALE\n")
    for edit in ("", "", "SCALE = 2\n"):
        append(config, edit)
        sweep(case_file, "eager", "fp32", resume=True)
    assert len(ran) == 2


def test_what_a_plug_in_holds_besides_its_options_counts_too(sweep, ran):
    class Fixed(Backend):
        name = "fixed"

        def __init__(self, function):
            self.function = function

        def compile(self, program):
            return Compiled(self.function)

    for function in (torch.sin, torch.sin, torch.cos):
        sweep(tk.Case(torch.sin, torch.ones(2)), Fixed(function), "fp32", resume=True)
    assert len(ran) == 2


def test_a_trial_that_met_a_full_disk_is_tried_again(sweep, ran):
    ran.status, ran.retry = "error", True
    for _ in range(2):
        sweep("conv3d/small", "eager", "fp32", resume=True)
    assert len(ran) == 2


def test_resuming_a_sweep_that_still_runs_harms_neither(sweep, ran, tmp_path):
    call, resumed = ("conv3d/small", "eager", "fp32,fp16"), []
    df = sweep(*call, on_row=lambda _: resumed or resumed.append(sweep(*call, resume=True)))
    assert df["precision"].tolist() == resumed[0]["precision"].tolist() == ["fp32", "fp16"]
    assert len(tk.load(tmp_path / "runs.db")) == 3


@pytest.mark.parametrize(("status", "count"), [("ok", 1), ("timeout", 2)])
def test_a_longer_timeout_retries_only_what_timed_out(sweep, ran, status, count):
    ran.status = status
    for timeout in (5, 5, 50):
        sweep("conv3d/small", "eager", "fp32", resume=True, timeout=timeout)
    assert len(ran) == count


def test_a_named_run_never_gets_a_trial_twice(sweep, ran):
    assert sweep("conv3d/small", "eager", "fp32", run_id="nightly").loc[0, "run_id"] == "nightly"
    with pytest.raises(tk.UsageError, match="already has"):
        sweep("conv3d/small", "eager", "fp32", run_id="nightly")


def test_a_case_file_that_is_edited_mid_sweep_gets_no_row_under_its_old_key(sweep, case_file):
    df = sweep(
        ["conv3d/small", case_file], "eager", "fp32", on_row=lambda _: append(case_file, "#")
    )
    assert df["status"].tolist() == ["ok", "error"]
    assert "changed while the sweep ran" in df.loc[1, "message"]


@pytest.mark.slow
def test_kill_9_loses_no_finished_row_and_resume_runs_the_rest(tmp_path):
    store = tmp_path / "runs.db"
    command = [sys.executable, "-m", "toolkit", "sweep", "instance_norm", "-b", "eager"]
    command += ["--store", store, "--timing-budget", "0.2", "--format", "json"]
    with subprocess.Popen(command, text=True, stderr=subprocess.PIPE) as process:
        assert any(line.startswith("5/") for line in process.stderr)
        process.send_signal(signal.SIGKILL)
    kept = tk.load(store)
    assert 4 <= len(kept) < 24
    done = subprocess.run([*command, "--resume"], text=True, capture_output=True, check=True)
    assert f"Reused {len(kept)} rows, and ran {24 - len(kept)}." in done.stderr
    assert len({row["trial_key"] for row in json.loads(done.stdout)}) == len(tk.load(store)) == 24
    assert tk.load(store).head(len(kept)).equals(kept)
