"""What `explain` does in the worker: each module's cause, local and accumulated error.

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
from toolkit.diagnose.boundaries import INPUTS, lineage
from toolkit.diagnose.events import Event, find_events
from toolkit.diagnose.ledger import Account, Ledger
from toolkit.diagnose.mixing import Mixer
from toolkit.diagnose.sources import raising_line
from toolkit.diagnose.yardstick import Yardstick
from toolkit.judge.modes import Forward
from toolkit.judge.prepared import PreparedModel, Reference
from toolkit.runner.progress import Progress

# float32 stands in for exact arithmetic while it is this many roundings of the precision off.
_WIDE_ENOUGH = 0.1
# A module is to blame if its cause is at least this share of the largest.
_BLAMED_SHARE = 0.5
# An op is harmful if it alone costs this share of the whole error, and this many roundings.
_HARMFUL_SHARE, _HARMFUL_ROUNDINGS = 0.1, 4
# Causes this close are one loss, seen from the module that makes it and from the one that gets it.
_TIE = 0.9
_OTHER_STEPS = 8


@dataclass(frozen=True)
class Blame:
    records: list[Record]
    """Worst first. `source` is a `Source`, for the user's process to put into words."""
    first_event: Event | None
    error: float
    """Of the whole model, run eagerly."""


def examine(
    frozen: FrozenCase, device: torch.device, report: Progress, precision: Precision, label: str
) -> Blame:
    """At the point with that label."""
    input_set = next(input_set for input_set in frozen.input_sets if input_set.label == label)
    report(0, 1, "following the error from module to module")
    ledger = _ledger(frozen, input_set, precision, device)
    mixer, yardstick = _mixer(frozen, input_set, precision, device)
    real = PreparedModel(frozen, precision, device)
    error = yardstick.error(Forward(real).observe(input_set).outputs)
    kept = {name for scheme in real.schemes if scheme.active for name in scheme.kept}
    units = [unit for unit in mixer.units if not unit <= kept]
    total, causes = len(units) + _OTHER_STEPS, dict.fromkeys(ledger.accounts, 0.0)
    for done, unit in enumerate(units):
        report(done, total, f"only {min(unit)} in {precision.name}")
        causes |= dict.fromkeys(unit, _cause(mixer, unit, input_set, yardstick))
    inputs = ledger.accounts[INPUTS]
    # Casting the inputs gets a row only when it costs more than a rounding: over- or underflow.
    if inputs.nonfinite or inputs.error > precision.unit_roundoff:
        rounded = InputSet(label, [real.hold(t, precision.storage) for t in input_set.tensors])
        causes[INPUTS] = _outcome(mixer.all_wide(), rounded, yardstick)
    else:
        del ledger.accounts[INPUTS]
    harm = max(_HARMFUL_SHARE * min(error, 1), _HARMFUL_ROUNDINGS * precision.unit_roundoff)
    steps = itertools.count(len(units))

    def searching() -> None:
        report(next(steps), total, "looking for an overflow or underflow")

    events = find_events(mixer, input_set, yardstick, harm, searching) if error > harm else []
    records = _ranked(ledger.accounts, causes, events, nonfinite=error == math.inf)
    return Blame(records, next(iter(events), None), error)


def _ledger(
    frozen: FrozenCase, input_set: InputSet, precision: Precision, device: torch.device
) -> Ledger:
    ledger = Ledger(input_set)
    try:
        ledger.record(PreparedModel(frozen, precision, device))
    except Exception as error:
        where = f" at {line}" if (line := raising_line(error)).file else ""
        remedy = "repair can keep that module in fp32" if precision.is_16_bit else "fix that line"
        raise UsageError(
            f"The model raises an error in {precision.name}{where} ({summarise(error)}): {remedy}."
        ) from error
    for compare in (ledger.accumulate, ledger.compare):
        compare(Reference(frozen, device, for_fp64=precision == FP64))
    return ledger


def _mixer(
    frozen: FrozenCase, input_set: InputSet, precision: Precision, device: torch.device
) -> tuple[Mixer, Yardstick]:
    """Causes are measured from the all-wide run, so a module that changes nothing gets zero."""
    reference = Reference(frozen, device, for_fp64=precision == FP64)
    exact = Yardstick(Forward(reference).observe(input_set).outputs)
    if precision.is_16_bit:
        try:
            mixer = Mixer(frozen, precision, device, isolating=True)
            outputs = mixer.all_wide().run(input_set)
        except Exception:  # It casts to 16 bits by itself, which only the float64 run undoes.
            outputs = {}
        if exact.error(outputs) < _WIDE_ENOUGH * precision.unit_roundoff:
            return mixer, Yardstick(outputs)
    return Mixer(frozen, precision, device, "float64", isolating=True), exact


def _cause(mixer: Mixer, unit: frozenset[str], input_set: InputSet, yardstick: Yardstick) -> float:
    others = (other for other in mixer.units if other != unit)
    return _outcome(mixer.mixed(mixer.keeping(others)), input_set, yardstick)


def _outcome(prepared: Any, input_set: InputSet, yardstick: Yardstick) -> float:
    try:
        return yardstick.error(prepared.run(input_set))
    except Exception:  # It takes a tensor from outside its arguments, which no cast can reach.
        return math.nan


def _ranked(
    accounts: dict[str, Account], causes: dict[str, float], events: list[Event], nonfinite: bool
) -> list[Record]:
    by_module = {event.site.module: event for event in events}
    if INPUTS in accounts and events and events[0].site.on_entry:
        by_module = {INPUTS: events[0]} | by_module  # Before the module that gets them.
    sizes = {n: accounts[n].error if math.isnan(causes[n]) else causes[n] for n in accounts}
    largest = max(sizes.values())
    if nonfinite and largest < math.inf:  # It takes several modules' rounding to get there.
        sizes |= dict.fromkeys(by_module.keys() & sizes.keys(), math.inf)
        largest = max(sizes.values())
    order, ran = list(by_module), list(accounts)

    def rank(name: str) -> tuple[float, ...]:
        starts = name in by_module and sizes[name] >= _TIE * largest
        place = order.index(name) if starts else math.inf
        account = accounts[name]
        return place, -sizes[name], account.first_nonfinite, -account.error, ran.index(name)

    large = {name for name, size in sizes.items() if size and size >= _BLAMED_SHARE * largest}
    # What merely receives a value that is out of range is not to blame for it.
    starters = {n for n in large if n in by_module or (nonfinite and accounts[n].nonfinite)}
    blamed: list[str] = []
    for name in sorted(starters or large, key=rank):
        # Of a module and one inside it, the one whose own code does more harm.
        nested = (name in lineage(other) or other in lineage(name) for other in blamed)
        if not any(nested):
            blamed.append(name)
    return [
        {
            "module": name,
            "type": account.type,
            "calls": account.calls,
            "error": account.error,
            "nonfinite": account.nonfinite,
            "cause": causes[name],
            "accumulated": account.accumulated,
            "responsible": name in blamed,
            "status": "",
            "event": event.kind if event else "",
            "op": event.op if event else "",
            "source": event.site.source if event else "",
        }
        for name in sorted(accounts, key=rank)
        for account, event in [(accounts[name], by_module.get(name))]
    ]
