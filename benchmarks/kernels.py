"""Times the fused backend's kernels on the `large` cases against the floor, eager and Inductor.

    python -m benchmarks.kernels             # needs a CUDA GPU
    python -m benchmarks.kernels --tune      # and the time of every plan that was tried
    python -m benchmarks.kernels --dry-run   # tiny cases on a CPU; times nothing

Times are medians between CUDA events, taken in turns, with L2 flushed and no launch cost. The
floor is bytes over the bandwidth, or FLOPs over the matmul rate, both measured in the same run.
A result that fails its accuracy verdict is not timed, and the exit status is then 1.

To tune, edit `toolkit/fusion/kernels/*_plans.py`, and put the winner first.
"""

import argparse
import math
import sys
import traceback
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from toolkit.backends.registry import find_backend
from toolkit.base.errors import summarise
from toolkit.base.precisions import PRECISIONS, Precision
from toolkit.cases.case import Case
from toolkit.cases.catalog import build_case
from toolkit.cases.frozen import FrozenCase
from toolkit.cases.targets import resolve
from toolkit.fusion.kernels import choice
from toolkit.judge.oracle import Oracle, routine_for
from toolkit.judge.prepared import PreparedModel
from toolkit.model import trees
from toolkit.model.tracing import Trace
from toolkit.runner.machine import machine_name
from toolkit.timing.roofline import roofline
from toolkit.trial.health import is_sound

# These targets are for fp16, against the faster of eager and Inductor.
TARGETS = {
    "fc_add_layer_norm/65536x256": 3.0,
    "fc_add_layer_norm/16384x768": 1.5,
    "instance_norm/2x32x128x128x128": 1.8,
    "instance_norm/16x64x256x256": 1.3,
    "conv3d/depthwise-8x64x32x56x56": 4.0,
}
BACKENDS = ("eager", "inductor", "fused")
_TINY: dict[str, dict[str, Any]] = {
    "fc_add_layer_norm": {"shape": (8, 16), "n": 16},
    "instance_norm": {"shape": (2, 2, 8, 8)},
    "conv3d": {"shape": (1, 2, 4, 4, 8), "filters": 2, "groups": 2, "kernel": 3, "padding": 1},
}
_ROUNDS = 50
_COLUMNS = ("case", "floor", *BACKENDS, "x floor", "ratio", "target", "verdict", "plan")


@dataclass
class Result:
    case: str
    target: float | None
    floor: float = math.nan
    times: dict[str, float] = field(default_factory=dict)
    """The time in microseconds of each backend whose result is right."""
    failures: dict[str, str] = field(default_factory=dict)
    rates: dict[str, Any] = field(default_factory=dict)
    plan: str = ""
    races: list[choice.Race] = field(default_factory=list)

    @property
    def ratio(self) -> float:
        """This is NaN unless all three were timed, as the missing baseline may be the faster."""
        if len(self.times) < len(BACKENDS):
            return math.nan
        return min(self.times["eager"], self.times["inductor"]) / self.times["fused"]

    @property
    def verdict(self) -> str:
        if math.isnan(self.ratio):
            return f"FAILED: {', '.join(self.failures)}" if self.failures else "not measured"
        if self.ratio < 1:
            return "LOSES" if self.target is None else "MISSED, and LOSES"
        if self.target is None:
            return "wins"
        return "met" if self.ratio >= self.target else "MISSED"

    def cells(self) -> list[str]:
        times = [self.floor, *(self.times.get(name, math.nan) for name in BACKENDS)]
        ratios = [times[-1] / self.floor, self.ratio, self.target or math.nan]
        numbers = [*(f"{time:.1f}" for time in times), *(f"{ratio:.2f}x" for ratio in ratios)]
        shown = ["-" if number.startswith("nan") else number for number in numbers]
        return [self.case, *shown, self.verdict, self.plan or "-"]


