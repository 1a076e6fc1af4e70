"""The worker's part of `explain`: it measures each module's cause, local and accumulated error.

A module's cause is the output's error when its own code and weights are in the precision and all
else is wide. That needs one forward pass for each module that computes anything.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import torch

from toolkit.base.errors import UsageError, summarise
from toolkit.base.precisions import FP64, Precision
from toolkit.base.rows import Record
from toolkit.cases.frozen import FrozenCase, InputSet
from toolkit.diagnose.boundaries import INPUTS
from toolkit.diagnose.events import Event, find_events
from toolkit.diagnose.gradients import find_gradient_event
from toolkit.diagnose.mixing import Mixer
from toolkit.diagnose.module_errors import ErrorTracker, ModuleErrors
from toolkit.diagnose.output_error import ReferenceOutputs, forward_outputs
from toolkit.judge.prepared import PreparedModel, Reference
from toolkit.model.names import lineage
from toolkit.model.sources import raising_line
from toolkit.runner.progress import Progress

# float32 serves as the reference if its error is below this many roundings of the precision.
_WIDE_ENOUGH = 0.1
# A module is to blame if its cause is at least this share of the largest.
_BLAMED_SHARE = 0.5
# An op is harmful if it alone costs this share of the whole error, and this many roundings.
_HARMFUL_SHARE, _HARMFUL_ROUNDINGS = 0.1, 4
# Causes within this ratio are one error, seen in the module that makes it and in the next.
_TIE = 0.9
_OTHER_STEPS = 8


@dataclass(frozen=True)
class Blame:
    records: list[Record]
    """The records, worst first. `source` is a `Source`, which the user's process formats."""
    first_event: Event | None
    error: float
    """The error of the whole model's forward pass in eager PyTorch."""


def examine(
    frozen: FrozenCase, device: torch.device, report: Progress, precision: Precision, label: str
) -> Blame:
    """Rank the modules on the input set with that label."""
    input_set = next(input_set for input_set in frozen.input_sets if input_set.label == label)
    report(0, 1, "following the error from module to module")
    tracker = _track_errors(frozen, input_set, precision, device)
    mixer, expected = _mixer(frozen, input_set, precision, device)
    real = PreparedModel(frozen, precision, device)
    error = expected.error(forward_outputs(real, input_set))
    kept = {name for scheme in real.schemes if scheme.active for name in scheme.kept}
    units = [unit for unit in mixer.units if not unit <= kept]
    total, causes = len(units) + _OTHER_STEPS, dict.fromkeys(tracker.modules, 0.0)
    for done, unit in enumerate(units):
        report(done, total, f"only {min(unit)} in {precision.name}")
        causes |= dict.fromkeys(unit, _cause(mixer, unit, input_set, expected))
    inputs = tracker.modules[INPUTS]
    # Casting the inputs gets a row only when it costs more than a rounding: over- or underflow.
    if inputs.nonfinite or inputs.error > precision.unit_roundoff:
        rounded = InputSet(label, [real.hold(t, precision.storage) for t in input_set.tensors])
        causes[INPUTS] = _error_of(mixer.all_wide(), rounded, expected)
    else:
        del tracker.modules[INPUTS]
    harm = max(_HARMFUL_SHARE * min(error, 1), _HARMFUL_ROUNDINGS * precision.unit_roundoff)
    steps = itertools.count(len(units))

    def searching() -> None:
        report(next(steps), total, "looking for an overflow or underflow")

    events = find_events(mixer, input_set, expected, harm, searching) if error > harm else []
    records = ranked(tracker.modules, causes, events, nonfinite=error == math.inf)
    if frozen.mode != "forward" and error < math.inf:
        searching()
        if event := find_gradient_event(frozen, input_set, precision, device):
            return Blame(_blaming(records, event), event, error)
    return Blame(records, next(iter(events), None), error)


def _blaming(records: list[Record], event: Event) -> list[Record]:
    """Put the event's module first. The forward pass's ranking says nothing about it."""
    found = {"responsible": True, "event": event.kind, "op": event.op, "source": event.site.source}
    own = [record | found for record in records if record["module"] == event.site.module]
    return own + [r | {"responsible": False} for r in records if r["module"] != event.site.module]


