"""Lanes: the places where trials run, one at a time in each. Here, this machine's devices."""

import functools
import pickle
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch

from toolkit.backends.contract import Backend, Probe
from toolkit.base.errors import UsageError
from toolkit.base.rows import Outcome
from toolkit.base.settings import Settings
from toolkit.cases.frozen import FrozenCase
from toolkit.runner import machine
from toolkit.runner.plan import Trial
from toolkit.runner.requests import Parcel, RunTrial
from toolkit.runner.worker import Worker


@dataclass(frozen=True)
class Site:
    """What a lane's rows say about where they were made."""

    machine: str
    device: str
    versions: dict[str, str]

    @classmethod
    def here(cls, device: torch.device) -> "Site":
        return cls(machine.machine_name(device), str(device), machine.versions())


class ExecutorLost(UsageError):
    """The lane's machine is gone, and with it the trial that it was running."""


class Executor(Protocol):
    site: Site

    def default_backends(self, mode: str) -> list[str]: ...

    def default_precisions(self, mode: str) -> list[str]: ...

    def probe(self, backend: Backend) -> Probe: ...

    def start(self, trial: Trial, frozen: FrozenCase) -> "Future[Outcome]":
        """The future fails with `LaneLost` if the lane is lost."""


class Pool(Protocol):
    def widen(self, count: int, wait: bool) -> None:
        """Ask for as many lanes as `count` trials can use."""

    def lanes(self) -> Sequence[Executor]:
        """Those that are there now; none only if none is coming."""

    def lose(self, lane: Executor) -> None: ...

    def close(self) -> None: ...


class LocalExecutor:
    def __init__(self, device: torch.device, settings: Settings, timeout: float) -> None:
        self.device, self.site = device, Site.here(device)
        self.worker = Worker(replace(settings, device=str(device)), timeout)
        self._offered: object = None
        self._probes: dict[str, Probe] = {}

    def default_backends(self, mode: str) -> list[str]:
        return machine.default_backends(self.device, mode)

    def default_precisions(self, mode: str) -> list[str]:
        return machine.default_precisions(self.device, mode)

    def probe(self, backend: Backend) -> Probe:
        if (key := f"{backend.name} {backend.options}") not in self._probes:
            self._probes[key] = machine.probe(backend, self.device)
        return self._probes[key]

    def offer(self, owner: object, frozen: FrozenCase) -> None:
        """Hand the worker the subject, unless it has that of `owner` already."""
        if owner is not self._offered:
            self._offered = None
            self.worker.offer(functools.partial(pickle.dump, frozen))
            self._offered = owner

    def start(self, trial: Trial, frozen: FrozenCase, timed: bool = True) -> "Future[Outcome]":
        self.offer(trial.case, frozen)
        task = RunTrial(Parcel.of(trial.backend), trial.precision, timed)
        return _in_background(self.worker.run, task, trial.backend.name == "eager")

    def close(self) -> None:
        self.worker.close()


class LocalPool:
    """One lane for each device."""

    def __init__(self, devices: Sequence[torch.device], settings: Settings, timeout: float) -> None:
        self._lanes = [LocalExecutor(device, settings, timeout) for device in devices]
        if not machine.device_problem(devices[0]):
            self._lanes[0].worker.start()

    def widen(self, count: int, wait: bool) -> None:
        """Every lane is there already, and starts its worker when it first gets a trial."""

    def lanes(self) -> Sequence[Executor]:
        return self._lanes

    def lose(self, lane: Executor) -> None:
        """A local lane replaces its own worker, so none is ever lost."""

    def close(self) -> None:
        for lane in self._lanes:
            lane.close()


def _in_background(function: Callable[..., Outcome], *args: Any) -> "Future[Outcome]":
    """An executor would refuse work once the main thread has ended, and hold up the exit."""
    future: Future[Outcome] = Future()

    def work() -> None:
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future
