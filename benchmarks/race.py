"""Whether a race's early stops keep its figures honest, on a simulated clock.

    python -m benchmarks.race

Targets, wherever the leader lies: intervals that cover the true speed-up 95 times in 100, and a
bias under the timer's resolution of 1%. The noise has heavy tails, and the machine's speed drifts.
"""

import argparse
import itertools
import math
import random
import statistics
from dataclasses import dataclass
from unittest import mock

import pandas as pd
import torch

from toolkit.timing import paired
from toolkit.timing.race import Rival, race

_DRIFT, _DRIFT_PERIOD_S = 0.3, 7.0


class NoisyClock:
    """Stands in for the `time` module. Only a call of its `work` moves it."""

    def __init__(self, noise: float, seed: int) -> None:
        self.now, self._noise, self._rng = 0.0, noise, random.Random(seed)
        self._phase = self._rng.uniform(0, math.tau)

    def perf_counter(self) -> float:
        return self.now

    def work(self, seconds: float) -> paired.Work:
        def call() -> None:
            drift = _DRIFT * math.sin(self._phase + math.tau * self.now / _DRIFT_PERIOD_S)
            student = self._rng.gauss(0, 1) / math.sqrt(self._rng.gammavariate(1.5, 2 / 3))
            self.now += seconds * math.exp(drift + min(self._noise * student, 3.0))

        return paired.Work(lambda: call)


@dataclass(frozen=True)
class Summary:
    coverage: float
    bias: float
    conclusive: float
    pairs: float
    seconds: float


def simulate(call_s: float, noise: float, leader: float | None, runs: int) -> Summary:
    """Race a trial that is as fast as the baseline against a rival with the speed-up `leader`."""
    rivals = [Rival(leader, 1e3 * call_s / leader)] if leader else []
    rows = []
    for seed in range(runs):
        with mock.patch.object(paired, "time", clock := NoisyClock(noise, seed)):
            work = clock.work(call_s)
            work.next_call()()
            timing = race(work, work, torch.device("cpu"), rivals, 1e3 * clock.now, warm=True)
        rows.append(timing.record() | {"pairs": len(timing.candidate), "seconds": clock.now})
    return Summary(
        statistics.mean(row["speedup_low"] <= 1 <= row["speedup_high"] for row in rows),
        statistics.mean(math.log(row["speedup"]) for row in rows),
        statistics.mean(not row["inconclusive"] for row in rows),
        statistics.mean(row["pairs"] for row in rows),
        statistics.mean(row["seconds"] for row in rows),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=2000)
    runs = parser.parse_args().runs
    grid = itertools.product((0.03, 0.13, 0.8), (0.03, 0.12), (None, 1.1, 1.3, 2, 4, 6, 20))
    table = pd.DataFrame(
        {"call_s": call_s, "noise": noise, "leader": leader}
        | vars(simulate(call_s, noise, leader, runs))
        for call_s, noise, leader in grid
    )
    print(table.round(3).to_string(index=False))


if __name__ == "__main__":
    main()
