"""The stages of one trial. `_run_trial` lists them in order."""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch

from toolkit.backends.contract import Backend, Compiled
from toolkit.base.errors import summarise
from toolkit.base.precisions import Precision
from toolkit.base.rows import Outcome
from toolkit.cases.frozen import FrozenCase, InputSet
from toolkit.judge.modes import Forward, Observation
from toolkit.judge.oracle import Oracle, routine_for
from toolkit.judge.residuals import residual_records
from toolkit.precision.autocast import outside_autocast
from toolkit.precision.tf32 import tf32_in_force
from toolkit.timing.device_time import device_time
from toolkit.timing.first_call import measure_call
from toolkit.timing.paired import Timing
from toolkit.timing.roofline import roofline
from toolkit.timing.threads import thread_count
from toolkit.trial.case_cache import CaseCache
from toolkit.trial.eager_run import EagerRun
from toolkit.trial.failures import describe_failure
from toolkit.trial.records import (
    Build,
    BuiltOnly,
    Check,
    Finished,
    Inspection,
    Judgement,
    Missing,
    Preparation,
    Profile,
)
from toolkit.trial.reference import run_reference
from toolkit.trial.row import make_outcome
from toolkit.trial.speed import note_rival, time_trial

T = TypeVar("T")

_INTERRUPTED = Missing("roofline or device time", "the worker hung or died")


class CaseRunner:
    """Runs the trials of one case, which share its reference, floors and baseline."""

    def __init__(self, frozen: FrozenCase, device: torch.device) -> None:
        self.frozen, self.device = frozen, device
        self.cache = CaseCache(frozen, device)

    def run(
        self,
        backend: Backend,
        precision: Precision,
        announce: Callable[[str], None] = lambda stage: None,
        timed: bool = True,
        provisional: Callable[[Outcome], None] = lambda outcome: None,
    ) -> Outcome:
        """Run one trial. An exception in any stage becomes the outcome.

        `announce` gets the name of each stage as it starts. `provisional` gets the outcome to
        keep if this process hangs or dies afterwards, when only optional measurements are left.
        """
        # A case file may have turned autocast on, but only the trial's precision decides that.
        with thread_count(self.frozen.settings.threads), outside_autocast(self.device.type):
            trial = _Trial(self.cache, backend, precision, announce)
            outcome = _run_trial(trial, timed, provisional)
        note_rival(self.cache, backend, precision, outcome.row)
        return outcome

    def forgo_eager(self, precision: Precision) -> None:
        """Skip the shared eager run in a precision where it hangs or crashes."""
        self.cache.forgo_eager(precision)


@dataclass
class _Trial:
    """What to run, and the stage that it has reached."""

    case: CaseCache
    backend: Backend
    precision: Precision
    announce: Callable[[str], None]
    stage: str = field(default="setup", init=False)

    def enter(self, stage: str) -> None:
        self.stage = stage
        self.announce(stage)

    @property
    def oracle(self) -> Oracle:
        return self.case.oracle(self.precision)

    @property
    def given(self) -> InputSet:
        return self.case.frozen.input_sets[0]


def _run_trial(trial: _Trial, timed: bool, provisional: Callable[[Outcome], None]) -> Outcome:
    known = _start(trial)
    try:
        known = replace(known, eager=_prepare(trial))
        known = replace(known, weak_check=_find_floor(trial))
        build = _compile(trial)
        if build.routine is None:
            return make_outcome(known, BuiltOnly(build, build.compiled.inspect(lambda: None)))
        judgement = _judge(trial, build.routine, known.eager)
        timings = _time(trial, build.routine, judgement) if timed else {}
        inspection = _inspect(trial, build.compiled, build.routine, judgement)
        finished = Finished(build, judgement, timings, inspection)
        if timed:
            provisional(make_outcome(known, replace(finished, profile=_INTERRUPTED)))
            profile = _profile(trial, build.routine, known.eager, timings[trial.given])
            finished = replace(finished, profile=profile)
        return make_outcome(known, finished)
    except (Exception, SystemExit) as error:
        return make_outcome(known, describe_failure(error, trial.stage))


def _start(trial: _Trial) -> Preparation:
    precision, device = trial.precision, trial.case.device
    tf32 = tf32_in_force(precision, device)
    return Preparation(precision, device.type == "cuda", tf32, EagerRun())


