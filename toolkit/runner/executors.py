"""Executors run trials, one at a time each. This file has their contract, and the local ones."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch

from toolkit.backends.availability import probe
from toolkit.backends.contract import Backend, Probe
from toolkit.base.errors import UsageError
from toolkit.base.rows import Outcome
from toolkit.cases.files import CaseFile
from toolkit.runner import machine
from toolkit.runner.messages import CallFunction, CasePayload, Payload, RunTrial
from toolkit.runner.plan import PlannedCase, Trial
from toolkit.runner.progress import Progress
from toolkit.runner.worker import Worker

T = TypeVar("T")


@dataclass(frozen=True)
class Host:
    """What an executor's rows say about where they were made."""

    machine: str
    device: str
    versions: dict[str, str]
    name: str = ""

    @property
    def place(self) -> tuple[str, str]:
        """Speeds compare only between executors that share it."""
        return self.name, self.machine

    @classmethod
    def here(cls, device: torch.device) -> "Host":
        return cls(
            machine.machine_name(device), str(device), machine.versions(), machine.host_name()
        )


class ExecutorLost(UsageError):
    """The executor's machine is gone, and so is the trial that it was running."""


class Executor(Protocol):
    host: Host

    def default_backends(self, mode: str) -> list[str]: ...

    def default_precisions(self, mode: str) -> list[str]: ...

    def probe(self, backend: Backend) -> Probe: ...

    def start(self, trial: Trial) -> "Future[Outcome]":
        """The future fails with `ExecutorLost` if the executor is lost."""

    def call(self, case: PlannedCase, request: CallFunction, progress: Progress) -> "Future[Any]":
        """Run a function beside the case's trials. The future fails as `Worker.call` does too."""


class Pool(Protocol):
    worker: Worker
    """A worker on this machine, to load the case files."""

    def widen(self, count: int, wait: bool) -> None:
        """Ask for as many executors as `count` trials can use."""

    def executors(self) -> Sequence[Executor]:
        """Those that are available now. It is empty only if no other will arrive."""

    def lose(self, executor: Executor) -> None: ...

    def close(self) -> None: ...


class LocalExecutor:
    def __init__(self, device: torch.device, cores: tuple[int, ...] = ()) -> None:
        self.device, self.host = device, Host.here(device)
        self.worker = Worker(str(device), cores)
        self._selected: PlannedCase | None = None
        self._probes: dict[str, Probe] = {}

    def default_backends(self, mode: str) -> list[str]:
        return machine.default_backends(self.device, mode)

    def default_precisions(self, mode: str) -> list[str]:
        return machine.default_precisions(self.device, mode)

    def probe(self, backend: Backend) -> Probe:
        if (key := f"{backend.name} {backend.options}") not in self._probes:
            self._probes[key] = probe(backend, self.device)
        return self._probes[key]

    def select(self, case: PlannedCase) -> None:
        """Give the worker this case, unless it has it already."""
        if case is self._selected:
            return
        self._selected = None
        if isinstance(case.make, CaseFile):
            self.worker.select(case.make, case.settings, case.description)
        else:
            payload = CasePayload.save(case.freeze(), self.worker.payload_path)
            self.worker.select(payload, case.settings)
        self._selected = case

    def start(self, trial: Trial, timed: bool = True) -> "Future[Outcome]":
        self.select(trial.case)
        request = trial_request(trial, timed)
        return in_background(lambda: self.worker.run(request))

    def call(self, case: PlannedCase, request: CallFunction, progress: Progress) -> "Future[Any]":
        self.select(case)
        return in_background(lambda: self.worker.call(request, progress))


class LocalPool:
    """One executor for each device."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._executors = [LocalExecutor(device) for device in devices]
        self.worker = self._executors[0].worker

    def widen(self, count: int, wait: bool) -> None:
        """Every executor is available already."""

    def executors(self) -> Sequence[Executor]:
        return self._executors

    def lose(self, executor: Executor) -> None:
        """A local executor replaces its own worker, so none is ever lost."""

    def close(self) -> None:
        for executor in self._executors:
            executor.worker.close()


def trial_request(trial: Trial, timed: bool = True) -> RunTrial:
    return RunTrial(Payload.of(trial.backend), trial.precision, trial.backend.runs_eagerly, timed)


def in_background(function: Callable[[], T]) -> "Future[T]":
    """A thread pool would refuse work once the main thread has ended, and hold up the exit."""
    future: Future[T] = Future()

    def work() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future
