"""Runs everything that needs a GPU within half an hour, the most valuable steps first.

    python -m benchmarks.gpu_run --out DIR                 # all steps
    python -m benchmarks.gpu_run --out DIR kernels core    # some
    python -m benchmarks.gpu_run --out DIR --dry-run       # tiny, on a CPU, into DIR/dry-run

A failed step does not stop the next. DIR gets each step's log, `summary.json` and a folder for each
suite. Repeat a test or suite step that ran out of time: it goes on from what DIR holds.

With pytest-xdist and pytest-timeout, tests run side by side and broken workers are replaced. Timed
steps run alone.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]
# Half an hour, less the time to start a machine and to fetch the results.
_BUDGET_S = 1620
_LIMIT_S = 420
_GRACE_S = 15
SKIPPED = 77
"""The exit status of a step that found nothing to run."""
_OUT_OF_TIME = "out of time"
# These time nothing and mostly wait for compilers. Any other step has the GPU to itself.
_SIDE_BY_SIDE = (
    ("runtime-tests", "kernel-tests", "fused-tests"),
    ("other-tests", "matrix", "floors", "faults"),
)
_RECORD = "benchmarks.record_suite"


def gpu_test_files() -> list[str]:
    """Collecting the other files would import Streamlit and Plotly, which a GPU host may lack."""
    marked = {f for f in (ROOT / "tests").rglob("*.py") if "mark.gpu" in f.read_text("utf-8")}
    return [
        file.relative_to(ROOT).as_posix()
        for file in sorted((ROOT / "tests").rglob("test_*.py"))
        if marked & {file, file.with_name("conftest.py")}
    ]


def passed_before(log: Path) -> list[str]:
    """Return the options that deselect the tests which a log shows as passed.

    Only tests with parameters are deselected, since pytest matches a bare name as a prefix.
    """
    lines = [line for line in log.read_text("utf-8", "replace").splitlines() if " PASSED" in line]
    found = (re.search(r"tests/\S+::\w+\[.*?\](?= PASSED| *$)", line) for line in lines)
    return [f"--deselect={match[0]}" for match in found if match]


def steps(out: Path, dry_run: bool) -> dict[str, list[str]]:
    """Return each step's arguments to `python -m`."""
    pytest = ["pytest", "-m", "gpu", "-v", "--tb=short", "--continue-on-collection-errors"]
    small, large = "tests/fusion/test_kernels.py", "tests/fusion/test_on_gpu.py"
    # The matrix runs its own sweeps side by side, and every pytest worker would repeat them all.
    timed, matrix = "tests/gpu/test_measurements.py", "tests/gpu/test_matrix.py"
    runtimes = "tests/gpu/test_runtimes.py"
    named = small, large, timed, matrix, runtimes
    others = [file for file in gpu_test_files() if file not in named]
    device = ["--device", "cpu" if dry_run else "cuda"]
    sizes = ("1", "0") if dry_run else ("45", "15")
    floors = ["benchmarks.verdicts", *device, "--calibrate", "--check", "--no-models"]

    def record(suite: str) -> list[str]:
        places = ["--folder", str(out / suite), "--store", str(out / suite / "rows.db")]
        return [_RECORD, "--suite", "quick" if dry_run else suite, *device, *places]

    def quantised(step: str, *targets: str) -> list[str]:
        tiny = ["conv3d/small", "--backends", "eager"]
        store = ["--store", str(out / step / "rows.db")]
        return ["benchmarks.gpu_quantised", *(tiny if dry_run else targets), *device, *store]

    def workers(most: int) -> list[str]:
        if dry_run or not importlib.util.find_spec("xdist"):
            return []
        count = max(1, min(most, (os.cpu_count() or 1) * most // 16))
        options = ["-n", str(count), "-p", "benchmarks.gpu_workers"]
        if importlib.util.find_spec("pytest_timeout"):  # No signal reaches a wait for the GPU.
            options += ["--timeout=180", "--timeout-method=thread"]
        return options

    return {
        "runtime-tests": [*pytest, *workers(4), runtimes],
        "kernel-tests": [*pytest, *workers(8), small],
        "fused-tests": [*pytest, *workers(4), large],
        "kernels": ["benchmarks.kernels", "--tune", *["--dry-run"] * dry_run],
        "timing-tests": [*pytest, timed],
        "large": record("large"),
        "int8": quantised("int8", "conv3d/same", "fc_add_layer_norm"),
        "models": quantised("models", "models"),
        "other-tests": [*pytest, *workers(4), *others],
        "matrix": [*pytest, matrix],
        "floors": [*floors, "--cases", sizes[0], "--compiled", sizes[1], "--rounds", "0"],
        "faults": [*floors, "--cases", "0", "--rounds", "0" if dry_run else "1"],
        "core": record("core"),
    }


def rounds(names: list[str]) -> list[list[str]]:
    """Return the steps in order, grouping those that may share the GPU."""
    found: dict[object, list[str]] = {}
    for name in dict.fromkeys(names):
        found.setdefault(next((g for g in _SIDE_BY_SIDE if name in g), name), []).append(name)
    return list(found.values())


def start(arguments: list[str], log: Path, heading: str, shared: bool) -> subprocess.Popen[bytes]:
    """Start a step in a process group of its own, so that its workers stop with it."""
    environment = dict(os.environ)
    if shared:  # Otherwise every process would start a compiler for each core.
        environment["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    if heading and arguments[0] == _RECORD:  # Inductor's C++ would be most of a dry run.
        environment["CXX"] = "left-out-of-a-dry-run"
    with log.open("a", encoding="utf-8") as file:
        print(f"{heading}$ python -m {' '.join(arguments)}", file=file, flush=True)
        return subprocess.Popen(
            [sys.executable, "-u", "-m", *arguments],
            cwd=ROOT,
            env=environment,
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )


def finish(process: subprocess.Popen[bytes], arguments: list[str], limit_s: float) -> str:
    try:
        code = process.wait(limit_s)
    except subprocess.TimeoutExpired:
        return _OUT_OF_TIME
    finally:
        _stop(process)
    return {0: "passed", SKIPPED: "skipped"}.get(code, f"failed with status {code}")


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Interrupt first, so that pytest reports what it has and a sweep stores it.

    A worker that hangs on the GPU outlives its parent, and would slow all later steps.
    """
    for kind in (signal.SIGINT, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, kind)
            process.wait(_GRACE_S)


def run_round(
    commands: dict[str, list[str]], out: Path, limit_s: float, heading: str
) -> dict[str, tuple[str, int]]:
    """Run the steps together, and return each one's outcome and seconds."""
    began = time.monotonic()
    processes: dict[str, subprocess.Popen[bytes]] = {}

    def timed(name: str) -> tuple[str, int]:
        outcome = finish(processes[name], commands[name], limit_s)
        return outcome, round(time.monotonic() - began)

    with ThreadPoolExecutor(len(commands)) as pool:
        try:
            for name, command in commands.items():
                processes[name] = start(command, out / f"{name}.log", heading, len(commands) > 1)
            return dict(zip(commands, pool.map(timed, commands), strict=True))
        except BaseException:  # Ctrl-C does not reach their process groups.
            for process in processes.values():
                _stop(process)
            raise


def _has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def main() -> None:
    began, known = time.monotonic(), list(steps(Path(), dry_run=True))
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("steps", nargs="*", help=f"of {', '.join(known)}; all if none")
    parser.add_argument("--out", type=Path, required=True, help="the folder for logs and results")
    parser.add_argument("--budget", type=float, default=_BUDGET_S, help="seconds for all steps")
    parser.add_argument("--limit", type=float, default=_LIMIT_S, help="for each but the last")
    parser.add_argument("--dry-run", action="store_true", help="check the script on a CPU")
    options = parser.parse_args()
    if unknown := [name for name in options.steps if name not in known]:
        parser.error(f"unknown step {unknown[0]!r}: choose from {', '.join(known)}")
    if not options.dry_run and not _has_gpu():  # Otherwise every test would skip, and pass.
        parser.error("there is no CUDA GPU: --dry-run checks this script without one")
    out = options.out.resolve() / ("dry-run" if options.dry_run else "")
    out.mkdir(parents=True, exist_ok=True)
    heading = "DRY RUN, which says nothing about a GPU: " if options.dry_run else ""
    file, commands, outcomes = out / "summary.json", steps(out, options.dry_run), {}
    summary = json.loads(file.read_text()) if file.exists() else {}
    names = options.steps or known
    for together in (planned := rounds(names)):
        if (left_s := began + options.budget - time.monotonic()) <= 0:
            break
        for name in together:
            log = out / f"{name}.log"
            if summary.get(name, {}).get("outcome") != _OUT_OF_TIME or not log.exists():
                log.write_text("")
            elif commands[name][0] == "pytest":
                commands[name] += passed_before(log)
        limit_s = left_s if together is planned[-1] else min(options.limit, left_s)
        results = run_round({name: commands[name] for name in together}, out, limit_s, heading)
        for name, (outcome, seconds) in results.items():
            outcomes[name] = outcome
            summary[name] = {"outcome": outcome, "seconds": seconds, "dry_run": options.dry_run}
            print(f"{heading}{name}: {outcome} after {seconds} s ({out / name}.log)", flush=True)
        file.write_text(json.dumps(summary, indent=2))
    if unfinished := [name for name in names if outcomes.get(name, _OUT_OF_TIME) == _OUT_OF_TIME]:
        print(f"The time ran out. To go on, repeat this with the steps: {' '.join(unfinished)}")
    raise SystemExit(any(outcomes.get(name) not in ("passed", "skipped") for name in names))


if __name__ == "__main__":
    main()
