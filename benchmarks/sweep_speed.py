"""Times a sweep against the plain script that a user would write, with cold and warm caches.

    python -m benchmarks.sweep_speed

Targets: at most 1.25 times the script's time cold, and a third of it on a rerun.

A sweep does not compile ahead on spare cores, since that would disturb the timings and `compile_s`.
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

RUNS = {"cold": ((), 1.25), "rerun": ((), 1 / 3), "resumed": (("--resume",), 1 / 3)}


def empty_caches(home: Path) -> dict[str, str]:
    """Return an environment that puts all caches and temporary files under `home`."""
    (home / "tmp").mkdir(parents=True, exist_ok=True)
    places = {"OPGAUGE_HOME": str(home), "TMPDIR": str(home / "tmp")}
    return {k: v for k, v in os.environ.items() if k != "TORCHINDUCTOR_CACHE_DIR"} | places


def timed(home: Path, *arguments: str) -> tuple[float, str]:
    """Run a module with its caches under `home`, and return its wall time and output."""
    environment = empty_caches(home)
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
        plain, output = timed(Path(scratch) / "plain", "benchmarks.plain_sweep", options.suite)
        *lines, on_other_shapes = output.splitlines()
        scripts = {"every shape": plain, "given shapes only": plain - float(on_other_shapes)}
        print(f"plain script, in which {sum(' error ' in line for line in lines)} trials ran")
        print(*(f"  {name}: {seconds:.0f} s" for name, seconds in scripts.items()), sep="\n")
        home = options.keep or Path(scratch) / "opgauge"
        for name, (flags, target) in RUNS.items():
            seconds, _ = timed(home, *sweep.split(), *flags)
            df = tk.load(home / "runs.db")
            df = df[df["run_id"] == df["run_id"].iloc[-1]]
            rows = f"{dict(Counter(df['status']))}, {df['inconclusive'].sum()} inconclusive"
            print(f"opgauge {name}: {seconds:.0f} s; {rows}")
            for script, whole in scripts.items():
                ratio = seconds / whole
                verdict = "met" if ratio <= target else "MISSED"
                print(f"  {ratio:.2f} of {script}; target {target:.2f} {verdict}", flush=True)
    print(df["machine"].iloc[0], df["versions"].iloc[0])


if __name__ == "__main__":
    main()
