"""Handing trials to lanes until each has exactly one outcome."""

from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from itertools import groupby

from toolkit.base.errors import UsageError
from toolkit.base.rows import Outcome
from toolkit.cases.frozen import FrozenCase
from toolkit.runner.executors import Executor, ExecutorLost, Pool
from toolkit.runner.plan import PlannedCase, Trial
from toolkit.runner.requests import failure
from toolkit.runner.rows import refusal
from toolkit.runner.timing_lock import TimingLock

# A trial that was running on this many lost machines may be what takes them down.
_MOST_LOSSES = 2


class _Batch:
    """One case's waiting trials. They stay on one kind of machine, to be comparable."""

    def __init__(self, case: PlannedCase, trials: Iterator[Trial]) -> None:
        self.case, self.trials, self.machine = case, deque(trials), ""
        self.frozen: FrozenCase | None = None


class Dispatch:
    def __init__(
        self,
        pool: Pool,
        trials: Sequence[Trial],
        turn: TimingLock | None,
        say: Callable[[str], None],
    ) -> None:
        self._pool, self._turn, self._say = pool, turn, say
        self._waiting = deque(_Batch(*group) for group in groupby(trials, lambda t: t.case))
        self._batches: dict[Executor, _Batch] = {}
        self._running: dict[Future[Outcome], tuple[Trial, Executor]] = {}
        self._losses: Counter[Trial] = Counter()
        self._last = pool.lanes()[0]

    def outcomes(self) -> Generator[tuple[Outcome, Trial, Executor], None, None]:
        try:
            while self._running or self._waiting or any(b.trials for b in self._batches.values()):
                if not (lanes := self._pool.lanes()) and not self._running:
                    yield from self._abandon()
                    return
                busy = {lane for _, lane in self._running.values()}
                for lane in [lane for lane in lanes if lane not in busy]:
                    if batch := self._batch_for(lane):
                        trial = batch.trials.popleft()
                        self._running[self._start(trial, batch, lane)] = trial, lane
                for future in wait(self._running, 1, FIRST_COMPLETED).done:
                    yield from self._finish(future)
        finally:
            if self._turn:
                self._turn.give_up()

    def _batch_for(self, lane: Executor) -> _Batch | None:
        """Its own case, whose reference it has; else a new one; else a share of a twin's."""
        if (own := self._batches.pop(lane, None)) and own.trials:
            batch: _Batch | None = own
        elif self._waiting:
            batch = self._waiting.popleft()
        else:
            alike = (b for b in self._batches.values() if b.machine == lane.site.machine)
            batch = max((b for b in alike if b.trials), key=lambda b: len(b.trials), default=None)
        if batch:
            self._batches[lane], batch.machine = batch, lane.site.machine
        return batch

    def _start(self, trial: Trial, batch: _Batch, lane: Executor) -> "Future[Outcome]":
        self._say(trial.label)
        ended: Future[Outcome] = Future()
        try:
            if outcome := refusal(trial, lane):
                ended.set_result(outcome)
                return ended
            if self._turn:
                self._turn.take(lambda: self._say(f"{trial.label}, after another sweep's trial"))
            batch.frozen = batch.frozen or batch.case.frozen()
            return lane.start(trial, batch.frozen)
        except UsageError as error:
            ended.set_result(failure("error", "setup", str(error)))
        return ended

    def _finish(self, future: "Future[Outcome]") -> Iterator[tuple[Outcome, Trial, Executor]]:
        trial, lane = self._running.pop(future)
        if self._turn and not self._running:
            self._turn.give_up()
        try:
            outcome = future.result()
        except ExecutorLost:
            self._pool.lose(lane)
            self._losses[trial] += 1
            batch = self._batches.pop(lane)
            if self._losses[trial] < _MOST_LOSSES:
                batch.trials.appendleft(trial)
            if batch.trials and batch not in self._batches.values():
                self._waiting.appendleft(batch)
            if self._losses[trial] < _MOST_LOSSES:
                return
            message = f"{_MOST_LOSSES} machines were lost while running it: run it alone."
            outcome = failure("crash", "setup", message)
        self._last = lane
        yield outcome, trial, lane

    def _abandon(self) -> Iterator[tuple[Outcome, Trial, Executor]]:
        message = "No machine was left to run it: restore the cluster, then resume the sweep."
        for batch in dict.fromkeys([*self._batches.values(), *self._waiting]):
            for trial in batch.trials:
                yield failure("error", "setup", message), trial, self._last
