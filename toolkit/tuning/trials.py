"""Runs `tune`'s trials and calls on a sweep's executors, and reuses the rows that a store has."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolkit.analysis.groups import complete
from toolkit.analysis.wording import Row, records
from toolkit.base.rows import Record
from toolkit.base.settings import Settings
from toolkit.cases.case import Case
from toolkit.cases.files import CaseFile
from toolkit.runner.dispatch import Dispatcher
from toolkit.runner.executors import Executor, ExecutorLost, Pool
from toolkit.runner.messages import CallOnCache, Payload, WorkerFailed, as_error
from toolkit.runner.plan import PlannedCase, Trial, plan_cases
from toolkit.runner.runs import Run
from toolkit.runner.sweeping import open_pool
from toolkit.runner.timing_lock import TimingLock
from toolkit.store import database, load

# Each round of trials decides the next, so more executors than this would stand idle.
_MOST_EXECUTORS = 8

Tick = Callable[[str], None]
"""Gets what is running, about once a second. It raises to stop that."""


@dataclass(frozen=True)
class Stored:
    row: Row
    worst_error: float
    """Over all outputs. A row's own `error` leaves out one that its precision destroys."""
    seconds: float | None
    """How long the trial took. It is None for a row from an earlier run."""


class _OneMachine:
    """A pool cut down to its first executor's machine, since speeds elsewhere would not compare."""

    def __init__(self, pool: Pool) -> None:
        self.worker, self.widen = pool.worker, pool.widen
        self.lose, self.close = pool.lose, pool.close
        self._pool, self._place = pool, pool.executors()[0].host.place

    def executors(self) -> Sequence[Executor]:
        return [one for one in self._pool.executors() if one.host.place == self._place]


class TrialRunner:
    def __init__(
        self, run: Run, store: Path, ray: str | None, on_row: Callable[[Record], None] | None
    ) -> None:
        self.store, self._run, self._ray, self._on_row = store, run, ray, on_row
        self._lock = None if ray else TimingLock()
        self._open: Pool | None = None
        self._planned: dict[Case | CaseFile, PlannedCase] = {}

    @property
    def settings(self) -> Settings:
        return self._run.settings

    @property
    def width(self) -> int:
        """How many trials can run at once."""
        return max(1, len(self._pool().executors()))

    def plan(self, case: Case | CaseFile) -> PlannedCase:
        """A case file is loaded in a worker, and raises here if it fails there."""
        if case not in self._planned:
            factory = case if isinstance(case, CaseFile) else lambda: case
            (planned,) = plan_cases([factory], self.settings, self._pool().worker.describe)
            if planned.failure:
                raise as_error(planned.failure)
            self._planned[case] = planned
        return self._planned[case]

    def run(
        self, trials: Sequence[Trial], tick: Tick, resume: bool
    ) -> Iterator[tuple[Trial, Stored]]:
        pool, started = self._pool(), time.monotonic()
        known = self._run.finished(self.store, trials, pool.executors()) if resume else {}
        for trial in trials:
            if trial.key in known:
                yield trial, self._stored(known[trial.key], trial, None)
        waiting = [trial for trial in trials if trial.key not in known]
        dispatcher = Dispatcher(pool, waiting, self._lock, lambda label: None)
        outcomes = dispatcher.outcomes(lambda: tick(""))
        with self._stopping_on_error(), contextlib.closing(outcomes):
            for outcome, trial, executor in outcomes:
                database.append(self.store, whole := self._run.complete(outcome, trial, executor))
                yield trial, self._stored(self._run.run_id, trial, time.monotonic() - started)
                if self._on_row:
                    self._on_row(whole.row)

    def call(self, function: Callable[..., Any], case: Case, *args: Any, tick: Tick) -> Any:
        """Call `function(cache, report, *args)` in a worker. If that dies, raise `WorkerFailed`."""
        pool, labels = self._pool(), [""]
        if not (executors := pool.executors()):
            raise WorkerFailed("error", "No machine was left to run it: restore the cluster.")
        request = CallOnCache(Payload.of((function, args)))
        with self._stopping_on_error(), self._lock or contextlib.nullcontext():
            future = executors[0].call(self.plan(case), request, lambda *s: labels.append(s[-1]))
            while not wait([future], 1).done:
                tick(labels[-1])
        try:
            return future.result()
        except ExecutorLost as error:
            pool.lose(executors[0])
            raise WorkerFailed("crash", str(error)) from error

    def close(self) -> None:
        """End whatever runs. The next trial starts new workers."""
        if pool := self._open:
            self._open = None
            pool.close()

    def _pool(self) -> Pool:
        if not self._open:
            self._open = _OneMachine(open_pool(self.settings, self._ray))
            self._open.widen(_MOST_EXECUTORS, wait=False)
        return self._open

    @contextlib.contextmanager
    def _stopping_on_error(self) -> Iterator[None]:
        """A worker whose request was abandoned would answer it in place of the next one."""
        try:
            yield
        except BaseException:
            self.close()
            raise

    def _stored(self, run_id: str, trial: Trial, seconds: float | None) -> Stored:
        (row,) = records(complete(load(self.store, run_id=run_id, trial_key=trial.key)))
        outputs = load(self.store, "outputs", run_id=run_id, trial_key=trial.key, columns=["error"])
        errors = outputs["error"].dropna()
        return Stored(row, max([row["error"], *errors]), seconds)
