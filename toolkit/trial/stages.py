"""The stages of one trial. `_run_trial` lists them in order."""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch

from toolkit.backends.contract import Backend
from toolkit.base.errors import summarise
from toolkit.base.precisions import FP32, Precision
from toolkit.base.rows import Outcome
from toolkit.cases.data_files.examples import omissions_of
from toolkit.cases.frozen import FrozenCase, InputSet
from toolkit.judge.modes import Forward, Observation
from toolkit.judge.oracle import Oracle, routine_for
from toolkit.judge.residuals import residual_records
from toolkit.judge.score import Score
from toolkit.precision.autocast import outside_autocast
from toolkit.precision.tf32 import tf32_in_force
from toolkit.timing.device_time import device_time
from toolkit.timing.first_call import measure_call
from toolkit.timing.paired import Timing
from toolkit.timing.roofline import roofline
from toolkit.timing.threads import thread_count
from toolkit.trial.case_cache import CaseCache, QuantisedJudge
from toolkit.trial.eager_run import EagerRun
from toolkit.trial.failures import describe_failure
from toolkit.trial.records import (
    Build,
    BuiltOnly,
    Check,
    Finished,
    Inspection,
    Judge,
    Judgement,
    Missing,
    Preparation,
    Profile,
)
from toolkit.trial.reference import run_reference
from toolkit.trial.rewrite_cache import RewriteCache
from toolkit.trial.row import make_outcome
from toolkit.trial.speed import note_rival, time_trial

T = TypeVar("T")

_INTERRUPTED = Missing("roofline or device time", "the worker hung or died")
_WEAK = "A wrong answer would have passed too: try other inputs or a wider type."


class CaseRunner:
    """Runs the trials of one case, which share its reference, floors and baseline."""

    def __init__(self, frozen: FrozenCase, device: torch.device) -> None:
        self.frozen, self.device = frozen, device
        self.cache = cache_for(frozen, device)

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


def cache_for(frozen: FrozenCase, device: torch.device) -> CaseCache:
    if frozen.snapshot.is_onnx:
        from toolkit.trial.onnx_cache import OnnxCache  # It imports onnx.

        return OnnxCache(frozen, device)
    return (RewriteCache if frozen.snapshot.is_rewrite else CaseCache)(frozen, device)


def compile_routine(case: CaseCache, backend: Backend, precision: Precision) -> Forward:
    """Build what a trial that has passed would time, without judging it again."""
    if precision.quantised:
        case.calibrate(backend, precision, lambda: None)
    routine = _compile(_Trial(case, backend, precision, lambda stage: None)).routine
    assert routine
    return routine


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
        trial.case.require(trial.backend, trial.precision)
        known = replace(known, eager=_prepare(trial))
        _score_baseline(trial)
        known = _calibrate(trial, known) if trial.precision.quantised else _find_floor(trial, known)
        build = _compile(trial)
        if build.routine is None:
            return make_outcome(known, BuiltOnly(build, build.compiled.inspect(lambda: None)))
        judgement = _judge(trial, build.judge, build.routine, known.eager)
        if isinstance(build.judge, QuantisedJudge):
            known = replace(known, weakness=build.judge.conclude())
        if any(check.verdict.status == "inaccurate" for check in judgement.checks):
            known = replace(known, hint=trial.case.hint())
        score = _score(trial, build.routine)
        timings = _time(trial, build.routine, judgement) if timed else {}
        inspection = _inspect(trial, build, build.routine, judgement)
        finished = Finished(build, judgement, timings, inspection, score)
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
    return Preparation(
        precision,
        device.type == "cuda",
        tf32,
        EagerRun(),
        baseline=trial.case.baseline_name,
        omissions=omissions_of(trial.case.frozen.data),
    )


def _prepare(trial: _Trial) -> EagerRun:
    """Run the case in float64, and then eagerly in the trial's precision."""
    trial.enter("reference")
    run_reference(trial.oracle)
    trial.enter("eager")
    if trial.precision.quantised:  # Each backend has its own scheme, so no eager error compares.
        return replace(trial.case.eager(FP32, with_errors=False), errors=None)
    # A trial of plain eager finds eager's errors itself, in `_judge`.
    return trial.case.eager(trial.precision, with_errors=not trial.case.is_original(trial.backend))


def _score_baseline(trial: _Trial) -> None:
    """This comes before compiling, so that data which cannot be scored costs no time."""
    if trial.case.frozen.data:
        trial.enter("score")
        trial.case.scorer(lambda: trial.enter("score"))


