"""Checks the timer on identical work, beside a busy process, and against a bare loop.

    python -m benchmarks.timing

Targets: identical work within 2% of 1.0 in 19 of 20 runs, with an interval that covers 1.0 as
often; latency within 5% of a bare loop over the same backend, for ops of 0.2 ms and more.
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import pandas as pd
import torch
from torch.utils.benchmark import Timer
from tqdm import tqdm

from toolkit.backends.registry import find_backend
from toolkit.base.precisions import FP32
from toolkit.cases.frozen import FrozenCase
from toolkit.cases.targets import resolve
from toolkit.judge.modes import Forward
from toolkit.judge.prepared import PreparedModel
from toolkit.runner.machine import machine_name, versions
from toolkit.timing.paired import time_pair
from toolkit.trial.stages import CaseRunner

CPU = torch.device("cpu")
IDENTICAL = ("instance_norm/4x10x16x16", "fc_add_layer_norm/128x256", "conv3d:groups=3")
OVERHEAD = ("fc_add_layer_norm:shape=96x256", "conv3d:groups=3")
# It thrashes the caches as well as taking a core, in bursts, as a compiler or a data loader does.
NEIGHBOUR = """
import random, time, numpy
data = numpy.ones(2**22)
while True:
    end = time.time() + random.uniform(0.05, 0.6)
    while time.time() < end:
        data += 1
    time.sleep(random.uniform(0, 0.3))
"""


@contextlib.contextmanager
def neighbours(count: int) -> Iterator[None]:
    processes = [subprocess.Popen([sys.executable, "-c", NEIGHBOUR]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def identical_work(target: str, runs: int) -> dict[str, Any]:
    """Time eager fp32 against itself, with a trial and with two `blocked_autorange` runs."""
    (case,) = resolve(target)
    rows, usual = [], []
    for _ in tqdm(range(runs), target, leave=False):
        rows.append(CaseRunner(FrozenCase.of(case), CPU).run(find_backend("eager"), FP32).row)
        timer = Timer("model(*args)", globals={"model": case.model, "args": case.args})
        with torch.no_grad():
            usual.append(timer.blocked_autorange().median / timer.blocked_autorange().median)
    paired = [row["speedup"] for row in rows]
    return {
        "case": target,
        "ms": f"{statistics.median(row['latency_ms'] for row in rows):.2g}",
        "within 2%": _within(paired),
        "covers 1.0": f"{sum(r['speedup_low'] <= 1 <= r['speedup_high'] for r in rows)}/{runs}",
        "range": _range(paired),
        "autorange within 2%": _within(usual),
        "autorange range": _range(usual),
    }


def overhead(target: str, backend: str, rounds: int) -> dict[str, Any]:
    """Divide opgauge's latency by that of a plain loop on the backend's own API."""
    (case,) = resolve(target)
    frozen = FrozenCase.of(case)
    prepared, input_set = PreparedModel(frozen, FP32, CPU), frozen.input_sets[0]
    with torch.no_grad():
        compiled = find_backend(backend).compile(prepared.program())
        work = Forward(prepared, compiled).work(input_set)
        baseline = Forward(PreparedModel(frozen, FP32, CPU)).work(input_set)
        if backend == "onnxruntime":
            bare = _bare_session(compiled.inspect(lambda: None).artifact, case.args)
        else:
            model = torch.compile(case.model) if backend == "inductor" else case.model
            bare = lambda: model(*case.args)  # noqa: E731
        bare()
        pairs = [
            (time_pair(baseline, work, CPU, 0.1).record()["latency_ms"], _loop_ms(bare))
            for _ in tqdm(range(rounds), f"{target} {backend}", leave=False)
        ]
    return {
        "case": target,
        "backend": backend,
        "bare loop ms": f"{statistics.median(loop for _, loop in pairs):.3g}",
        "opgauge / bare": f"{statistics.median(ours / loop for ours, loop in pairs):.3f}",
    }


def _bare_session(path: Any, args: tuple[torch.Tensor, ...]) -> Callable[[], object]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    feed = {port.name: x.numpy() for port, x in zip(session.get_inputs(), args, strict=True)}
    return lambda: session.run(None, feed)


def _loop_ms(call: Callable[[], object]) -> float:
    times: list[float] = []
    while sum(times) < 0.1:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def _within(ratios: list[float]) -> str:
    return f"{sum(abs(ratio - 1) <= 0.02 for ratio in ratios)}/{len(ratios)}"


def _range(ratios: list[float]) -> str:
    return f"{min(ratios):.3f} to {max(ratios):.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--neighbours", type=int, default=2, help="busy processes")
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(f"{machine_name(CPU)}, torch {versions()['torch']}, one thread")
    for count in (0, options.neighbours):
        with neighbours(count):
            table = pd.DataFrame(identical_work(target, options.runs) for target in IDENTICAL)
        print(f"\nIdentical work, {count} busy neighbours\n{table.to_string(index=False)}")
    backends = ("eager", "inductor", "onnxruntime")
    table = pd.DataFrame(overhead(t, b, options.runs) for t in OVERHEAD for b in backends)
    print(f"\nLatency against a bare loop\n{table.to_string(index=False)}")


if __name__ == "__main__":
    main()
