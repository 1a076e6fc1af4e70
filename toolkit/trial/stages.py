"""One trial, from the reference to its row."""

import functools
import time
from collections.abc import Callable

import torch

from toolkit.backends.contract import Backend, Compiled, Evidence, Unsupported
from toolkit.base.errors import summarise
from toolkit.base.precisions import FP32, FP64, Precision
from toolkit.base.rows import Outcome, Record
from toolkit.cases.frozen import FrozenCase, InputSet
from toolkit.judge.accuracy import Verdict
from toolkit.judge.modes import Forward, Observation
from toolkit.judge.oracle import Oracle, routine_for
from toolkit.judge.prepared import PreparedModel
from toolkit.judge.residuals import residual_records
from toolkit.precision.arithmetic import tf32_in_force
from toolkit.timing.device_time import device_time
from toolkit.timing.first_call import watch_first_call
from toolkit.timing.paired import Timing, time_pair
from toolkit.timing.roofline import roofline
from toolkit.trial import row as report
from toolkit.trial.eager_run import EagerRun, measure_eagerly, trace_eagerly, with_results
from toolkit.trial.health import is_out_of_memory, is_sound

_REMEDIES = {
    "reference": "The float64 reference run failed ({}): check that the model runs in float64.",
    "floor": "The model fails under float64 rounding noise ({}): loosen its exact checks.",
    "compile": "Compiling failed ({}): try another backend or other options.",
}
_FAILED_TO_RUN = "Running it failed ({}): try another backend or precision."
_OUT_OF_MEMORY = "It ran out of memory ({}): shrink the case."
# The other shapes of a range show how a backend scales, for which a wider interval will do.
_SHARE_FOR_OTHER_SHAPES = 0.05


class CaseRunner:
    """Runs the trials of one subject, which share its reference, floors and baseline."""

    def __init__(self, frozen: FrozenCase, device: torch.device) -> None:
        self.frozen, self.settings = frozen, frozen.settings
        self.device = device
        self._oracles = {flag: Oracle(frozen, self.device, flag) for flag in (False, True)}
        self._eager: dict[Precision, EagerRun] = {}
        self._failed: set[Precision] = set()
        self._fatal: set[Precision] = set()
        self.timed_input_sets: set[InputSet] = set()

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
                run = run or trace_eagerly(self.frozen, precision, self.device)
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
        routine = routine_for(PreparedModel(self.frozen, FP32, self.device))
        try:
            routine.observe(self.frozen.input_sets[0])
        except Exception as error:
            if not is_sound(self.device) or is_out_of_memory(error):
                raise
            return None
        return routine


