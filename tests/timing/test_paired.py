"""The statistics, on a simulated clock. Real timings are in `benchmarks/timing.py`."""

import contextlib
import platform
import random
import resource
import statistics

import pytest
import torch

from toolkit.timing import paired as timing
from toolkit.timing.paired import Work, median_interval, time_pair

CPU = torch.device("cpu")


class Clock:
    def __init__(self):
        self.now = 0.0

    def perf_counter(self):
        return self.now

    def work(self, seconds, setup=0.0):
        def call():
            self.now += seconds()

        def next_call():
            self.now += setup
            return call

        return Work(next_call, contextlib.nullcontext)


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(timing, "time", clock := Clock())
    return clock


@pytest.mark.parametrize("count", [3, 6, 30, 200])
def test_the_interval_covers_the_true_median_95_times_in_100(count):
    rng = random.Random(count)
    intervals = [median_interval([rng.gauss(0, 1) for _ in range(count)]) for _ in range(1000)]
    assert 0.93 < sum(low <= 0 <= high for low, _, high in intervals) / 1000 < 0.995


def test_a_machine_that_slows_down_slows_both_sides(clock):
    def load():
        return 1 + 2 * (int(clock.now / 0.1) % 2)

    slow, fast = clock.work(lambda: 4e-4 * load()), clock.work(lambda: 2e-4 * load())
    record = time_pair(slow, fast, CPU, 2).record()
    assert record["speedup"] == pytest.approx(2)
    assert record["speedup_low"] < 2 < record["speedup_high"]
    assert not record["inconclusive"]


def test_a_steady_drift_widens_the_interval_of_a_few_slow_pairs(clock):
    work = clock.work(lambda: 1 + 0.05 * clock.now)
    record = time_pair(work, work, CPU, 0.1, fewest_pairs=2, warm=True).record()
    assert record["speedup"] == pytest.approx(1)
    assert record["inconclusive"]


def test_it_stops_early_when_tight_and_at_the_budget_when_not(clock):
    steady = clock.work(lambda: 1e-4)
    time_pair(steady, steady, CPU, 10)
    assert clock.now < 1
    rng = random.Random(0)
    noisy = clock.work(lambda: 0.1 * rng.lognormvariate(0, 1))
    assert time_pair(noisy, noisy, CPU, 10).record()["inconclusive"]
    assert 10 < clock.now < 15


def test_renewing_inputs_is_not_timed_and_the_tail_is_reported(clock):
    rng = random.Random(0)
    work = clock.work(lambda: 9e-5 if rng.random() < 0.1 else 1e-5, setup=1e-4)
    record = time_pair(None, work, CPU, 1).record()
    assert record == pytest.approx({"latency_ms": 0.01, "latency_p95_ms": 0.09})


def test_a_very_slow_call_gets_three_pairs_and_no_percentile(clock):
    found = time_pair(clock.work(lambda: 1.0), clock.work(lambda: 20.0), CPU, 2)
    assert len(found.samples()) == 3
    assert "latency_p95_ms" not in found.record()


@pytest.mark.parametrize(("factor", "least", "most"), [(4, 2, 4), (1, 10, 11), (1 / 4, 10, 11)])
def test_only_a_clear_loser_gets_less_than_the_budget(clock, factor, least, most):
    rng = random.Random(0)
    base = clock.work(lambda: 0.01 * rng.lognormvariate(0, 0.7))
    time_pair(base, clock.work(lambda: factor * 0.01 * rng.lognormvariate(0, 0.7)), CPU, 10)
    assert least < clock.now < most


def test_one_pair_of_warm_calls_costs_one_call_each_and_claims_no_interval(clock):
    slow, fast = clock.work(lambda: 2.0), clock.work(lambda: 1.0)
    record = time_pair(slow, fast, CPU, 0.1, fewest_pairs=1, warm=True).record()
    assert clock.now == 3
    assert record == {"latency_ms": 1000, "baseline_ms": 2000, "speedup": 2, "inconclusive": True}


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_timed_calls_reuse_their_memory_whatever_the_state_of_the_heap():
    faults = []

    def call():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        torch.ones(2**24)  # glibc would map and unmap this much at each call.
        faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)

    time_pair(None, Work(lambda: call), torch.device("cpu"), 0.01, fewest_pairs=12)
    assert statistics.median(faults) < 100
