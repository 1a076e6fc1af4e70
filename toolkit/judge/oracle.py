"""Computes a case's float64 reference and rounding floor, and judges results against them."""

import math
import time
from dataclasses import replace
from functools import cached_property

import torch

from toolkit.backends.contract import Compiled, Unsupported
from toolkit.base.errors import summarise
from toolkit.base.precisions import Precision
from toolkit.cases.frozen import FrozenCase, InputSet
from toolkit.judge.accuracy import (
    DESTROYED,
    Expected,
    Finding,
    Size,
    Verdict,
    dtype_kind,
    excess_limit,
)
from toolkit.judge.floor_cache import FloorCache, Sizes
from toolkit.judge.modes import Backward, Forward, Observation
from toolkit.judge.prepared import PreparedModel, Reference, Simulation, rounded
from toolkit.judge.training import Training
from toolkit.timing.threads import thread_count

_ROUTINES: dict[str, type[Forward]] = {"forward": Forward, "backward": Backward, "train": Training}
_FLOOR_RUNS = 3
# Three runs miss rare events, such as a max-pool winner that flips. Before a tensor fails, more
# runs with `limit` times the noise try to reach its error, and a near miss gets more still. Each
# pair is a number of runs, and the largest multiple of the limit for which they are made.
_EXTRA_RUNS = ((8, math.inf), (24, 4.0))
# Norms over this many entries barely vary from run to run, so one run is as good as three.
_LARGE_TENSOR = 100_000
# Atomic adds on a GPU make two float64 runs differ by far less than this.
_REPEATABLE = 1e-9
# A reference that takes this much CPU time makes its floors worth keeping on disk.
_WORTH_KEEPING_S = 0.02


def routine_for(prepared: PreparedModel, compiled: Compiled | None = None) -> Forward:
    return _ROUTINES[prepared.frozen.mode](prepared, compiled)


