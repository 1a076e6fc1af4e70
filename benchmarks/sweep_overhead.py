"""Measures a sweep's costs beyond compiling and timing: start-up, time per trial, and memory.

python -m benchmarks.sweep_overhead
"""

import argparse
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

import toolkit as tk
from toolkit.base.precisions import PRECISIONS
from toolkit.base.rows import Record
from toolkit.cases.frozen import FrozenCase
from toolkit.cases.targets import resolve
from toolkit.judge.modes import Forward
from toolkit.judge.oracle import Oracle
from toolkit.judge.prepared import PreparedModel
from toolkit.judge.residuals import residual_records
from toolkit.runner.machine import machine_name, versions
from toolkit.timing.first_call import Watch, measure_call

CPU = torch.device("cpu")
FORMATS = ["fp32", "fp16", "bf16", "amp-bf16"]
JUDGED = (
    "instance_norm:shape=8x32x128x256",
    "fc_add_layer_norm:shape=32768x256",
    "conv3d:shape=8x16x16x64x64:filters=16:kernel=1",
    "softmax_linear:hidden=256:batch=32768",
)


def line(what: str, value: float, unit: str, target: float, beside: str = "") -> None:
    verdict = "met" if value <= target else "MISSED"
    print(f"{what:<58}{value:7.2f} {unit:<2} target {target:g} {verdict}  {beside}", flush=True)


def until(command: list[str], wanted: str | None = None) -> float:
    """Return the seconds until the process ends or prints a line with `wanted`."""
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *command], text=True, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    ) as process:
        assert process.stderr
        shown = any(wanted is not None and wanted in text for text in process.stderr)
        seconds = time.perf_counter() - start
        process.kill() if shown else process.wait()
    if not shown and (wanted or process.returncode):
        raise SystemExit(f"{command} failed.")
    return seconds


def start_up() -> None:
    def median(command: str, wanted: str | None = None) -> float:
        return statistics.median(until(shlex.split(command), wanted) for _ in range(5))

    python, torch_s = median("-c pass"), median("-c 'import torch'")
    imported = median("-c 'import toolkit'")
    line("import toolkit", imported, "s", 0.5, f"(python alone {python:.2f} s)")
    line("opgauge --help", median("-m toolkit --help"), "s", 0.5)
    first = median("-m toolkit sweep quick", ": ok, error")
    line("first row of opgauge sweep quick", first, "s", 10, f"(import torch {torch_s:.1f} s)")


def many_trials(count: int) -> tuple[float, float]:
    """Return the seconds per trial after start-up, and the peak MiB of the sweep and its worker."""
    targets = [f"instance_norm:seed={seed}" for seed in range(count // len(FORMATS))]
    times: list[float] = []
    resident: list[int] = []

    def note(row: Record) -> None:
        assert row["status"] == "ok", row["message"]
        times.append(time.perf_counter())
        if len(times) % 50 == 0:
            family = [psutil.Process(), *psutil.Process().children()]
            resident.append(sum(process.memory_info().rss for process in family))

    # Timing cannot be turned off, so this includes its minimum of about 35 ms.
    tk.sweep(targets, "eager", FORMATS, timing_budget=1e-6, device=CPU, progress=False, on_row=note)
    settled = times[len(FORMATS) :]
    return (settled[-1] - settled[0]) / (len(settled) - 1), max(resident) / 2**20


def scaling(small: int, large: int) -> None:
    (short, low), (long, high) = many_trials(small), many_trials(large)
    line(f"time for a trial, of {small}, its shortest timing included", 1e3 * short, "ms", 50)
    line(f"time for a trial, {large} over {small} trials", long / short, "x", 1.1)
    line(f"memory, {large} over {small} trials", high / low, "x", 1.1, f"({low:.0f} MiB)")


@torch.no_grad()
def judging_memory(target: str) -> tuple[float, float]:
    """Return the peak MiB of judging one result, and of the bare float64 run."""
    (case,) = resolve(target)
    frozen, precision = FrozenCase.of(case), PRECISIONS["bf16"]
    input_set = frozen.input_sets[0]
    observed = Forward(PreparedModel(frozen, precision, CPU)).observe(input_set)
    assert isinstance(case.model, torch.nn.Module)
    model = case.model

    def run_in_float64(watch: Watch) -> None:
        with watch():
            model.double()(*(tensor.double() for tensor in case.args))

    def judge(watch: Watch) -> None:
        with watch():
            oracle = Oracle(frozen, CPU)
            oracle.is_weak(precision)
            residual_records(oracle.judge(observed, input_set, precision), observed)

    bare, judged = (measure_call(CPU, run)[1].peak_memory_mb for run in (run_in_float64, judge))
    if bare is None or judged is None:
        raise SystemExit("Peak memory cannot be measured on this system.")
    return judged, bare


def main() -> None:
    parts = ("start-up", "trials", "judging")
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=parts, action="append")
    parser.add_argument("--trials", type=int, nargs=2, default=(200, 2000))
    options = parser.parse_args()
    chosen = options.only or parts
    print(f"{machine_name(CPU)}, torch {versions()['torch']}")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["OPGAUGE_HOME"] = str(Path(scratch))
        if "start-up" in chosen:
            start_up()
        if "trials" in chosen:
            scaling(*options.trials)
        if "judging" in chosen:
            judging_memory("instance_norm:shape=2x2x512x512")  # This pays the one-off costs.
            for target in JUDGED:
                judged, bare = judging_memory(target)
                line(f"judging {target}", judged / bare, "x", 3, f"(float64 alone {bare:.0f} MiB)")


if __name__ == "__main__":
    main()
