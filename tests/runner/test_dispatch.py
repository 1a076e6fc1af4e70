"""Several executors, as on several GPUs or machines, here with stand-ins that can be lost."""

import threading
from concurrent.futures import Future

import torch

import toolkit as tk
from toolkit.backends import Probe
from toolkit.backends.registry import find_backend
from toolkit.base.precisions import PRECISIONS
from toolkit.base.rows import Outcome
from toolkit.base.settings import Settings
from toolkit.runner.dispatch import Dispatcher
from toolkit.runner.executors import ExecutorLost, Host
from toolkit.runner.plan import plan_cases, plan_trials


class Executor:
    def __init__(self, machine, lost_at=None, name=""):
        self.host, self.lost_at, self.started, self.busy = (
            Host(machine, "cpu", {}, name),
            lost_at,
            0,
            0,
        )

    def probe(self, backend):
        return Probe()

    def start(self, trial):
        assert not self.busy
        future, self.started, self.busy = Future(), self.started + 1, True

        def end():
            self.busy = False
            if self.started == self.lost_at:
                future.set_exception(ExecutorLost())
            else:
                future.set_result(Outcome({"status": "ok"}))

        threading.Timer(0.002, end).start()
        return future


class Pool(list):
    def executors(self):
        return list(self)

    def lose(self, executor):
        self.remove(executor)


def run(cases, *executors):
    factories = [lambda n=n: tk.Case(torch.sin, torch.ones(n + 1)) for n in range(cases)]
    formats = list(PRECISIONS.values())
    trials = plan_trials(plan_cases(factories, Settings(), None), [find_backend("eager")], formats)
    ended = list(Dispatcher(Pool(executors), trials, None, lambda label: None).outcomes())
    assert sorted(map(id, trials)) == sorted(id(trial) for _, trial, _ in ended)
    return ended


def test_a_case_stays_on_one_kind_of_machine():
    ended = run(5, Executor("a"), Executor("b"))
    assert len({(trial.case, executor.host.machine) for _, trial, executor in ended}) == 5
    assert {executor.host.machine for _, _, executor in ended} == {"a", "b"}


def test_a_case_stays_on_one_host():
    ended = run(1, Executor("a", name="alpha"), Executor("a", name="beta"))
    assert len({executor.host.name for _, _, executor in ended}) == 1


def test_twin_executors_share_a_lone_case():
    executors = Executor("a"), Executor("a")
    run(1, *executors)
    assert all(executor.started for executor in executors)


def test_a_lost_executors_trials_run_elsewhere():
    ended = run(4, Executor("a", lost_at=3), Executor("b"))
    assert {outcome.row["status"] for outcome, _, _ in ended} == {"ok"}


def test_with_no_executor_left_every_trial_still_gets_its_row():
    statuses = [outcome.row["status"] for outcome, _, _ in run(2, Executor("a", lost_at=3))]
    assert statuses == ["ok"] * 2 + ["error"] * (2 * len(PRECISIONS) - 2)
