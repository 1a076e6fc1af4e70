"""One trial, from the reference to its row."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from toolkit.arithmetic import tf32_in_force
from toolkit.backends.contract import Backend, Compiled, Evidence, Unsupported
from toolkit.errors import summarise
from toolkit.measure import report
from toolkit.measure.accuracy import Verdict
from toolkit.measure.device_time import device_time
from toolkit.measure.eager_run import EagerRun, measure_eagerly, trace_eagerly, with_results
from toolkit.measure.first_call import watch_first_call
from toolkit.measure.health import is_out_of_memory, is_sound
from toolkit.measure.instances import Instance
from toolkit.measure.oracle import Oracle, routine_for
from toolkit.measure.residuals import residual_records
from toolkit.measure.roofline import roofline
from toolkit.measure.routines import Forward, Observation
from toolkit.measure.subject import Point, Subject
from toolkit.measure.timing import Timing, time_pair
from toolkit.precisions import FP32, FP64, Precision
from toolkit.store.schema import Outcome, Record

_REMEDIES = {
    "reference": "The float64 reference run failed ({}): check that the model runs in float64.",
    "floor": "The model fails under float64 rounding noise ({}): loosen its exact checks.",
    "compile": "Compiling failed ({}): try another backend or other options.",
}
_FAILED_TO_RUN = "Running it failed ({}): try another backend or precision."
_OUT_OF_MEMORY = "It ran out of memory ({}): shrink the case."
# The other shapes of a range show how a backend scales, for which a wider interval will do.
_SHARE_FOR_OTHER_SHAPES = 0.05


@dataclass(frozen=True)
class Settings:
    """What all trials of a sweep share."""

    device: str = "cpu"
    threads: int = 1
    timing_budget: float = 2.0
    rtol: float | None = None
    atol: float | None = None


class Bench:
    """Runs the trials of one subject, which share its reference, floors and baseline."""

    def __init__(self, subject: Subject, settings: Settings) -> None:
        self.subject, self.settings = subject, settings
        self.device = torch.device(settings.device)
        self._oracles = {flag: Oracle(subject, self.device, flag) for flag in (False, True)}
        self._eager: dict[Precision, EagerRun] = {}
        self._failed: set[Precision] = set()
        self._fatal: set[Precision] = set()
        self.timed_points: set[Point] = set()

    def run(
        self,
        backend: Backend,
        precision: Precision,
        announce: Callable[[str], None] = lambda _: None,
        timed: bool = True,
    ) -> Outcome:
        """The outcome, whatever is raised. `announce` hears of each stage as it starts."""
        trial = _Trial(self, backend, precision, announce)
        threads = torch.get_num_threads()
        torch.set_num_threads(self.settings.threads)
        try:
            trial.run(timed)
        except (Exception, SystemExit) as error:
            trial.fail(error)
        finally:
            torch.set_num_threads(threads)
        return trial.outcome

    def oracle(self, precision: Precision) -> Oracle:
        return self._oracles[precision == FP64]

    def eager(self, precision: Precision, with_errors: bool = True) -> EagerRun:
        oracle, run = self.oracle(precision), self._eager.get(precision)
        try:
            if precision not in self._failed:
                run = run or trace_eagerly(self.subject, precision, self.device)
                if with_errors and run.errors is None:
                    run = measure_eagerly(run, oracle, precision)
        except Exception as error:  # The eager trial's own row reports that.
            if not is_sound(self.device) or is_out_of_memory(error):
                raise
            self._failed.add(precision)
        return self.keep_eager(precision, run or EagerRun(precision))

    def keep_eager(self, precision: Precision, run: EagerRun) -> EagerRun:
        self._eager[precision] = run
        return run

    def forgo_eager(self, precision: Precision) -> None:
        """Do without the eager run, for a precision in which it hangs or crashes."""
        self._fatal.add(precision)
        self._failed.add(precision)

    @functools.cached_property
    def baseline(self) -> Forward | None:
        """Eager fp32, or None for a model that cannot run so."""
        if FP32 in self._fatal:
            return None
        routine = routine_for(Instance(self.subject, FP32, self.device))
        try:
            routine.observe(self.subject.points[0])
        except Exception as error:
            if not is_sound(self.device) or is_out_of_memory(error):
                raise
            return None
        return routine


class _Trial:
    eager: EagerRun

    def __init__(
        self, bench: Bench, backend: Backend, precision: Precision, announce: Callable[[str], None]
    ) -> None:
        self.bench, self.backend, self.precision = bench, backend, precision
        self.oracle, self.points = bench.oracle(precision), bench.subject.points
        self.outcome = Outcome({"tf32": tf32_in_force(precision, bench.device)})
        self.row = self.outcome.row
        self._announce, self._stage = announce, "setup"
        self._is_eager = backend.name == "eager" and not backend.options
        self._residuals: list[Record] = []
        self._all_ok = True

    def run(self, timed: bool) -> None:
        self._prepare()
        instance = Instance(self.bench.subject, self.precision, self.bench.device)
        compiled, seconds = self._compile(instance)
        if compiled.run is None:
            evidence = compiled.inspect(lambda: None)
            self.row |= report.evidence_record(evidence, seconds)
            self.row |= {
                "status": "built",
                "message": evidence.note,
                "kernels": "",
                "emulated": None,
            }
            return
        routine = routine_for(instance, compiled)
        first = self._first_call(routine)
        verdicts = {self.points[0]: self._judge(first, self.points[0])}
        for point in self.points[1:]:
            verdicts[point] = self._check(routine, point)
        if self._is_eager:
            errors = {(p.label, f.name): f.error for p, v in verdicts.items() for f in v.findings}
            run = with_results(self.eager, first, errors)
            self.eager = self.bench.keep_eager(self.precision, run)
        stale = self._is_stale(routine)
        timings = self._time(routine) if timed else {}
        # A compiler can give up, or a buffer go bad, long after the first call.
        again = self._check(routine, self.points[0])
        evidence = self._inspect(compiled, routine)
        facts = report.Facts(first, verdicts, again, stale, timings, evidence, self.eager)
        self.row |= report.evidence_record(evidence, seconds)
        report.fill(self.outcome, facts, self.precision)
        self.outcome.details["residuals"] = self._residuals
        self._check_tolerance(first)
        if timed:
            self._add_ceilings(routine)
        if evidence.own_allocator and self.bench.device.type == "cuda":
            self.row["peak_memory_mb"] = None

    def fail(self, error: BaseException) -> None:
        if is_out_of_memory(error):
            status, message = "crash", _OUT_OF_MEMORY.format(summarise(error.__cause__ or error))
        elif isinstance(error, Unsupported):
            status, message = "unsupported", str(error)
        elif isinstance(error, NotImplementedError) and self._stage in ("compile", "run"):
            status, message = "unsupported", _FAILED_TO_RUN.format(summarise(error))
        else:
            remedy = _REMEDIES.get(self._stage, _FAILED_TO_RUN)
            status, message = "error", remedy.format(summarise(error))
        known = {key: self.row.get(key) for key in ("tf32", "weak_check", "flops", "bytes")}
        self.outcome = Outcome(known | {"status": status, "stage": self._stage, "message": message})

    def _enter(self, stage: str) -> None:
        self._stage = stage
        self._announce(stage)

    def _prepare(self) -> None:
        self._enter("reference")
        for point in self.points:
            self.oracle.expected(point)
        self._enter("eager")
        self.eager = self.bench.eager(self.precision, with_errors=not self._is_eager)
        self.row |= {"flops": self.eager.flops, "bytes": self.eager.bytes}
        self._enter("floor")
        self.row["weak_check"] = self.oracle.is_weak(self.eager.judged_as)

    def _compile(self, instance: Instance) -> tuple[Compiled, float]:
        self._enter("compile")
        program = instance.program()
        with torch.set_grad_enabled(program.needs_grad), instance.arithmetic():
            start = time.perf_counter()
            compiled = self.backend.compile(program)
            seconds = time.perf_counter() - start
        if not isinstance(compiled, Compiled):
            raise TypeError(f"compile() must return Compiled(function), not {type(compiled)}")
        return compiled, seconds

    def _first_call(self, routine: Forward) -> Observation:
        self._enter("run")
        watch = functools.partial(watch_first_call, self.bench.device, self.row)
        return routine.observe(self.points[0], watch)

    def _check(self, routine: Forward, point: Point) -> Verdict:
        self._enter("run")
        return self._judge(routine.observe(point), point)

    def _judge(self, observed: Observation, point: Point) -> Verdict:
        self._enter("floor")
        verdict = self.oracle.judge(observed, point, self.eager.judged_as)
        # The picture of the error is of the given inputs, or else of the first run that fails.
        if self._all_ok and (verdict.status != "ok" or not self._residuals):
            records = residual_records(verdict, observed)
            self._residuals = [{"shape": point.shape} | record for record in records]
        self._all_ok &= verdict.status == "ok"
        return verdict

    def _is_stale(self, routine: Forward) -> bool:
        self._enter("run")
        return self.oracle.is_stale(routine, self.eager.judged_as)

    def _time(self, routine: Forward) -> dict[Point, Timing]:
        self._enter("timing")
        bench, timings = self.bench, {}
        for index, point in enumerate(self.points):
            paired = bench.baseline.work(point) if bench.baseline else None
            timings[point] = time_pair(
                paired,
                routine.work(point),
                bench.device,
                bench.settings.timing_budget * (_SHARE_FOR_OTHER_SHAPES if index else 1),
                fewest_pairs=1 if index else 3,
                warm=bench.device.type == "cpu" and (point in bench.timed_points or not index),
            )
            bench.timed_points.add(point)
        return timings

    def _inspect(self, compiled: Compiled, routine: Forward) -> Evidence:
        self._enter("inspect")
        work = routine.work(self.points[0], once=True)
        with work.block():
            return compiled.inspect(work.next_call())

    def _check_tolerance(self, first: Observation) -> None:
        settings = self.bench.settings
        if settings.rtol is not None or settings.atol is not None:
            expected = self.oracle.expected(self.points[0]).values()
            self.row["within_tolerance"] = all(
                wanted.within(actual, settings.rtol or 0.0, settings.atol or 0.0)
                for wanted, actual in zip(expected, first.tensors.values(), strict=False)
            )

    def _add_ceilings(self, routine: Forward) -> None:
        device, eager, latency = self.bench.device, self.eager, self.row["latency_ms"]
        if eager.flops is not None and eager.bytes is not None:
            self.row |= roofline(eager.flops, eager.bytes, latency, self.precision, device)
        if device.type == "cuda":
            self.row |= device_time(routine.work(self.points[0]), device, latency)