class Oracle:
    """Judges observations of one case. Each float64 run is made once and cached."""

    def __init__(self, frozen: FrozenCase, device: torch.device, for_fp64: bool = False) -> None:
        self.frozen, self.device, self._for_fp64 = frozen, device, for_fp64
        self._expected: dict[InputSet, dict[str, Expected]] = {}
        self._outputs: dict[InputSet, list[str]] = {}
        self._spreads: dict[tuple[InputSet, Precision, float, int], Sizes] = {}
        self._floor_cache = FloorCache(frozen)
        # The trial's thread count is for timing. Float64 runs use all of the process's threads.
        self._threads = torch.get_num_threads()

    def expected(self, input_set: InputSet) -> dict[str, Expected]:
        if input_set not in self._expected:
            start = time.process_time()
            observed = self._first_run(input_set)
            slow = self.device.type == "cpu" and time.process_time() - start > _WORTH_KEEPING_S
            expected = {name: Expected(tensor) for name, tensor in observed.tensors.items()}
            if input_set is self.frozen.input_sets[0]:
                self._require_repeatable(expected, self._run_reference(input_set))
            if slow:
                self._floor_cache.enable(input_set, expected)
            self._expected[input_set], self._outputs[input_set] = expected, list(observed.outputs)
        return self._expected[input_set]

    def floor(self, input_set: InputSet, precision: Precision) -> Sizes:
        large = all(e.values.numel() >= _LARGE_TENSOR for e in self.expected(input_set).values())
        return self._spread(input_set, precision, 1.0, 1 if large else _FLOOR_RUNS)

    def judge(self, observed: Observation, input_set: InputSet, precision: Precision) -> Verdict:
        findings = self._findings(observed, input_set, precision)
        limit = excess_limit(precision)
        for runs, nearness in _EXTRA_RUNS:
            failing = [f for f in findings if f.status == "inaccurate"]
            if not failing or any(
                f.error > DESTROYED or f.excess > nearness * limit for f in failing
            ):
                break
            reach = self._spread(input_set, precision, limit, runs)
            findings = [_excuse_if_reached(finding, reach[finding.name]) for finding in findings]
        return Verdict(findings)

    def is_weak(self, precision: Precision) -> bool:
        """Whether zeros, or the answer for another input, would pass as this input's answer."""
        input_set = self.frozen.input_sets[0]
        zeros = {name: expected.size for name, expected in self.expected(input_set).items()}
        # An input that changes nothing at all is unused, which is no weakness of the check.
        wrong = [zeros, *self._changes[:1], *(c for c in self._changes[1:] if _is_change(c))]
        return any(not self._failing(sizes, precision) for sizes in wrong)

    def is_stale(self, routine: Forward, precision: Precision) -> bool:
        """Whether a call on other inputs gives the given inputs' answer instead."""
        if not self._changes:
            return False
        given = self.frozen.input_sets[0]
        halved = {name: size * 0.5 for name, size in self._changes[0].items()}
        moved, expected = self._failing(halved, precision), self.expected(given)
        # A gradient that is exactly zero here has no floor, so a tiny move of it proves nothing.
        if not any(name in self._outputs[given] or expected[name].size.peak for name in moved):
            return False
        observed = routine.observe(self.frozen.other_input_sets[0])
        return Verdict(self._findings(observed, given, precision)).status == "ok"

    def within_tolerance(self, observed: Observation) -> bool | None:
        """Whether the given inputs' result meets the user's `rtol` and `atol`, if any are set."""
        rtol, atol = self.frozen.settings.rtol, self.frozen.settings.atol
        if rtol is None and atol is None:
            return None
        expected = self.expected(self.frozen.input_sets[0]).values()
        pairs = zip(expected, observed.tensors.values(), strict=False)
        return all(wanted.within(actual, rtol or 0.0, atol or 0.0) for wanted, actual in pairs)

    @cached_property
    def _changes(self) -> list[Sizes]:
        """How far the answer moves for each set of other inputs."""
        expected = self.expected(given := self.frozen.input_sets[0])
        return self._floor_cache.get(given, self._for_fp64, lambda: self._run_others(expected))

    def _run_others(self, expected: dict[str, Expected]) -> list[Sizes]:
        changes = []
        for input_set in self.frozen.other_input_sets:
            try:
                changes.append(_distances(expected, self._run_reference(input_set)))
            except Exception:  # The model has rules for its inputs that redrawing broke.
                break
        return changes

    @cached_property
    def _reference(self) -> Forward:
        return routine_for(Reference(self.frozen, self.device, self._for_fp64))

    def _first_run(self, input_set: InputSet) -> Observation:
        try:
            return self._run_reference(input_set)
        except Unsupported:
            raise
        except Exception as error:
            if input_set is not self.frozen.input_sets[0]:
                raise Unsupported(
                    f"The model fails at shape {input_set.shape} of its range "
                    f"({summarise(error)}): narrow the range, or give one to each input that "
                    "shares the axis."
                ) from error
            if self.frozen.redrawn:
                raise Unsupported(
                    f"The model refuses these redrawn inputs ({summarise(error)}): let it close "
                    "over the inputs that must stay as they are."
                ) from error
            raise

    def _run_reference(self, input_set: InputSet) -> Observation:
        with thread_count(self._threads):
            return self._reference.observe(input_set)

    def _require_repeatable(self, expected: dict[str, Expected], again: Observation) -> None:
        # A mathematically zero gradient is all noise, so it is measured against the others.
        largest = max((e.size.l2 for e in expected.values() if not e.discrete), default=0.0)
        for name, size in _distances(expected, again).items():
            scale = expected[name].size.l2 if name in again.outputs else largest
            if size.l2 > _REPEATABLE * scale:
                raise Unsupported(
                    f"The model is random or keeps state: two float64 runs on one input gave a "
                    f"different {name}, so accuracy cannot be judged. Turn off dropout and other "
                    "live randomness, or pass the noise in as an input."
                )

    def _spread(self, input_set: InputSet, precision: Precision, gain: float, runs: int) -> Sizes:
        """Return the largest distance of the noisy float64 runs from the reference."""
        if (key := (input_set, precision, gain, runs)) not in self._spreads:
            self.expected(input_set)
            what = precision, gain, runs, self._for_fp64
            (self._spreads[key],) = self._floor_cache.get(
                input_set, what, lambda: [self._simulate(*key)]
            )
        return self._spreads[key]

    def _simulate(self, input_set: InputSet, precision: Precision, gain: float, runs: int) -> Sizes:
        expected = self.expected(input_set)
        sizes = {name: _least_floor(e, precision) for name, e in expected.items()}
        noisy = Simulation(self.frozen, precision, self.device, gain, runs, self._for_fp64)
        routine = routine_for(noisy)
        with thread_count(self._threads):
            for _ in range(runs):
                distances = _distances(expected, routine.observe(input_set))
                sizes = {name: size | distances[name] for name, size in sizes.items()}
        return sizes

    def _findings(
        self, observed: Observation, input_set: InputSet, precision: Precision
    ) -> list[Finding]:
        expected, floor = self.expected(input_set), self.floor(input_set, precision)
        outputs, limit = self._outputs[input_set], excess_limit(precision)
        # Outputs match by position, so a backend may return a tuple for a dataclass.
        actual = dict(zip(outputs, observed.outputs.values(), strict=False)) | observed.derived
        peaks = {
            kind: max(
                (e.size.peak for n, e in expected.items() if (n in outputs) == kind), default=0
            )
            for kind in (True, False)
        }
        findings = []
        for name, wanted in expected.items():
            tensor, is_output = actual.get(name), name in outputs
            distance, nonfinite = wanted.distance(tensor)
            finding = Finding(name, is_output, wanted, distance, floor[name], limit, nonfinite)
            mismatch = ""
            if is_output and (count := len(observed.outputs)) != len(outputs):
                mismatch = f"is one of {len(outputs)} outputs, but {count} came back"
            elif tensor is not None:
                mismatch = _mismatch(finding, tensor)
            findings.append(replace(finding, mismatch=mismatch, peer_peak=peaks[is_output]))
        return findings

    def _failing(self, distances: Sizes, precision: Precision) -> set[str]:
        """Name the tensors that would be inaccurate at these distances from the reference."""
        input_set = self.frozen.input_sets[0]
        floor, limit = self.floor(input_set, precision), excess_limit(precision)
        findings = (
            Finding(name, True, wanted, distances[name], floor[name], limit, peer_peak=math.inf)
            for name, wanted in self.expected(input_set).items()
        )
        return {finding.name for finding in findings if finding.status == "inaccurate"}