class _Trial:
    eager: EagerRun

    def __init__(
        self,
        runner: CaseRunner,
        backend: Backend,
        precision: Precision,
        announce: Callable[[str], None],
    ) -> None:
        self.runner, self.backend, self.precision = runner, backend, precision
        self.oracle, self.input_sets = runner.oracle(precision), runner.frozen.input_sets
        self.outcome = Outcome({"tf32": tf32_in_force(precision, runner.device)})
        self.row = self.outcome.row
        self._announce, self._stage = announce, "setup"
        self._is_eager = backend.name == "eager" and not backend.options
        self._residuals: list[Record] = []
        self._all_ok = True

    def run(self, timed: bool) -> None:
        self._prepare()
        prepared = PreparedModel(self.runner.frozen, self.precision, self.runner.device)
        compiled, seconds = self._compile(prepared)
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
        routine = routine_for(prepared, compiled)
        first = self._first_call(routine)
        verdicts = {self.input_sets[0]: self._judge(first, self.input_sets[0])}
        for input_set in self.input_sets[1:]:
            verdicts[input_set] = self._check(routine, input_set)
        if self._is_eager:
            errors = {(p.label, f.name): f.error for p, v in verdicts.items() for f in v.findings}
            run = with_results(self.eager, first, errors)
            self.eager = self.runner.keep_eager(self.precision, run)
        stale = self._is_stale(routine)
        timings = self._time(routine) if timed else {}
        # A compiler can give up, or a buffer go bad, long after the first call.
        again = self._check(routine, self.input_sets[0])
        evidence = self._inspect(compiled, routine)
        facts = report.Facts(first, verdicts, again, stale, timings, evidence, self.eager)
        self.row |= report.evidence_record(evidence, seconds)
        report.fill(self.outcome, facts, self.precision)
        self.outcome.details["residuals"] = self._residuals
        self._check_tolerance(first)
        if timed:
            self._add_ceilings(routine)
        if evidence.own_allocator and self.runner.device.type == "cuda":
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
        for input_set in self.input_sets:
            self.oracle.expected(input_set)
        self._enter("eager")
        self.eager = self.runner.eager(self.precision, with_errors=not self._is_eager)
        self.row |= {"flops": self.eager.flops, "bytes": self.eager.bytes}
        self._enter("floor")
        self.row["weak_check"] = self.oracle.is_weak(self.eager.judged_as)

    def _compile(self, prepared: PreparedModel) -> tuple[Compiled, float]:
        self._enter("compile")
        program = prepared.program()
        with torch.set_grad_enabled(program.needs_grad), prepared.arithmetic():
            start = time.perf_counter()
            compiled = self.backend.compile(program)
            seconds = time.perf_counter() - start
        if not isinstance(compiled, Compiled):
            raise TypeError(f"compile() must return Compiled(function), not {type(compiled)}")
        return compiled, seconds

    def _first_call(self, routine: Forward) -> Observation:
        self._enter("run")
        watch = functools.partial(watch_first_call, self.runner.device, self.row)
        return routine.observe(self.input_sets[0], watch)

    def _check(self, routine: Forward, input_set: InputSet) -> Verdict:
        self._enter("run")
        return self._judge(routine.observe(input_set), input_set)

    def _judge(self, observed: Observation, input_set: InputSet) -> Verdict:
        self._enter("floor")
        verdict = self.oracle.judge(observed, input_set, self.eager.judged_as)
        # The picture of the error is of the given inputs, or else of the first run that fails.
        if self._all_ok and (verdict.status != "ok" or not self._residuals):
            records = residual_records(verdict, observed)
            self._residuals = [{"shape": input_set.shape} | record for record in records]
        self._all_ok &= verdict.status == "ok"
        return verdict

    def _is_stale(self, routine: Forward) -> bool:
        self._enter("run")
        return self.oracle.is_stale(routine, self.eager.judged_as)

    def _time(self, routine: Forward) -> dict[InputSet, Timing]:
        self._enter("timing")
        runner, timings = self.runner, {}
        for index, input_set in enumerate(self.input_sets):
            paired = runner.baseline.work(input_set) if runner.baseline else None
            timings[input_set] = time_pair(
                paired,
                routine.work(input_set),
                runner.device,
                runner.settings.timing_budget * (_SHARE_FOR_OTHER_SHAPES if index else 1),
                fewest_pairs=1 if index else 3,
                warm=runner.device.type == "cpu"
                and (input_set in runner.timed_input_sets or not index),
            )
            runner.timed_input_sets.add(input_set)
        return timings

    def _inspect(self, compiled: Compiled, routine: Forward) -> Evidence:
        self._enter("inspect")
        work = routine.work(self.input_sets[0], once=True)
        with work.block():
            return compiled.inspect(work.next_call())

    def _check_tolerance(self, first: Observation) -> None:
        settings = self.runner.settings
        if settings.rtol is not None or settings.atol is not None:
            expected = self.oracle.expected(self.input_sets[0]).values()
            self.row["within_tolerance"] = all(
                wanted.within(actual, settings.rtol or 0.0, settings.atol or 0.0)
                for wanted, actual in zip(expected, first.tensors.values(), strict=False)
            )

    def _add_ceilings(self, routine: Forward) -> None:
        device, eager, latency = self.runner.device, self.eager, self.row["latency_ms"]
        if eager.flops is not None and eager.bytes is not None:
            self.row |= roofline(eager.flops, eager.bytes, latency, self.precision, device)
        if device.type == "cuda":
            self.row |= device_time(routine.work(self.input_sets[0]), device, latency)
