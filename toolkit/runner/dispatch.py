"""Handing trials to executors until each has exactly one outcome."""

from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from itertools import groupby

from toolkit.base.errors import UsageError
from toolkit.base.rows import Outcome
from toolkit.runner.executors import Executor, ExecutorLost, Pool
from toolkit.runner.plan import Trial
from toolkit.runner.runs import refusal
from toolkit.runner.timing_lock import TimingLock
from toolkit.trial.row import failure

# A trial that was running on this many lost machines may be what takes them down.
_MOST_LOSSES = 2

Finished = tuple[Outcome, Trial, Executor]


class _Batch:
    """One case's waiting trials. They stay on one host and kind of GPU, to share a frontier."""

    def __init__(self, trials: Iterator[Trial]) -> None:
        self.trials, self.place = deque(trials), ("", "")


class Dispatcher:
    def __init__(
        self,
        pool: Pool,
        trials: Sequence[Trial],
        lock: TimingLock | None,
        say: Callable[[str], None],
    ) -> None:
        self._pool, self._lock, self._say = pool, lock, say
        self._waiting = deque(_Batch(group) for _, group in groupby(trials, lambda t: t.case))
        self._batches: dict[Executor, _Batch] = {}
        self._running: dict[Future[Outcome], tuple[Trial, Executor]] = {}
        self._losses: Counter[Trial] = Counter()
        self._last = pool.executors()[0]

    def outcomes(self, tick: Callable[[], None] = lambda: None) -> Generator[Finished, None, None]:
        """`tick` is called every second that passes without an outcome. It may raise, to stop."""
        try:
            while self._running or self._waiting or any(b.trials for b in self._batches.values()):
                if not (executors := self._pool.executors()) and not self._running:
                    yield from self._abandon()
                    return
                busy = {executor for _, executor in self._running.values()}
                for executor in executors:
                    if executor not in busy and (batch := self._batch_for(executor)):
                        trial = batch.trials.popleft()
                        self._running[self._start(trial, executor)] = trial, executor
                if not (done := wait(self._running, 1, FIRST_COMPLETED).done):
                    tick()
                for future in done:
                    yield from self._finish(future)
        finally:
            if self._lock:
                self._lock.release()

    def _batch_for(self, executor: Executor) -> _Batch | None:
        """Pick the executor's next batch.

        Prefer the case that it has loaded, since its reference is cached. With no new case left,
        help an executor on the same host and kind of GPU.
        """
        place = executor.host.place
        if (own := self._batches.pop(executor, None)) and own.trials:
            batch: _Batch | None = own
        elif self._waiting:
            batch = self._waiting.popleft()
        else:
            alike = (b for b in self._batches.values() if b.place == place)
            batch = max((b for b in alike if b.trials), key=lambda b: len(b.trials), default=None)
        if batch:
            self._batches[executor], batch.place = batch, place
        return batch

    def _start(self, trial: Trial, executor: Executor) -> "Future[Outcome]":
        self._say(trial.label)
        try:
            if not (outcome := refusal(trial, executor)):
                if self._lock:
                    label = f"{trial.label}, after another sweep's trial"
                    self._lock.acquire(on_wait=lambda: self._say(label))
                return executor.start(trial)
        except UsageError as error:
            outcome = failure("error", "setup", str(error))
        ended: Future[Outcome] = Future()
        ended.set_result(outcome)
        return ended

    def _finish(self, future: "Future[Outcome]") -> Iterator[Finished]:
        trial, executor = self._running.pop(future)
        if self._lock and not self._running:
            self._lock.release()
        try:
            outcome = future.result()
        except ExecutorLost:
            if self._retry_elsewhere(trial, executor):
                return
            message = f"{_MOST_LOSSES} machines were lost while running it: run it alone."
            outcome = failure("crash", "setup", message)
        self._last = executor
        yield outcome, trial, executor

    def _retry_elsewhere(self, trial: Trial, lost: Executor) -> bool:
        """Queue the lost executor's batch again, and say whether this trial is still in it."""
        self._pool.lose(lost)
        self._losses[trial] += 1
        batch = self._batches.pop(lost)
        if retries := self._losses[trial] < _MOST_LOSSES:
            batch.trials.appendleft(trial)
        if batch.trials and batch not in self._batches.values():
            self._waiting.appendleft(batch)
        return retries

    def _abandon(self) -> Iterator[Finished]:
        message = "No machine was left to run it: restore the cluster, then resume the sweep."
        for batch in dict.fromkeys([*self._batches.values(), *self._waiting]):
            for trial in batch.trials:
                yield failure("error", "setup", message), trial, self._last