def _track_errors(
    frozen: FrozenCase, input_set: InputSet, precision: Precision, device: torch.device
) -> ErrorTracker:
    tracker = ErrorTracker(input_set)
    try:
        tracker.record(PreparedModel(frozen, precision, device))
    except Exception as error:
        where = f" at {line}" if (line := raising_line(error)).file else ""
        remedy = "repair can keep that module in fp32" if precision.is_16_bit else "fix that line"
        raise UsageError(
            f"The model raises an error in {precision.name}{where} ({summarise(error)}): {remedy}."
        ) from error
    for compare in (tracker.accumulate, tracker.compare):
        compare(Reference(frozen, device, for_fp64=precision == FP64))
    return tracker


def _mixer(
    frozen: FrozenCase, input_set: InputSet, precision: Precision, device: torch.device
) -> tuple[Mixer, ReferenceOutputs]:
    """Causes are measured from the all-wide run, so a module that changes nothing gets zero."""
    reference = Reference(frozen, device, for_fp64=precision == FP64)
    exact = ReferenceOutputs(forward_outputs(reference, input_set))
    if precision.is_16_bit:
        try:
            mixer = Mixer(frozen, precision, device, isolating=True)
            outputs = mixer.all_wide().run(input_set)
        except Exception:  # The model casts to 16 bits itself, and then mixes dtypes.
            outputs = {}
        if exact.error(outputs) < _WIDE_ENOUGH * precision.unit_roundoff:
            return mixer, ReferenceOutputs(outputs)
    return Mixer(frozen, precision, device, "float64", isolating=True), exact


def _cause(
    mixer: Mixer, unit: frozenset[str], input_set: InputSet, expected: ReferenceOutputs
) -> float:
    others = (other for other in mixer.units if other != unit)
    return _error_of(mixer.mixed(mixer.keeping(others)), input_set, expected)


def _error_of(prepared: Any, input_set: InputSet, expected: ReferenceOutputs) -> float:
    try:
        return expected.error(prepared.run(input_set))
    except Exception:  # A module reads a tensor that is not an argument, so no cast reaches it.
        return math.nan


def ranked(
    modules: dict[str, ModuleErrors], causes: dict[str, float], events: list[Event], nonfinite: bool
) -> list[Record]:
    by_module = {event.site.module: event for event in events}
    if INPUTS in modules and events and events[0].site.on_entry:
        by_module = {INPUTS: events[0]} | by_module  # They rank before the module that gets them.
    sizes = {n: modules[n].error if math.isnan(causes[n]) else causes[n] for n in modules}
    largest = max(sizes.values())
    if nonfinite and largest < math.inf:  # No single module's rounding causes the NaN or Inf.
        sizes |= dict.fromkeys(by_module.keys() & sizes.keys(), math.inf)
        largest = max(sizes.values())
    order, ran = list(by_module), list(modules)

    def rank(name: str) -> tuple[float, ...]:
        starts = name in by_module and sizes[name] >= _TIE * largest
        place = order.index(name) if starts else math.inf
        errors = modules[name]
        return place, -sizes[name], errors.first_nonfinite, -errors.error, ran.index(name)

    large = {name for name, size in sizes.items() if size and size >= _BLAMED_SHARE * largest}
    # A module that only receives an out-of-range value is not to blame for it.
    starters = {n for n in large if n in by_module or (nonfinite and modules[n].nonfinite)}
    blamed: list[str] = []
    for name in sorted(starters or large, key=rank):
        # Of two nested modules, only the one whose own code does more harm is blamed.
        nested = (name in lineage(other) or other in lineage(name) for other in blamed)
        if not any(nested):
            blamed.append(name)
    return [
        {
            "module": name,
            "type": errors.type,
            "calls": errors.calls,
            "error": errors.error,
            "nonfinite": errors.nonfinite,
            "cause": causes[name],
            "accumulated": errors.accumulated,
            "responsible": name in blamed,
            "status": "",
            "event": event.kind if event else "",
            "op": event.op if event else "",
            "source": event.site.source if event else "",
        }
        for name in sorted(modules, key=rank)
        for errors, event in [(modules[name], by_module.get(name))]
    ]
