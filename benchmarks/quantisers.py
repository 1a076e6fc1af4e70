"""opgauge's int8 beside ONNX Runtime's own quantisers and OpenVINO with NNCF, on the models suite.

    python -m benchmarks.quantisers [unet distilbert resnet50 minilm]

All calibrate on the same quarter of the data, are scored on all of it, and are timed in turns on
one thread. Ours are called through `tk.inference`. The target is to be within 5% of the speed of
the fastest rival, at no worse a score.
"""

import argparse
import contextlib
import copy
import functools
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

import toolkit as tk
from benchmarks.by_hand import ByHand, Runner, runner
from toolkit.cases.case import batches, input_tensors
from toolkit.judge import metrics
from toolkit.judge.score_interval import drop_interval
from toolkit.quantisation.samples import choose_samples
from toolkit.runner.machine import machine_name
from toolkit.timing.allocator import keeping_freed_memory
from toolkit.timing.paired import median_interval

MODELS = ["unet", "distilbert", "resnet50", "minilm"]
_OURS = [(b, p) for b in ("onnxruntime", "openvino") for p in ("int8", "int8-dynamic")]
_OURS += [("openvino", "int8:calibrator=percentile")]  # NNCF's default ranges clip too.
_EAGER, _ROUNDS, _MARGIN = "eager fp32", 20, 0.95


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=MODELS)
    torch.set_num_threads(1)
    print(machine_name(torch.device("cpu")))
    for name in parser.parse_args().models:
        case = tk.load_case(f"models/{name}")
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            with contextlib.redirect_stdout(sys.stderr):  # The quantisers draw progress bars.
                ours, rivals = (
                    dict(_ours(case)),
                    dict(ByHand(case, _samples(case), Path(folder)).quantised()),
                )
            with keeping_freed_memory():
                _compare(case, ours, rivals)


def _samples(case: tk.Case) -> list[list[Tensor]]:
    return list(choose_samples(None, batches(case.data), input_tensors(case)).read())


def _ours(case: tk.Case) -> Iterator[tuple[str, Runner]]:
    for backend, precision in _OURS:
        model = copy.deepcopy(case.model)
        tk.inference(model, backend=backend, precision=precision, calibration=case, frozen=True)
        yield f"opgauge, {backend} {precision}", runner(case, model)


def _compare(case: tk.Case, ours: dict[str, Runner], rivals: dict[str, Runner]) -> None:
    runners = {_EAGER: runner(case, case.model), **ours, **rivals}
    data = batches(case.data)
    assert data
    outputs = {
        name: torch.cat([run(b.tensors) for b in data.read()]) for name, run in runners.items()
    }
    targets = torch.cat([b.target for b in data.read()]) if data.has_targets else None
    exact = outputs[_EAGER]
    scores = {name: scores_of(case, found, exact, targets) for name, found in outputs.items()}
    means = {name: float(found.values.mean()) for name, found in scores.items()}
    times = times_in_turns(runners, input_tensors(case), _ROUNDS)
    medians = {name: statistics.median(found) for name, found in times.items()}
    print(f"\n{case.name}: ms, speed-up, {case.metric}, relative error on all of the data")
    for name, found in outputs.items():
        speedup, error = medians[_EAGER] / medians[name], (found - exact).norm() / exact.norm()
        print(f"  {name:46}{1e3 * medians[name]:8.1f}{speedup:7.2f}{means[name]:9.4f}{error:8.3f}")

    rival = min(rivals, key=medians.__getitem__)
    own = min(ours, key=lambda name: (means[name] < means[rival], medians[name]))
    low, speed, high = median_interval(
        [a / b for a, b in zip(times[rival], times[own], strict=True)]
    )
    theirs, mine = (scores[name].values.numpy() for name in (rival, own))
    least, most = drop_interval(mine, theirs, mine * 0 + 1, scores[own].resolution)
    met = speed >= _MARGIN and means[own] >= means[rival]
    print(
        f"  {own} against {rival}: speed {speed:.3f} ({low:.3f} to {high:.3f}), score "
        f"{means[own] - means[rival]:+.4f} ({least:+.4f} to {most:+.4f}): "
        f"{'met' if met else 'MISSED'}",
        flush=True,
    )


def scores_of(
    case: tk.Case, output: Tensor, exact: Tensor, targets: Tensor | None
) -> metrics.Scores:
    if case.metric == "dice":
        return metrics.dice(output, targets, "")
    if case.metric == "agreement":
        return metrics.matches(output.argmax(-1), exact.argmax(-1))
    return metrics.cosine(output, exact)


def times_in_turns(
    runners: dict[str, Runner], tensors: list[Tensor], rounds: int
) -> dict[str, list[float]]:
    """In each round, every runner makes one call that refills the caches and one that is timed."""
    calls = [(name, functools.partial(run, tensors)) for name, run in runners.items()]
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds):
        for name, call in calls:
            call()
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
        calls.reverse()
    return times


if __name__ == "__main__":
    main()
