"""The runs that all trials of a case share. Each is made once, when a trial first needs it."""

import functools
from collections.abc import Callable
from typing import Protocol, runtime_checkable

import torch

from toolkit.backends.contract import Backend, Compiled, Program, checked_result
from toolkit.base.precisions import FP32, FP64, Precision
from toolkit.cases.frozen import FrozenCase, InputSet
from toolkit.judge.metrics import CannotScore
from toolkit.judge.modes import Forward
from toolkit.judge.oracle import Oracle, routine_for
from toolkit.judge.prepared import PreparedModel
from toolkit.judge.quantised import QuantisedOracle
from toolkit.judge.score import Scorer
from toolkit.quantisation.quantiser import Quantiser, scheme_of
from toolkit.timing.race import Rival
from toolkit.trial.artifacts import Artifacts, compile_artifacts
from toolkit.trial.eager_run import EagerRun, measure_eagerly, trace_eagerly
from toolkit.trial.health import is_machine_fault
from toolkit.trial.records import Judge, Quantisation


@runtime_checkable
class QuantisedJudge(Judge, Protocol):
    def conclude(self) -> str:
        """Say why a small fault could have passed, if it could."""


class CaseCache:
    baseline_name = "eager fp32"
    """What speed-ups and drops in the score are measured against."""

    def __init__(self, frozen: FrozenCase, device: torch.device) -> None:
        self.frozen, self.device = frozen, device
        self.timed_input_sets: set[InputSet] = set()
        """Those on which the baseline is already warm."""
        self.rivals: list[Rival] = []
        self._oracles = {for_fp64: Oracle(frozen, device, for_fp64) for for_fp64 in (False, True)}
        self._eager: dict[Precision, EagerRun] = {}
        self._eager_raises: set[Precision] = set()
        self._eager_kills: set[Precision] = set()
        self._scorer: Scorer | CannotScore | None = None

    def oracle(self, precision: Precision) -> Oracle:
        return self._oracles[precision == FP64]

    def is_original(self, backend: Backend) -> bool:
        """Whether the backend's trials run just what the shared eager runs and the baseline do."""
        return backend.is_baseline

    def is_control(self, backend: Backend, precision: Precision) -> bool:
        """Whether the trial is the baseline itself."""
        return self.is_original(backend) and precision == FP32

    def require(self, backend: Backend, precision: Precision) -> None:
        """Raise `Unsupported` if this kind of case has no such trial."""

    def calibrate(
        self, backend: Backend, precision: Precision, on_batch: Callable[[], None]
    ) -> Quantisation:
        scheme = scheme_of(backend, precision, self.device)
        prepared = self.oracle(precision).prepare(precision, eager=True)
        with prepared.arithmetic():
            self.quantiser.calibration(prepared.program(), on_batch)
        return Quantisation(scheme.describe(precision), self.quantiser.describe(precision))

    def prepare(self, backend: Backend, precision: Precision) -> PreparedModel:
        """Copy the model for the backend to compile."""
        shares_weights = backend.is_baseline or bool(precision.quantised)
        return self.oracle(precision).prepare(precision, eager=shares_weights)

    def artifacts(self, backend: Backend, prepared: PreparedModel) -> Artifacts:
        with torch.set_grad_enabled(self.frozen.mode != "forward"), prepared.arithmetic():
            return compile_artifacts(functools.partial(self.compile, backend), prepared)

    def compile(self, backend: Backend, program: Program) -> Compiled:
        if program.precision.quantised:
            return self.quantiser.compile(backend, program)
        return checked_result(backend.compile(program))

    def quantised_judge(
        self, backend: Backend, prepared: PreparedModel, compiled_at: Callable[[InputSet], Compiled]
    ) -> QuantisedJudge:
        return QuantisedOracle(self.oracle(prepared.precision), prepared, compiled_at)

    def hint(self) -> str:
        """A likely cause of wrong values that lies in the case, not in the backend."""
        return ""

    def doubt(self, precision: Precision) -> str:
        """Say why this kind of case could hide a wrong answer, if it could."""
        return ""

    def eager(self, precision: Precision, with_errors: bool) -> EagerRun:
        """Return the eager run, or as much of it as works in this precision."""
        run = self._eager.get(precision)
        try:
            if precision not in self._eager_raises | self._eager_kills:
                run = run or self._trace(precision)
                if with_errors and run.errors is None:
                    run = measure_eagerly(run, self.oracle(precision), precision)
        except Exception as error:  # The eager trial's own row reports it.
            if is_machine_fault(error, self.device):
                raise
            self._eager_raises.add(precision)
        return self.keep_eager(precision, run or EagerRun())

    def _trace(self, precision: Precision) -> EagerRun:
        return trace_eagerly(self.oracle(precision), precision)

    def keep_eager(self, precision: Precision, run: EagerRun) -> EagerRun:
        self._eager[precision] = run
        return run

    def forgo_eager(self, precision: Precision) -> None:
        self._eager_kills.add(precision)
        self.oracle(precision).use_uniform_floor(precision)

    def is_weak(self, precision: Precision) -> bool:
        """Find the floor. A backend may still run a model that refuses these dtypes eagerly."""
        oracle = self.oracle(precision)
        try:
            return oracle.is_weak(precision)
        except Exception as error:
            if precision not in self._eager_raises or is_machine_fault(error, self.device):
                raise
        oracle.use_uniform_floor(precision)
        return oracle.is_weak(precision)

    def scorer(self, on_batch: Callable[[], None]) -> Scorer:
        """Score eager fp32. Data or a metric that fails here fails every trial, at once."""
        if self._scorer is None:
            try:
                if self.baseline is None:
                    raise CannotScore(
                        f"The baseline, {self.baseline_name}, fails, so there is no score to "
                        "compare with."
                    )
                last_op = self.eager(FP32, with_errors=False).last_op
                self._scorer = Scorer(self.frozen, self.baseline, last_op, on_batch)
            except CannotScore as error:
                if is_machine_fault(error, self.device):
                    raise
                self._scorer = error
        if isinstance(self._scorer, CannotScore):
            raise self._scorer
        return self._scorer

    @functools.cached_property
    def quantiser(self) -> Quantiser:
        return Quantiser.of(self.frozen)

    @functools.cached_property
    def baseline(self) -> Forward | None:
        """Eager fp32, or None if the model cannot run that way."""
        if FP32 in self._eager_kills:
            return None
        try:
            routine = self._baseline_routine()
            routine.observe(self.frozen.input_sets[0])
        except Exception as error:
            if is_machine_fault(error, self.device):
                raise
            return None
        return routine

    def _baseline_routine(self) -> Forward:
        return routine_for(self.oracle(FP32).prepare_original(FP32))