def _prepare(trial: _Trial) -> EagerRun:
    """Run the case in float64, and then eagerly in the trial's precision."""
    trial.enter("reference")
    run_reference(trial.oracle)
    trial.enter("eager")
    # A trial of plain eager finds eager's errors itself, in `_judge`.
    return trial.case.eager(trial.precision, with_errors=not trial.backend.is_baseline)


def _find_floor(trial: _Trial) -> bool:
    """Simulate the precision's rounding. Return whether a wrong answer would pass the floor."""
    trial.enter("floor")
    return trial.case.is_weak(trial.precision)


def _compile(trial: _Trial) -> Build:
    trial.enter("compile")
    prepared = trial.oracle.prepare(trial.precision, eager=trial.backend.is_baseline)
    program = prepared.program()
    with torch.set_grad_enabled(program.needs_grad), prepared.arithmetic():
        start = time.perf_counter()
        compiled = trial.backend.compile(program)
        seconds = time.perf_counter() - start
    if not isinstance(compiled, Compiled):
        raise TypeError(f"compile() must return Compiled(function), not {type(compiled)}")
    routine = None if compiled.run is None else routine_for(prepared, compiled)
    return Build(compiled, seconds, routine)


def _judge(trial: _Trial, routine: Forward, eager: EagerRun) -> Judgement:
    """Compare the result on each input set with the reference."""
    case, given = trial.case, trial.given
    trial.enter("run")
    first, cost = measure_call(case.device, functools.partial(routine.observe, given))
    checks = [_compare(trial, first, given, earlier=())]
    for input_set in case.frozen.input_sets[1:]:
        checks.append(_run_and_compare(trial, routine, input_set, checks))
    if trial.backend.is_baseline:
        errors = {(c.input_set.label, f.name): f.error for c in checks for f in c.verdict.findings}
        eager = case.keep_eager(trial.precision, eager.with_results(first, errors))
    trial.enter("run")
    stale = trial.oracle.is_stale(routine, trial.precision)
    return Judgement(first, cost, tuple(checks), eager, stale, trial.oracle.within_tolerance(first))


def _time(trial: _Trial, routine: Forward, judgement: Judgement) -> Mapping[InputSet, Timing]:
    trial.enter("timing")
    return time_trial(trial.case, trial.backend, trial.precision, routine, judgement)


def _inspect(
    trial: _Trial, compiled: Compiled, routine: Forward, judgement: Judgement
) -> Inspection:
    """Check the result once more, and ask the backend what really ran.

    A compiler can give up, or a buffer can go bad, long after the first call.
    """
    recheck = _run_and_compare(trial, routine, trial.given, judgement.checks)
    trial.enter("inspect")
    try:
        work = routine.work(trial.given, once=True)
        with work.block():
            return Inspection(recheck, compiled.inspect(work.next_call()))
    except (Exception, SystemExit) as error:
        return Inspection(recheck, describe_failure(error, trial.stage))


def _profile(trial: _Trial, routine: Forward, eager: EagerRun, timing: Timing) -> Profile:
    """Measure the machine's ceilings and, on a GPU, the kernels' own time."""
    device, latency = trial.case.device, timing.latency_ms
    ceilings = kernels = None
    if eager.flops is not None and eager.bytes is not None:
        probe = functools.partial(roofline, eager.flops, eager.bytes, latency, trial.precision)
        ceilings = _optional("roofline", lambda: probe(device))
    if device.type == "cuda":
        kernels = _optional(
            "device time", lambda: device_time(routine.work(trial.given), device, latency)
        )
    return Profile(ceilings, kernels)


def _run_and_compare(
    trial: _Trial, routine: Forward, input_set: InputSet, earlier: Sequence[Check]
) -> Check:
    trial.enter("run")
    return _compare(trial, routine.observe(input_set), input_set, earlier)


def _compare(
    trial: _Trial,
    observed: Observation,
    input_set: InputSet,
    earlier: Sequence[Check],
) -> Check:
    trial.enter("floor")
    verdict = trial.oracle.judge(observed, input_set, trial.precision)
    # The residuals show the first call that fails, or else the first call.
    all_ok = all(check.verdict.status == "ok" for check in earlier)
    residuals = None
    if all_ok and (verdict.status != "ok" or not any(check.residuals for check in earlier)):
        residuals = _optional("residuals", lambda: residual_records(verdict, observed))
    return Check(input_set, verdict, residuals)


def _optional(name: str, measure: Callable[[], T]) -> T | Missing:
    """Take a measurement that the verdict does not depend on."""
    try:
        return measure()
    except (Exception, SystemExit) as error:
        return Missing(name, summarise(error))