@torch.no_grad()
def measure(result: Result, case: Case, precision: Precision, device: torch.device) -> None:
    frozen = FrozenCase.of(case)
    prepared, oracle = PreparedModel(frozen, precision, device), Oracle(frozen, device, False)
    program, input_set, calls = prepared.program(), frozen.input_sets[0], {}
    torch.compiler.reset()
    with prepared.arithmetic():
        for name in BACKENDS:
            try:
                compiled = find_backend(name).compile(program)
                observed = routine_for(prepared, compiled).observe(input_set)
                verdict = oracle.judge(observed, input_set, precision)
                assert compiled.run
                call = partial(compiled.run, *program.args, **program.kwargs)
                if verdict.status != "ok":
                    result.failures[name] = verdict.explanation(precision) or verdict.status
                elif fallback := compiled.inspect(call).fallback:
                    result.failures[name] = f"{', '.join(fallback)} ran eagerly"
                else:
                    calls[name] = call
            except Exception as error:
                traceback.print_exc()
                result.failures[name] = summarise(error)
        if "fused" in calls:
            with choice.tuning() as result.races, choice.watching() as used:
                calls["fused"]()  # Tuning is done, so this only fetches the times.
            result.plan = ", ".join(compiled.plan.name for compiled in used)
        with Trace() as trace:
            outputs = trees.flatten(program.module(*program.args, **program.kwargs))[0]
        moved = trace.bytes_read_from_outside + sum(output.nbytes for output in outputs)
        if device.type == "cuda":
            times = choice.cold_times(list(calls.values()), _ROUNDS)
            result.times = dict(zip(calls, times, strict=True))
            # The floor's share of one microsecond is the floor in microseconds.
            result.rates = vars(roofline(trace.flops, moved, 1e-3, precision, device))
            result.floor = result.rates["roofline_share"]


def attempt(name: str, precision: Precision, device: torch.device) -> Result:
    """Measure one case. An error that stops it is listed among its failures."""
    result = Result(name, TARGETS[name] if precision.name == "fp16" else None)
    family, tiny = name.partition("/")[0], device.type == "cpu"
    if not is_sound(device):
        result.failures["the GPU"] = "an earlier case broke CUDA, so run this one by itself"
        return result
    try:
        case = build_case(family, name, **_TINY[family]) if tiny else resolve(name)[0]
        measure(result, case, precision, device)
    except Exception as error:
        traceback.print_exc()
        result.times, result.failures["the benchmark"] = {}, summarise(error)
    return result


def report(results: list[Result], tune: bool) -> str:
    rows = [_COLUMNS, *(result.cells() for result in results)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]
    if rates := next((result.rates for result in results if result.rates), None):
        lines.append(
            f"\nMicroseconds. The floor is from {rates['peak_gbps'] / 1e3:.2f} TB/s and "
            f"{rates['peak_gflops'] / 1e3:.0f} TFLOP/s. "
            "The ratio is the faster baseline's time over fused's."
        )
    for result in results:
        lines += [f"{result.case} on {name}: {why}" for name, why in result.failures.items()]
        for race in result.races if tune else ():
            lines.append(f"\n{result.case}")
            lines += [f"{race[plan]:10.1f}  {plan}" for plan in sorted(race, key=race.__getitem__)]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help="parts of case names; all five if none")
    parser.add_argument("--precision", default="fp16", choices=["fp32", "tf32", "fp16", "bf16"])
    parser.add_argument("--tune", action="store_true", help="print every plan's time")
    parser.add_argument("--dry-run", action="store_true", help="tiny cases on a CPU, untimed")
    options = parser.parse_args()
    names = [name for name in TARGETS if any(part in name for part in options.cases or [""])]
    if not names:
        parser.error(f"no case matches: choose from {', '.join(TARGETS)}")
    if not options.dry_run and not torch.cuda.is_available():
        parser.error("there is no CUDA GPU: --dry-run checks this script without one")
    device, results = torch.device("cpu" if options.dry_run else "cuda:0"), []
    if options.dry_run:
        print("DRY RUN on tiny cases: no Triton kernel runs, and nothing is measured.")
    print(f"{machine_name(device)}, torch {torch.__version__}, {options.precision}\n", flush=True)
    for name in names:
        results.append(attempt(name, PRECISIONS[options.precision], device))
        print(*results[-1].cells(), sep="  ", file=sys.stderr)  # In case a later one hangs.
    print(report(results, options.tune))
    raise SystemExit(any(result.failures for result in results))


if __name__ == "__main__":
    main()
