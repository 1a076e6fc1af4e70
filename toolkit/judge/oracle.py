"""What a case should give, and how far rounding may move that."""

import contextlib
import math
import time
from collections.abc import Iterator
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
    excess_limit,
)
from toolkit.judge.floor_cache import FloorCache, Sizes
from toolkit.judge.modes import Backward, Forward, Observation
from toolkit.judge.prepared import PreparedModel, Reference, Simulation, rounded
from toolkit.judge.training import Training

_ROUTINES: dict[str, type[Forward]] = {"forward": Forward, "backward": Backward, "train": Training}
_FLOOR_RUNS = 3
# Three runs miss rare events, such as a max-pool winner that flips. Before a tensor fails, this
# many runs with noise `limit` times larger get the chance to reach its error, and a near miss gets
# more. Each pair is the number of runs, and the largest multiple of the limit that deserves them.
_SECOND_CHANCES = ((8, math.inf), (24, 4.0))
# Norms over this many entries barely vary from run to run, so one run is as good as three.
_LARGE_TENSOR = 100_000
# Atomic adds on a GPU make two float64 runs differ by far less than this.
_REPEATABLE = 1e-9
# A reference that takes this much CPU time makes its floors worth keeping on disk.
_WORTH_KEEPING_S = 0.02


def routine_for(prepared: PreparedModel, compiled: Compiled | None = None) -> Forward:
    return _ROUTINES[prepared.frozen.mode](prepared, compiled)


class Oracle:
    """Judges observations of one subject. Every float64 run is made once and kept."""

    def __init__(self, frozen: FrozenCase, device: torch.device, for_fp64: bool = False) -> None:
        self.frozen, self.device, self._for_fp64 = frozen, device, for_fp64
        self._expected: dict[InputSet, dict[str, Expected]] = {}
        self._outputs: dict[InputSet, list[str]] = {}
        self._spreads: dict[tuple[InputSet, Precision, float, int], Sizes] = {}
        self._floor_cache = FloorCache(frozen)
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
                self._floor_cache.watch(input_set, expected)
            self._expected[input_set], self._outputs[input_set] = expected, list(observed.outputs)
        return self._expected[input_set]

    def floor(self, input_set: InputSet, precision: Precision) -> Sizes:
        large = all(e.values.numel() >= _LARGE_TENSOR for e in self.expected(input_set).values())
        return self._spread(input_set, precision, 1.0, 1 if large else _FLOOR_RUNS)

    def judge(self, observed: Observation, input_set: InputSet, precision: Precision) -> Verdict:
        findings = self._findings(observed, input_set, precision)
        limit = excess_limit(precision)
        for runs, nearness in _SECOND_CHANCES:
            failing = [f for f in findings if f.status == "inaccurate"]
            if not failing or any(
                f.error > DESTROYED or f.excess > nearness * limit for f in failing
            ):
                break
            reach = self._spread(input_set, precision, limit, runs)
            findings = [_second_chance(finding, reach[finding.name]) for finding in findings]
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

    @cached_property
    def _changes(self) -> list[Sizes]:
        """How far the answer moves for each set of other inputs."""
        expected = self.expected(given := self.frozen.input_sets[0])
        return self._floor_cache.recall(given, self._for_fp64, lambda: self._run_others(expected))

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
        with self._all_threads():
            return self._reference.observe(input_set)

    def _require_repeatable(self, expected: dict[str, Expected], again: Observation) -> None:
        # A gradient that is zero on paper is all noise, so it is measured against the others.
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
        """The farthest that noisy float64 runs land from the reference."""
        if (key := (input_set, precision, gain, runs)) not in self._spreads:
            self.expected(input_set)
            what = precision, gain, runs, self._for_fp64
            (self._spreads[key],) = self._floor_cache.recall(
                input_set, what, lambda: [self._simulate(*key)]
            )
        return self._spreads[key]

    def _simulate(self, input_set: InputSet, precision: Precision, gain: float, runs: int) -> Sizes:
        expected = self.expected(input_set)
        sizes = {name: _least_floor(e, precision) for name, e in expected.items()}
        noisy = Simulation(self.frozen, precision, self.device, gain, runs, self._for_fp64)
        routine = routine_for(noisy)
        with self._all_threads():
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
            elif tensor is not None and floor[name].l2 < distance.l2 == math.inf:
                shapes = tuple(tensor.shape), tuple(wanted.values.shape)
                mismatch = "has shape {}, not {}".format(*shapes)
                if shapes[0] == shapes[1]:
                    mismatch = "has ordinary values or NaN where the reference is masked"
            findings.append(replace(finding, mismatch=mismatch, neighbours=peaks[is_output]))
        return findings

    def _failing(self, distances: Sizes, precision: Precision) -> set[str]:
        """The tensors that would be inaccurate at these distances from the reference."""
        input_set = self.frozen.input_sets[0]
        floor, limit = self.floor(input_set, precision), excess_limit(precision)
        findings = (
            Finding(name, True, wanted, distances[name], floor[name], limit, neighbours=math.inf)
            for name, wanted in self.expected(input_set).items()
        )
        return {finding.name for finding in findings if finding.status == "inaccurate"}

    @contextlib.contextmanager
    def _all_threads(self) -> Iterator[None]:
        """The trial's thread count is for timing; float64 runs may use the process's own."""
        threads = torch.get_num_threads()
        torch.set_num_threads(self._threads)
        try:
            yield
        finally:
            torch.set_num_threads(threads)


def _distances(expected: dict[str, Expected], observed: Observation) -> Sizes:
    tensors = observed.tensors
    return {name: e.distance(tensors.get(name))[0] for name, e in expected.items()}


def _is_change(sizes: Sizes) -> bool:
    return any(size.peak > 0 for size in sizes.values())


def _least_floor(expected: Expected, precision: Precision) -> Size:
    """Storing the right answer costs a rounding, and more where it underflows."""
    if expected.discrete:
        return Size(0.0, 0.0)
    stored = expected.rounding(lambda values: rounded(values, precision.storage))
    return stored | expected.size * precision.unit_roundoff


def _second_chance(finding: Finding, reach: Size) -> Finding:
    if finding.status != "inaccurate":
        return finding
    if finding.distance.multiple_of(finding.floor * finding.limit | reach) > 1:
        return finding
    return replace(finding, excused=True)
