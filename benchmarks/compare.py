"""Checks that `compare` can gate a build: identical sweeps pass, and a 15% slowdown fails.

    python -m benchmarks.compare

Targets: no regression in 20 comparisons of identical runs; the planted slowdown is found.
Each run is a real sweep in a worker process of its own.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import pandas as pd
from tqdm import tqdm

import toolkit as tk
from toolkit.analysis.wording import conditions, tally
from toolkit.backends.contract import Backend, Compiled, Program

CASES = ["conv3d/small", "fc_add_layer_norm/128x256", "softmax_linear/h4"]
SLOWDOWN = 0.15
REPEATS = 5


@dataclass(frozen=True)
class Plain(Backend):
    """Eager under another name, so that a slower release of it has the same trial keys."""

    name = "plain"
    delay = 0.0

    def compile(self, program: Program) -> Compiled:
        return Compiled(_slowed(program.module, self.delay))


class Slowed(Plain):
    delay = SLOWDOWN


def _slowed(function: Callable[..., Any], share: float) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        start = time.perf_counter()
        result = function(*args)
        end = start + (1 + share) * (time.perf_counter() - start)
        while time.perf_counter() < end:
            pass
        return result

    return run


def sweeps(backend: Backend, count: int, budget: float, store: Path) -> list[pd.DataFrame]:
    """In fp32 the backend runs the baseline's kernels, and in bf16 quite different ones."""
    settings: dict[str, Any] = {"store": store, "timing_budget": budget, "progress": False}
    return [
        tk.sweep(CASES, [backend], ["fp32", "bf16"], device="cpu", **settings)
        for _ in tqdm(range(count), type(backend).__name__, leave=False)
    ]


def describe(title: str, comparisons: list[pd.DataFrame]) -> None:
    failed = sum(changes["regression"].any() for changes in comparisons)
    print(f"\n{title}: a regression in {failed} of {len(comparisons)} comparisons")
    for precision, rows in pd.concat(comparisons).groupby("precision", sort=False):
        low, high = rows["speed_ratio"].min(), rows["speed_ratio"].max()
        print(f"  {precision}: {tally(rows['speed'])}; ratios {low:.2f} to {high:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tries", type=int, default=20)
    parser.add_argument("--planted", type=int, default=REPEATS, help="runs with the slowdown")
    parser.add_argument("--timing-budget", type=float, default=0.5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder) / "runs.db"
        same = sweeps(Plain(), options.tries + 1, options.timing_budget, store)
        slow = sweeps(Slowed(), options.planted, options.timing_budget, store)
    print(*conditions(same[0]))
    identical = [tk.compare(old, new) for old, new in pairwise(same)]
    baselines = pd.concat(identical)["baseline_ratio"]
    print(f"Identical runs' baselines moved {baselines.min():.2f}x to {baselines.max():.2f}x")
    describe("Identical runs", identical)
    describe(f"{SLOWDOWN:.0%} slower", [tk.compare(a, b) for a, b in zip(same, slow, strict=False)])
    groups = [pd.concat(same[i : i + REPEATS]) for i in range(0, len(same) - REPEATS + 1, REPEATS)]
    if len(groups) > 1:
        pooled = [tk.compare(old, new, repeats=REPEATS) for old, new in pairwise(groups)]
        describe(f"Identical runs, repeats={REPEATS}", pooled)
        pooled = [tk.compare(old, pd.concat(slow), repeats=REPEATS) for old in groups]
        describe(f"{SLOWDOWN:.0%} slower, repeats={REPEATS}", pooled)


if __name__ == "__main__":
    main()