def _find_floor(trial: _Trial, known: Preparation) -> Preparation:
    """Simulate the precision's rounding, and note whether a wrong answer would pass the floor."""
    trial.enter("floor")
    case, precision = trial.case, trial.precision
    return replace(known, weakness=_WEAK if case.is_weak(precision) else case.doubt(precision))


def _calibrate(trial: _Trial, known: Preparation) -> Preparation:
    trial.enter("calibration")
    described = trial.case.calibrate(
        trial.backend, trial.precision, lambda: trial.enter("calibration")
    )
    return replace(known, quantisation=described)


def _compile(trial: _Trial) -> Build:
    trial.enter("compile")
    backend, precision, oracle = trial.backend, trial.precision, trial.oracle
    prepared = trial.case.prepare(backend, precision)
    start = time.perf_counter()
    artifacts = trial.case.artifacts(backend, prepared)
    seconds = time.perf_counter() - start
    compiled = artifacts.joined()
    routine = None if compiled.run is None else routine_for(prepared, compiled)
    judge: Judge = oracle
    if precision.quantised:
        judge = trial.case.quantised_judge(backend, prepared, artifacts.at)
    return Build(compiled, seconds, routine, judge)


def _judge(trial: _Trial, judge: Judge, routine: Forward, eager: EagerRun) -> Judgement:
    """Compare the result on each input set with the reference."""
    case, given = trial.case, trial.given
    trial.enter("run")
    first, cost = measure_call(case.device, functools.partial(routine.observe, given))
    checks = [_compare(trial, judge, first, given, earlier=())]
    for input_set in case.frozen.input_sets[1:]:
        checks.append(_run_and_compare(trial, judge, routine, input_set, checks))
    if case.is_original(trial.backend) and not trial.precision.quantised:
        errors = {(c.input_set.label, f.name): f.error for c in checks for f in c.verdict.findings}
        eager = case.keep_eager(trial.precision, eager.with_results(first, errors))
    trial.enter("run")
    stale = judge.is_stale(routine, trial.precision)
    return Judgement(first, cost, tuple(checks), eager, stale, trial.oracle.within_tolerance(first))


def _score(trial: _Trial, routine: Forward) -> Score | None:
    if not trial.case.frozen.data:
        return None
    announce = functools.partial(trial.enter, "score")
    own = None if trial.case.is_control(trial.backend, trial.precision) else routine
    return trial.case.scorer(announce).score(own, announce)


def _time(trial: _Trial, routine: Forward, judgement: Judgement) -> Mapping[InputSet, Timing]:
    trial.enter("timing")
    return time_trial(trial.case, trial.backend, trial.precision, routine, judgement)


def _inspect(trial: _Trial, build: Build, routine: Forward, judgement: Judgement) -> Inspection:
    """Check the result once more, and ask the backend what really ran.

    A compiler can give up, or a buffer can go bad, long after the first call.
    """
    recheck = _run_and_compare(trial, build.judge, routine, trial.given, judgement.checks)
    trial.enter("inspect")
    try:
        work = routine.work(trial.given, once=True)
        with work.block():
            return Inspection(recheck, build.compiled.inspect(work.next_call()))
    except (Exception, SystemExit) as error:
        return Inspection(recheck, describe_failure(error, trial.stage))


def _profile(trial: _Trial, routine: Forward, eager: EagerRun, timing: Timing) -> Profile:
    """Measure the machine's ceilings and, on a GPU, the kernels' own time."""
    device, latency = trial.case.device, timing.latency_ms
    ceilings = kernels = None
    # torch has no integer kernels to measure a ceiling with, and eager's bytes are float32's.
    if eager.flops is not None and eager.bytes is not None and not trial.precision.quantised:
        probe = functools.partial(roofline, eager.flops, eager.bytes, latency, trial.precision)
        ceilings = _optional("roofline", lambda: probe(device))
    if device.type == "cuda":
        kernels = _optional(
            "device time", lambda: device_time(routine.work(trial.given), device, latency)
        )
    return Profile(ceilings, kernels)


def _run_and_compare(
    trial: _Trial, judge: Judge, routine: Forward, input_set: InputSet, earlier: Sequence[Check]
) -> Check:
    trial.enter("run")
    return _compare(trial, judge, routine.observe(input_set), input_set, earlier)


def _compare(
    trial: _Trial,
    judge: Judge,
    observed: Observation,
    input_set: InputSet,
    earlier: Sequence[Check],
) -> Check:
    trial.enter("floor")
    verdict = judge.judge(observed, input_set, trial.precision)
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