def _mismatch(finding: Finding, actual: torch.Tensor) -> str:
    """Say why the values cannot be compared, if they cannot."""
    wanted = finding.expected.values
    # An infinite floor means that rounding alone changes the shape or the mask.
    unexplained = finding.floor.l2 < finding.distance.l2 == math.inf
    if unexplained and actual.shape != wanted.shape:
        return f"has shape {tuple(actual.shape)}, not {tuple(wanted.shape)}"
    if (kind := dtype_kind(wanted.dtype)) != dtype_kind(actual.dtype):
        return f"has dtype {str(actual.dtype).removeprefix('torch.')}, but the model's is {kind}"
    return "has ordinary values or NaN where the reference is masked" if unexplained else ""


def _distances(expected: dict[str, Expected], observed: Observation) -> Sizes:
    tensors = observed.tensors
    return {name: e.distance(tensors.get(name))[0] for name, e in expected.items()}


def _is_change(sizes: Sizes) -> bool:
    return any(size.peak > 0 for size in sizes.values())


def _least_floor(expected: Expected, precision: Precision) -> Size:
    """Return the error of storing the exact answer: one rounding, and more on underflow."""
    if expected.discrete:
        return Size(0.0, 0.0)
    stored = expected.rounding(lambda values: rounded(values, precision.storage))
    return stored | expected.size * precision.unit_roundoff


def _excuse_if_reached(finding: Finding, reach: Size) -> Finding:
    if finding.status != "inaccurate":
        return finding
    if finding.distance.multiple_of(finding.floor * finding.limit | reach) > 1:
        return finding
    return replace(finding, excused=True)
