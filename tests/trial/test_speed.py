"""Which trials race, and against whom."""

from dataclasses import dataclass

import pytest
import torch

import toolkit as tk
from toolkit.backends.contract import Backend, Compiled
from toolkit.backends.registry import find_backend
from toolkit.base.precisions import PRECISIONS
from toolkit.base.settings import Settings
from toolkit.cases.frozen import FrozenCase
from toolkit.timing.paired import Timing
from toolkit.trial import speed, stages

TWICE_AS_FAST = Timing([[2e-3]] * 6, [[1e-3]] * 6)


@dataclass(frozen=True)
class Offset(Backend):
    name = "offset"
    by: float = 0.0

    def compile(self, program):
        return Compiled(lambda x: program.module(x) + self.by)


@pytest.fixture
def races(monkeypatch):
    """Runs trials of one case. Gives each one's budget, and its rivals' speed-ups if it raced."""
    seen = []

    def race(baseline, work, device, rivals, first_call_ms, budget, warm):
        seen.append((budget, sorted(round(rival.least_speedup, 1) for rival in rivals)))
        return TWICE_AS_FAST

    def time_pair(baseline, work, device, budget, warm):
        seen.append((budget, None))
        return TWICE_AS_FAST

    monkeypatch.setattr(speed, "race", race)
    monkeypatch.setattr(speed, "time_pair", time_pair)
    monkeypatch.setattr(stages, "_profile", lambda *_: stages.Profile())

    def run(*trials, **settings):
        frozen = FrozenCase.of(tk.Case(torch.sin, torch.randn(64)), Settings(**settings))
        runner = stages.CaseRunner(frozen, torch.device("cpu"))
        for backend, precision in trials:
            runner.run(find_backend(backend), PRECISIONS[precision])
        return seen

    return run


def test_eager_fp32_races_nobody_and_counts_as_1(races):
    found = races((Offset(), "fp32"), ("eager", "fp32"), ("eager", "bf16"))
    assert found == [(10, []), (2, None), (10, [1, 1, 2])]


def test_a_less_accurate_trial_is_no_rival(races):
    assert races(("eager", "bf16"), (Offset(), "fp32")) == [(10, [1]), (10, [])]


def test_a_failed_trial_gets_no_extra_time_and_is_no_rival(races):
    assert races((Offset(1e-4), "fp32"), ("eager", "bf16")) == [(2, []), (10, [1])]


def test_an_explicit_budget_of_2_seconds_is_kept(races):
    assert races(("eager", "fp32"), ("eager", "bf16"), timing_budget=2.0) == [(2, None)] * 2


def test_a_short_timeout_leaves_no_extra_time(races):
    assert races((Offset(), "fp32"), timeout=10) == [(2, [])]
