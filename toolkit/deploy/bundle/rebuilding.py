"""Builds a row's artifacts again with the trial's own code, and judges what they compute."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from toolkit.backends.contract import Compiled
from toolkit.backends.saved import Port, Ports, Saved, conditions
from toolkit.base.errors import UsageError
from toolkit.cases.data import Shapes, shapes_of
from toolkit.cases.distributions import resize
from toolkit.cases.frozen import FrozenCase, InputSet
from toolkit.deploy.artifact import CallCasts
from toolkit.deploy.bundle.rows import Choice
from toolkit.deploy.bundle.samples import Sample, quantised_allowance, sample_of
from toolkit.judge.accuracy import Finding, Verdict
from toolkit.judge.distance import Size
from toolkit.judge.modes import Observation
from toolkit.judge.oracle import routine_for
from toolkit.model import trees
from toolkit.model.onnx_graph import OnnxGraph
from toolkit.quantisation.quantiser import scheme_of
from toolkit.trial.health import is_machine_fault
from toolkit.trial.records import Judge
from toolkit.trial.stages import cache_for

Axes = list[tuple[int, int]]
"""Each is an input's place, and one of its axes."""


class Rebuilt:
    def __init__(self, frozen: FrozenCase, choice: Choice) -> None:
        self.frozen, self.choice = frozen, choice
        backend, precision = choice.backend, choice.precision
        cache = self._cache = cache_for(frozen, choice.device)
        cache.require(backend, precision)
        self._oracle = cache.oracle(precision)
        if self._oracle.state.affects_outputs:
            raise UsageError("A bundle keeps no state: make the model take and return its state.")
        if precision.quantised:
            self._calibrate()
        else:
            self._find_floor()
        self._prepared = prepared = cache.prepare(backend, precision)
        self.artifacts = cache.artifacts(backend, prepared)
        if (joined := self.artifacts.joined()).run is None:
            raise UsageError(f"The bundle cannot be judged: {joined.inspect(lambda: None).note}")
        self._routine = routine_for(prepared, joined)
        self._judge: Judge = self._oracle
        if precision.quantised:
            self._judge = cache.quantised_judge(backend, prepared, self.artifacts.at)
        weights = [*map(prepared.original, prepared.weights)]
        self._casts = CallCasts.of(precision, frozen.snapshot.inputs, weights).results
        self.result = self._routine.call(frozen.input_sets[0])
        self.error = 0.0
        """As in the column, once the trial's input sets are judged."""
        self._cost: dict[str, Size] = {}
        """For each quantised output, its largest distance so far as a share of its size."""

    @property
    def kept_layers(self) -> list[str]:
        if self.choice.precision.quantised:
            return sorted(self._cache.quantiser.kept)
        active = (scheme for scheme in self._prepared.schemes if scheme.active)
        return sorted({name for scheme in active for name in scheme.kept})

    @property
    def is_narrow_between_layers(self) -> bool:
        choice = self.choice
        if not choice.precision.quantised:
            return choice.precision.is_16_bit
        return scheme_of(choice.backend, choice.precision, choice.device).between.is_16_bit

    def ports(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Ports:
        results = trees.named_tensors(self.result, "output")
        if isinstance(model, OnnxGraph):
            inputs, outputs = model.names_in(args, kwargs), list(model.outputs)
        else:
            inputs, outputs = self.frozen.names, [n.removeprefix("output.") for n in results]
        taken = set(inputs)
        for index, name in enumerate(outputs):  # An ONNX graph has one set of names for both.
            while name in taken:
                name = f"output.{name}"
            outputs[index] = name
            taken.add(name)
        given, made = self.frozen.snapshot.inputs, self.as_the_user_gets([*results.values()])
        return Ports([*map(_port, inputs, given)], [*map(_port, outputs, made)])

    def as_the_user_gets(self, results: Sequence[Tensor]) -> list[Tensor]:
        return [tensor.to(self._casts.get(tensor.dtype, tensor.dtype)) for tensor in results]

    def input_sets(self) -> Iterator[InputSet]:
        """Those that the trial judged, and a batch for each other artifact."""
        yield from (judged := self.frozen.input_sets)
        known, data = {shapes_of(input_set.tensors) for input_set in judged}, self.frozen.data
        for shapes in self.artifacts.others:
            if data and shapes not in known:
                yield InputSet("data", next(data.read([data.shapes.index(shapes)])).tensors)

    def judged(self, input_set: InputSet) -> tuple[Observation, Sample]:
        """Run the trial's artifact, and return its result with what a bundle's may be."""
        observed = self._routine.observe(input_set)
        findings = self.require_ok(observed, input_set)
        if input_set in self.frozen.input_sets:
            self.error = max(self.error, Verdict(findings).record().get("error", 0.0))
        for finding in findings:
            if (size := finding.expected.size).l2:
                cost = Size(finding.distance.l2 / size.l2, finding.distance.peak / size.peak)
                self._cost[finding.name] = self._cost.get(finding.name, cost) | cost
        results = self.as_the_user_gets([*observed.outputs.values()])
        quantised = bool(self.choice.precision.quantised)
        return observed, sample_of(input_set.tensors, findings, results, quantised)

    def require_ok(self, observed: Observation, input_set: InputSet) -> list[Finding]:
        verdict = self._judge.judge(observed, input_set, precision := self.choice.precision)
        if verdict.status != "ok":
            raise UsageError(
                f"The bundle is {verdict.status} at {input_set.shape}, so it was not saved. "
                f"{verdict.explanation(precision)}"
            )
        return [finding for finding in verdict.findings if finding.is_output]

    def conditions_on_ones(self, main: Saved) -> list[Any]:
        """Forbid a size of 1 on each dynamic axis where the main artifact is then wrong.

        Tracing records no branch that a size of 1 would take, so only a run can tell.
        """
        groups: dict[tuple[int, int], Axes] = {}  # Axes with the same sizes are taken to be tied.
        for place, (low, high) in enumerate(main.ranges):
            for axis, size in enumerate(self.frozen.snapshot.inputs[place].shape):
                if low[axis] == 1 < high[axis]:
                    groups.setdefault((size, high[axis]), []).append((place, axis))
        every = [axis for axes in groups.values() for axis in axes]
        takes = functools.partial(self._takes_ones, main, every)
        wrong = [axis for axes in groups.values() if not takes(axes) for axis in axes]
        others = [axis for axis in every if axis not in wrong]
        if len(groups) > 1 and others and others not in groups.values() and not takes(others):
            wrong = every
        return [conditions.at_least(conditions.size(*axis), 2) for axis in wrong]

    def _takes_ones(self, main: Saved, every: Axes, ones: Axes) -> bool:
        generator, inputs = self.frozen.generator(3), self.frozen.snapshot.inputs
        shapes = [list(tensor.shape) for tensor in inputs]
        for place, axis in every:
            shapes[place][axis] = 1 if (place, axis) in ones else max(2, shapes[place][axis])
        wanted: Shapes = tuple(map(tuple, shapes))
        if not conditions.hold(main.conditions, wanted):
            return False
        if self.artifacts.main.covers(wanted):
            return True
        # A corner of the example is as typical as it is, which a quantised model needs.
        corners = [t[tuple(map(slice, shape))] for t, shape in zip(inputs, wanted, strict=True)]
        tensors = [resize(t, s, generator).clone() for t, s in zip(corners, wanted, strict=True)]
        try:
            return self._passes(self.artifacts.main, InputSet("ones", tensors))
        except Exception as error:
            if is_machine_fault(error, self.choice.device):
                raise
            return False

    def _passes(self, compiled: Compiled, input_set: InputSet) -> bool:
        observed = routine_for(self._prepared, compiled).observe(input_set)
        if not self.choice.precision.quantised:
            return self._oracle.judge(observed, input_set, self.choice.precision).status == "ok"
        # The step check follows the traced graph, and so would miss a branch too.
        pairs = zip(
            self._oracle.expected(input_set).items(), observed.outputs.values(), strict=True
        )
        for (name, expected), result in pairs:
            share, size = self._cost.get(name, Size(0, 0)), expected.size
            allowed = quantised_allowance(
                expected, Size(share.l2 * size.l2, share.peak * size.peak)
            )
            distance, nonfinite = expected.distance(result)
            if nonfinite or not distance.l2 <= allowed.l2:
                return False
        return True

    def _calibrate(self) -> None:
        choice = self.choice
        here = self._cache.calibrate(choice.backend, choice.precision, lambda: None).quantisation
        if (measured := choice.row["quantisation"] or here) != here:
            raise UsageError(
                f"The row has {measured}, but this machine would save {here}: save it on the "
                "machine that measured it, or sweep again here."
            )

    def _find_floor(self) -> None:
        """The trial's eager run can take minutes in 16 bits, so it is made only if it matters."""
        precision = self.choice.precision
        try:
            self._oracle.floor(self.frozen.input_sets[0], precision)
        except Exception:
            self._cache.eager(precision, with_errors=False)
            self._cache.is_weak(precision)


def _port(name: str, tensor: torch.Tensor) -> Port:
    return Port(name, str(tensor.dtype).removeprefix("torch."))
