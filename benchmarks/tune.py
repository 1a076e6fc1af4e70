"""`tune`'s bundle beside what an expert makes by hand, on the models suite at a budget of 0.01.

    python -m benchmarks.tune [unet distilbert resnet50 minilm] [--store FILE]

`tune` starts with empty caches. The rivals calibrate on the same examples as it does, and Olive is
one of them if it is installed. All are scored on all of the data, and timed in turns on one thread.

Targets: within 5% of the fastest rival that meets the budget on every model, 1.15 times as fast on
one, and each search with its saving in 10 minutes.
"""

import argparse
import contextlib
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

import toolkit as tk
from benchmarks.by_hand import ByHand, Runner, runner
from benchmarks.quantisers import MODELS, scores_of, times_in_turns
from toolkit.cases.case import batches, input_tensors
from toolkit.cli.tuning_report import tuning_report
from toolkit.quantisation.samples import choose_samples
from toolkit.timing.allocator import keeping_freed_memory
from toolkit.timing.paired import median_interval

_BUDGET, _TIME_LIMIT_S, _TARGET_S, _MARGIN = 0.01, 540, 600, 0.95
_ROUNDS, _FINAL_ROUNDS = 3, 12
_EAGER, _OURS = "eager fp32", "opgauge tune"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--store", type=Path, help="keep tune's rows here")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            os.environ |= {"OPGAUGE_HOME": folder, "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor"}
            _run(f"models/{name}", Path(folder), options.store)


def _run(target: str, folder: Path, store: Path | None) -> None:
    start = time.perf_counter()
    tuned = tk.tune(target, _BUDGET, time_limit=_TIME_LIMIT_S, store=store, resume=False)
    bundle = tuned.save(folder / "bundle")
    seconds = time.perf_counter() - start
    print(f"\n{tuning_report(tuned)}It took {seconds:.0f} s: {_verdict(seconds <= _TARGET_S)}.")
    case = tk.load_case(target)
    calibration = list(choose_samples(batches(tuned.case.calibration), None, []).read())
    with torch.no_grad():
        with contextlib.redirect_stdout(sys.stderr):  # The quantisers draw progress bars.
            by_hand = ByHand(case, calibration, folder)
            rivals = dict([*by_hand.unquantised(), *by_hand.quantised(), *by_hand.olive()])
        ours = {_EAGER: runner(case, case.model), _OURS: runner(case, tk.load_bundle(bundle))}
        with keeping_freed_memory():
            _compare(case, ours | rivals)


def _compare(case: tk.Case, runners: dict[str, Runner]) -> None:
    drops, tensors = _drops(case, runners), input_tensors(case)
    times = times_in_turns(runners, tensors, _ROUNDS)
    medians = {name: statistics.median(found) for name, found in times.items()}
    print(f"{case.name}: ms, speed-up, drop in {case.metric} on all of the data")
    for name, median in medians.items():
        print(f"  {name:44}{1e3 * median:8.1f}{medians[_EAGER] / median:7.2f}{drops[name]:9.4f}")
    within = [name for name in runners if name != _OURS and drops[name] <= _BUDGET]
    # A few rounds may misjudge which rival is the fastest, so the first two are timed again.
    finalists = [_OURS, *sorted(within, key=medians.__getitem__)[:2]]
    times = times_in_turns({name: runners[name] for name in finalists}, tensors, _FINAL_ROUNDS)
    rival = min(finalists[1:], key=lambda name: statistics.median(times[name]))
    ratios = [theirs / own for theirs, own in zip(times[rival], times[_OURS], strict=True)]
    low, speed, high = median_interval(ratios)
    met = speed >= _MARGIN and drops[_OURS] <= _BUDGET
    print(f"  against {rival}: {speed:.3f} ({low:.3f} to {high:.3f}): {_verdict(met)}", flush=True)


def _drops(case: tk.Case, runners: dict[str, Runner]) -> dict[str, float]:
    data = batches(case.data)
    assert data
    outputs = {
        name: torch.cat([run(batch.tensors) for batch in data.read()])
        for name, run in runners.items()
    }
    targets = torch.cat([batch.target for batch in data.read()]) if data.has_targets else None
    scores = {name: scores_of(case, out, outputs[_EAGER], targets) for name, out in outputs.items()}
    return {name: float((scores[_EAGER].values - s.values).mean()) for name, s in scores.items()}


def _verdict(met: bool) -> str:
    return "met" if met else "MISSED"


if __name__ == "__main__":
    main()
