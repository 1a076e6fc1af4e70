"""A sweep of a real model against a plain script: time, memory and the winner's interval.

    python -m benchmarks.real_models [--model distilbert|unet]

Both run eager and ONNX Runtime in fp32 and bf16, from empty caches, one after the other. It prints
each figure beside its target. It uses only opgauge's public names, so it runs on any version.
Memory is the sum of the processes' proportional set sizes, in which a shared page counts once, so
it needs Linux. Other programs that have torch loaded lower it on both sides.

DistilBERT's peak comes from writing and loading the ONNX file.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks.sweep_speed import empty_caches

# Reading a large process's memory takes tens of milliseconds, and holds up its allocations.
_SAMPLE_S = 0.25


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_bytes: int
    output: str = ""

    @property
    def winner(self) -> dict[str, Any]:
        return dict(json.loads(self.output.splitlines()[-1]))


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    target: float | None
    """The most that the value may be."""
    detail: str
    layout: str = "{:.2f}"

    def __str__(self) -> str:
        verdict = ""
        if self.target is not None:
            met = "met" if self.value <= self.target else "MISSED"
            verdict = f"target {self.layout.format(self.target)} {met}"
        return f"  {self.name:<32}{self.layout.format(self.value):>7}  {verdict:<21}{self.detail}"


def figures(runs: Mapping[str, Run]) -> list[Figure]:
    """`runs` has a `script` and a `sweep`, and may have a `default` sweep and a `dynamic` one."""
    script, sweep = runs["script"], runs["sweep"]
    winner = sweep.winner
    low, high = winner["speedup_low"], winner["speedup_high"]
    memory = f"{sweep.peak_bytes / 2**20:.0f} MiB over {script.peak_bytes / 2**20:.0f} MiB"
    speed = f"{winner['speedup']:.2f}x [{low:.2f}, {high:.2f}]"
    found = [
        _time_ratio("time over the script's", sweep, script, 1.5),
        Figure("peak memory over the script's", sweep.peak_bytes / script.peak_bytes, 1.25, memory),
        Figure(
            "width of the winner's interval",
            high / low - 1,
            0.1,
            f"{winner['backend']} {winner['precision']}, {speed}",
            "{:.1%}",
        ),
    ]
    if default := runs.get("default"):
        found.append(Figure("default sweep", default.seconds, None, "", "{:.0f} s"))
    if dynamic := runs.get("dynamic"):
        found.append(_time_ratio("dynamic over static", dynamic, sweep, 3))
    return found


def _time_ratio(name: str, run: Run, other: Run, target: float) -> Figure:
    detail = f"{run.seconds:.0f} s over {other.seconds:.0f} s"
    return Figure(name, run.seconds / other.seconds, target, detail)


def measure(program: str, case: str) -> Run:
    command = [sys.executable, "-m", "benchmarks.real_model_runs", program, case]
    with tempfile.TemporaryDirectory() as folder:
        home, peak = Path(folder), 0
        with (home / "out").open("w") as out, (home / "errors").open("w") as errors:
            start = time.perf_counter()
            with psutil.Popen(command, env=empty_caches(home), stdout=out, stderr=errors) as root:
                while root.poll() is None:
                    peak = max(peak, _memory(root))
                    with contextlib.suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
                        root.wait(_SAMPLE_S)
            seconds = time.perf_counter() - start
        if root.returncode:
            raise SystemExit((home / "errors").read_text()[-2000:])
        return Run(seconds, peak, (home / "out").read_text())


def _memory(root: psutil.Process) -> int:
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total


def main() -> None:
    extras = {
        "distilbert": {"dynamic": ("sweep", "dynamic")},
        "unet": {"default": ("default", "unet")},
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=list(extras))
    parser.add_argument("--short", action="store_true", help="skip the dynamic and default sweeps")
    parser.add_argument("--rows", action="store_true", help="also print each run's trials")
    options = parser.parse_args()
    for model in [options.model] if options.model else extras:
        # Neither side should pay for downloading the model, or for reading it from a cold disk.
        measure("load", model)
        programs = {"script": ("script", model), "sweep": ("sweep", model)}
        programs |= {} if options.short else extras[model]
        runs = {name: measure(*program) for name, program in programs.items()}
        print(f"{model} on {runs['sweep'].winner['machine']}", *figures(runs), sep="\n", flush=True)
        for name, run in runs.items() if options.rows else ():
            print(f"\n{name}\n{run.output}")


if __name__ == "__main__":
    main()
