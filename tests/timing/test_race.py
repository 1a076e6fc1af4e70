"""A race's stops, on a simulated clock. `benchmarks/race.py` checks many more settings."""

import pytest
import torch

from benchmarks.race import NoisyClock, simulate
from toolkit.timing import paired
from toolkit.timing.race import Rival, race

CPU = torch.device("cpu")


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(paired, "time", clock := NoisyClock(noise=0.02, seed=0))
    return clock


def test_a_leader_goes_on_until_it_is_conclusive_and_a_loser_stops_sooner():
    leader, close, far = (simulate(0.13, 0.03, rival, runs=20) for rival in (0.8, 1.3, 4))
    assert leader.conclusive == 1
    assert leader.pairs > 1.5 * close.pairs > 2 * far.pairs
    assert far.seconds < 2 < leader.seconds < 10


def test_a_leader_that_stays_noisy_stops_at_the_cap():
    found = simulate(0.13, 0.3, None, runs=3)
    assert found.conclusive == 0
    assert 10 < found.seconds < 13


@pytest.mark.parametrize("leader", [None, 1.2, 2])
def test_stopping_early_keeps_the_coverage_and_adds_no_bias(leader):
    found = simulate(0.13, 0.04, leader, runs=400)
    assert found.coverage >= 0.94
    assert abs(found.bias) < 0.01


def test_a_slow_and_hopeless_trial_is_called_twice_and_is_surely_out(clock):
    timing = race(clock.work(0.03), clock.work(0.6), CPU, [Rival(1, 30)], 600, warm=True)
    assert clock.now < 3 * 0.6
    assert len(timing.samples()) == 2
    assert timing.record()["speedup_low"] < 0.05 < timing.record()["speedup_high"] < 1


@pytest.mark.parametrize("seconds", [0.1, 0.3, 0.8])
def test_a_slow_first_call_alone_does_not_end_a_trials_timing(clock, seconds):
    rival = Rival(1, 1e3 * seconds)
    timing = race(clock.work(seconds), clock.work(seconds), CPU, [rival], 9000, warm=True)
    assert len(timing.samples()) >= 5
