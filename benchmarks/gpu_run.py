"""Everything that needs a GPU, in steps that each stop within ten minutes.

    python -m benchmarks.gpu_run --out DIR                 # all steps
    python -m benchmarks.gpu_run --out DIR kernels core    # some
    python -m benchmarks.gpu_run --out DIR --dry-run       # tiny, on a CPU, into DIR/dry-run

A failed step does not stop the next. DIR gets each step's log, `summary.json` and the recorded
Parquet files. Repeat a test or suite step that ran out of time: it goes on from what DIR holds.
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
from pathlib import Path

ROOT = Path(__file__).parents[1]
# Ten minutes, less the time to start and to stop.
_LIMIT_S = 560
_GRACE_S = 15
_OUT_OF_TIME = "out of time"


def gpu_test_files() -> list[str]:
    """Collecting the other files would import Streamlit and Plotly, which a GPU host may lack."""
    marked = {f for f in (ROOT / "tests").rglob("*.py") if "mark.gpu" in f.read_text("utf-8")}
    return [
        file.relative_to(ROOT).as_posix()
        for file in sorted((ROOT / "tests").rglob("test_*.py"))
        if marked & {file, file.with_name("conftest.py")}
    ]


def passed_before(log: Path) -> list[str]:
    """Options that leave out the tests which a log shows as passed.

    Only those with parameters: pytest matches a prefix, and a bare name may be another's.
    """
    lines = [line for line in log.read_text("utf-8", "replace").splitlines() if " PASSED" in line]
    found = (re.search(r"tests/\S+::\w+\[.*?\](?= PASSED| *$)", line) for line in lines)
    return [f"--deselect={match[0]}" for match in found if match]


def steps(out: Path, dry_run: bool) -> dict[str, list[str]]:
    """Each step's arguments to `python -m`."""
    pytest = ["pytest", "-m", "gpu", "-v", "--tb=short", "--continue-on-collection-errors"]
    if importlib.util.find_spec("xdist") and not dry_run:
        pytest += ["-n", "4"]  # They mostly wait for compilers.
    files = gpu_test_files()
    small, large = "tests/fusion/test_kernels.py", "tests/fusion/test_on_gpu.py"
    device = ["--device", "cpu" if dry_run else "cuda"]
    sizes = ("1", "0") if dry_run else ("45", "15")
    floors = ["benchmarks.verdicts", *device, "--calibrate", "--check"]

    def record(suite: str) -> list[str]:
        suite = "quick" if dry_run else suite
        places = ["--folder", str(out), "--store", str(out / f"{suite}.db")]
        return ["benchmarks.record_suite", "--suite", suite, *device, *places]

    return {
        "kernel-tests": [*pytest, small],
        "fused-tests": [*pytest, large],
        "other-tests": [*pytest, *(file for file in files if file not in (small, large))],
        "kernels": ["benchmarks.kernels", "--tune", *["--dry-run"] * dry_run],
        "floors": [*floors, "--cases", sizes[0], "--compiled", sizes[1], "--rounds", "0"],
        "faults": [*floors, "--cases", "0", "--rounds", "0" if dry_run else "1"],
        "core": record("core"),
        "large": record("large"),
    }


def run(arguments: list[str], log: Path, limit_s: float, heading: str = "") -> str:
    """Run one step in a process group of its own, so that its workers stop with it."""
    with log.open("a", encoding="utf-8") as file:
        print(f"{heading}$ python -m {' '.join(arguments)}", file=file, flush=True)
        command = [sys.executable, "-u", "-m", *arguments]
        process = subprocess.Popen(
            command, cwd=ROOT, stdout=file, stderr=subprocess.STDOUT, start_new_session=True
        )
    try:
        code = process.wait(limit_s)
    except subprocess.TimeoutExpired:
        return _OUT_OF_TIME
    finally:
        _stop(process)
    return f"failed with status {code}" if code else "passed"


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Interrupt first, so that pytest reports what it has and a sweep stores it."""
    for kind in (signal.SIGINT, signal.SIGKILL):
        if process.poll() is None:
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, kind)
                process.wait(_GRACE_S)


def _has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def main() -> None:
    known = list(steps(Path(), dry_run=True))
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("steps", nargs="*", help=f"of {', '.join(known)}; all if none")
    parser.add_argument("--out", type=Path, required=True, help="the folder for logs and results")
    parser.add_argument("--limit", type=float, default=_LIMIT_S, help="seconds for each step")
    parser.add_argument("--dry-run", action="store_true", help="check the script on a CPU")
    options = parser.parse_args()
    if unknown := [name for name in options.steps if name not in known]:
        parser.error(f"unknown step {unknown[0]!r}: choose from {', '.join(known)}")
    if not options.dry_run and not _has_gpu():  # Or every test would skip, and so pass.
        parser.error("there is no CUDA GPU: --dry-run checks this script without one")
    out = options.out.resolve() / ("dry-run" if options.dry_run else "")
    out.mkdir(parents=True, exist_ok=True)
    heading = "DRY RUN, which says nothing about a GPU: " if options.dry_run else ""
    file, commands, outcomes = out / "summary.json", steps(out, options.dry_run), []
    summary = json.loads(file.read_text()) if file.exists() else {}
    for name in options.steps or known:
        start, log = time.monotonic(), out / f"{name}.log"
        command = commands[name]
        if summary.get(name, {}).get("outcome") != _OUT_OF_TIME or not log.exists():
            log.write_text("")
        elif command[0] == "pytest":
            command += passed_before(log)
        outcomes.append(run(command, log, options.limit, heading))
        seconds = round(time.monotonic() - start)
        summary[name] = {"outcome": outcomes[-1], "seconds": seconds, "dry_run": options.dry_run}
        file.write_text(json.dumps(summary, indent=2))
        print(f"{heading}{name}: {outcomes[-1]} after {seconds} s ({log})", flush=True)
    raise SystemExit(set(outcomes) != {"passed"})


if __name__ == "__main__":
    main()
