"""A whole sweep against the plain script that a user would write, from empty caches and again.

    python -m benchmarks.sweep_speed

Targets: at most 1.25 times the script's time cold, and a third of it on a rerun.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import toolkit as tk

TARGETS = {"cold": 1.25, "rerun": 1 / 3}


def timed(home: Path, *arguments: str) -> tuple[float, str]:
    """A module's wall time and output, with all caches and temporary files under `home`."""
    (home / "tmp").mkdir(parents=True, exist_ok=True)
    places = {"OPGAUGE_HOME": str(home), "TMPDIR": str(home / "tmp")}
    environment = {k: v for k, v in os.environ.items() if k != "TORCHINDUCTOR_CACHE_DIR"} | places
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", *arguments], env=environment, capture_output=True, text=True
    )
    if done.returncode:
        raise SystemExit(done.stderr[-2000:])
    return time.perf_counter() - start, done.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--suite", default="core")
    parser.add_argument("--keep", type=Path, help="an empty folder in which to keep the store")
    options = parser.parse_args()
    sweep = f"toolkit sweep {options.suite} -b eager,inductor,onnxruntime -p fp32,fp16,bf16"
    sweep += " --device cpu"
    with tempfile.TemporaryDirectory() as scratch:
        plain, lines = timed(Path(scratch) / "plain", "benchmarks.plain_sweep", options.suite)
        print(f"plain script {plain:.0f} s, {lines.count(' error ')} trials ran", flush=True)
        home = options.keep or Path(scratch) / "opgauge"
        for name, target in TARGETS.items():
            seconds, _ = timed(home, *sweep.split())
            df = tk.load(home / "runs.db")
            df = df[df["run_id"] == df["run_id"].iloc[-1]]
            print(
                f"opgauge {name} {seconds:.0f} s, {seconds / plain:.2f} of the script's; target "
                f"{target:.2f} {'met' if seconds / plain <= target else 'MISSED'}; "
                f"{dict(Counter(df['status']))}, {df['inconclusive'].sum()} inconclusive",
                flush=True,
            )
        seconds, _ = timed(home, *sweep.split(), "--resume")
        print(f"opgauge --resume {seconds:.0f} s, {seconds / plain:.2f} of the script's")
    print(df["machine"].iloc[0], df["versions"].iloc[0])


if __name__ == "__main__":
    main()
