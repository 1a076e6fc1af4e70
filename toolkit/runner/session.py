"""The sweep's worker, verdicts and store, for tools that choose each trial as they go."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Self

import torch

from toolkit.backends.contract import Backend
from toolkit.base.errors import UsageError
from toolkit.base.limits import USUAL
from toolkit.base.precisions import Precision
from toolkit.base.rows import Outcome
from toolkit.base.settings import Settings
from toolkit.cases.case import Case
from toolkit.cases.catalog import Maker
from toolkit.cases.files import CaseFile
from toolkit.cases.footprint import require_fit
from toolkit.cases.frozen import FrozenCase
from toolkit.runner import machine
from toolkit.runner.executors import LocalExecutor
from toolkit.runner.options import recorded
from toolkit.runner.plan import PlannedCase, Trial, plan
from toolkit.runner.processes import WorkerFailed
from toolkit.runner.progress import Progress
from toolkit.runner.requests import CallFunction, Parcel
from toolkit.runner.rows import Run, refusal
from toolkit.runner.scout import Scout
from toolkit.runner.timing_lock import TimingLock
from toolkit.store import database


def make_safely(make: Maker, timeout: float) -> Case:
    """Raises `WorkerFailed` for a case file that would kill or hang this process as it loads."""
    if isinstance(make, CaseFile):
        with Scout(Settings(timeout=timeout).timeout) as scout:
            scout.try_loading(make)
    return make()


class Session:
    """`options` are those of `sweep`: timeout, threads, timing_budget, steps, lr, rtol, atol."""

    def __init__(
        self,
        tool: str,
        *,
        device: str | torch.device | None = None,
        store: database.StorePath = None,
        **options: Any,
    ) -> None:
        self._options = Settings(**options)
        self.device, self.store = machine.find_device(device), database.store_path(store)
        self.run_id = database.new_run_id()
        self._run = Run(self.run_id, tool, recorded(self._options))
        self._turn = TimingLock()
        database.prepare(self.store)
        self._lane = LocalExecutor(self.device, self._options, self._options.timeout)
        self._kept: set[str] = set()
        self._planned: tuple[Case, PlannedCase, FrozenCase] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._lane.close()

    def trial(
        self,
        case: Case,
        backend: Backend,
        precision: Precision,
        mode: str = "forward",
        timed: bool = True,
    ) -> Outcome:
        """The whole row, whatever becomes of the trial. It is not stored until it is kept."""
        planned, frozen = self._plan(case, backend, precision, mode)
        trial = Trial(planned, backend, precision)
        with self._in_turn():
            outcome = refusal(trial, self._lane) or self._lane.start(trial, frozen, timed).result()
        return self._run.complete(outcome, trial, self._lane)

    def keep(self, outcome: Outcome) -> None:
        if (key := outcome.row["trial_key"]) not in self._kept:
            database.append(self.store, outcome)
            self._kept.add(key)

    def call(
        self, function: Callable[..., Any], case: Case, *args: Any, progress: Progress | None = None
    ) -> Any:
        """`function(subject, device, report, *args)` in the worker.

        Each `report(done, total, label)` reaches `progress` and restarts the timeout.
        """
        if problem := machine.device_problem(self.device):
            raise UsageError(problem)
        require_fit(case, USUAL)
        known = self._planned and self._planned[0] is case and self._planned[2].mode == "forward"
        owner, frozen = (
            self._planned[1:] if self._planned and known else (case, FrozenCase.of(case))
        )
        with self._in_turn():
            self._lane.offer(owner, frozen)
            answer = self._lane.worker.ask(CallFunction(Parcel.of((function, args))), progress)
        if answer.refusal:
            raise UsageError(answer.refusal)
        if answer.outcome:
            raise WorkerFailed(answer.outcome.row["status"], answer.outcome.row["message"])
        return answer.value.open()

    def _plan(
        self, case: Case, backend: Backend, precision: Precision, mode: str
    ) -> tuple[PlannedCase, FrozenCase]:
        """Trials of one case in a row share its reference."""
        if not self._planned or self._planned[0] is not case or self._planned[2].mode != mode:
            require_fit(case, USUAL)
            recipe = replace(self._options, mode=mode)
            (first,) = plan([lambda: case], [backend], [precision], recipe)
            self._planned = case, first.case, first.case.frozen()
        return self._planned[1:]

    @contextlib.contextmanager
    def _in_turn(self) -> Iterator[None]:
        self._turn.take()
        try:
            yield
        finally:
            self._turn.give_up()
