"""Executors on a Ray cluster. Trials go out, and their outcomes come back to the one store."""

import contextlib
import importlib
import logging
import os
import re
import socket
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from toolkit.backends.contract import Backend, Probe
from toolkit.base.errors import UsageError, summarise
from toolkit.base.rows import Outcome
from toolkit.base.settings import Settings
from toolkit.cases.files import CaseFile
from toolkit.cases.frozen import FrozenCase
from toolkit.cases.sources import Code, code_behind, own_digest
from toolkit.runner.executors import Executor, ExecutorLost, Host, trial_request
from toolkit.runner.messages import CallFunction, CasePayload, Payload, WorkerFailed
from toolkit.runner.node import Files, Node, ShippedCase
from toolkit.runner.plan import PlannedCase, Trial
from toolkit.runner.progress import Progress
from toolkit.runner.worker import Worker
from toolkit.trial.row import failure

# How long a cluster without a fitting node gets to bring one back, and an executor to start.
PATIENCE_S = 120.0
_MOST_FALSE_STARTS = 10


class RayExecutor:
    def __init__(self, ray: Any, actor: Any, host: Host, loader: Worker) -> None:
        self._ray, self.actor, self.host, self._loader = ray, actor, host, loader
        self._thread = ThreadPoolExecutor(1)
        self._selected: PlannedCase | None = None
        self._probes: dict[str, Probe] = {}

    def default_backends(self, mode: str) -> list[str]:
        return list(self._ask("default_backends", mode))

    def default_precisions(self, mode: str) -> list[str]:
        return list(self._ask("default_precisions", mode))

    def probe(self, backend: Backend) -> Probe:
        if (key := f"{backend.name} {backend.options}") not in self._probes:
            payload = Payload.of(backend)
            try:
                self._probes[key] = self._ask(
                    "probe", payload, _files(code_behind(payload.sources))
                )
            except ExecutorLost:
                return Probe()  # Its next trial finds that out, and goes elsewhere.
            except self._ray.exceptions.RayTaskError as error:
                problem = f"{backend.name} does not load ({summarise(error.cause)}): install it."
                self._probes[key] = Probe(problem=problem)
        return self._probes[key]

    def start(self, trial: Trial) -> "Future[Outcome]":
        try:
            case = self._select(trial.case)
        except WorkerFailed as failed:
            return self._thread.submit(failure, failed.status, "setup", failed.message)
        return self._thread.submit(self._run, trial_request(trial), case)

    def call(self, case: PlannedCase, request: CallFunction, progress: Progress) -> "Future[Any]":
        """A node reports no progress."""
        return self._thread.submit(self._call, request, self._select(case))

    def close(self) -> None:
        self._ray.kill(self.actor)
        self._thread.shutdown()

    def _select(self, case: PlannedCase) -> ShippedCase | None:
        """What to send the node, which is nothing if it has the case already."""
        shipped = None if case is self._selected else _ship(case, self._loader)
        self._selected = case
        return shipped

    def _call(self, *args: Any) -> Any:
        try:
            return self._ask("call", *args)
        except self._ray.exceptions.RayTaskError as error:
            self._selected = None
            raise WorkerFailed("error", summarise(error.cause)) from error

    def _run(self, *args: Any) -> Outcome:
        try:
            outcome: Outcome = self._ask("run", *args)
        except self._ray.exceptions.RayTaskError as error:
            self._selected = None
            message = f"{self.host.machine} cannot take the trial ({summarise(error.cause)})."
            return failure("error", "setup", message)
        return outcome

    def _ask(self, method: str, *args: Any) -> Any:
        try:
            return self._ray.get(getattr(self.actor, method).remote(*args))
        except self._ray.exceptions.RayTaskError:
            raise
        except self._ray.exceptions.RayError as error:
            raise ExecutorLost(
                f"A node was lost ({summarise(error)}): check the cluster, and run it again."
            ) from error


class RayPool:
    def __init__(self, address: str, settings: Settings) -> None:
        device = None if settings.device is None else str(settings.device)
        if device not in (None, "cpu", "cuda"):
            raise UsageError(f"Ray chooses each trial's GPU: pass cpu or cuda, not {device}.")
        self._ray = ray = _import_ray()
        self._connected = not ray.is_initialized()
        if self._connected:
            _connect(ray, address)
        self._settings, self._live, self._arriving = settings, list[RayExecutor](), dict[Any, Any]()
        self._on_gpu = device == "cuda" or (device is None and "GPU" in ray.cluster_resources())
        self._false_starts, self.worker = 0, Worker("cpu")
        self._problem = "No node has a free core: stop its other sweeps, or lower threads."
        try:
            if not self._capacity():
                need = f"{settings.threads} CPUs" + " and a GPU" * self._on_gpu
                raise UsageError(f"No node at {address} has {need}: add one, or ask for less.")
            self._request(1)
            if not self.executors():
                raise UsageError(self._problem)
        except BaseException:
            self.close()
            raise

    def widen(self, count: int, wait: bool) -> None:
        self._request(min(count, self._capacity()) - len(self._live))
        if wait and (refs := list(self._arriving)):
            self._ray.wait(refs, num_returns=len(refs), timeout=PATIENCE_S)

    def executors(self) -> Sequence[Executor]:
        self._admit(timeout=0)
        deadline = time.monotonic() + PATIENCE_S
        while not self._live and self._arriving and time.monotonic() < deadline:
            self._admit(timeout=1)
            if self._capacity():  # A busy cluster is worth any wait.
                deadline = time.monotonic() + PATIENCE_S
        return list(self._live)

    def lose(self, executor: Executor) -> None:
        assert isinstance(executor, RayExecutor)
        self._live.remove(executor)
        executor.close()
        self._request(1)

    def close(self) -> None:
        self.worker.close()
        for executor in self._live:
            executor.close()
        for actor in self._arriving.values():
            self._ray.kill(actor)
        if self._connected:
            self._ray.shutdown()

    def _capacity(self) -> int:
        nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        by_cores = [int(node.get("CPU", 0)) // self._settings.threads for node in nodes]
        by_gpus = [int(node.get("GPU", 0)) for node in nodes] if self._on_gpu else by_cores
        return sum(map(min, by_cores, by_gpus))

    def _request(self, count: int) -> None:
        needs = {"num_cpus": self._settings.threads, "num_gpus": int(self._on_gpu)}
        remote = self._ray.remote(**needs, scheduling_strategy="SPREAD")(Node)
        for _ in range(count):
            actor = remote.remote(self._on_gpu, self._settings)
            self._arriving[actor.arrive.remote()] = actor

    def _admit(self, timeout: float) -> None:
        if not (refs := list(self._arriving)):
            return
        for ref in self._ray.wait(refs, num_returns=len(refs), timeout=timeout)[0]:
            actor = self._arriving.pop(ref)
            if host := self._arrival(ref):
                self._live.append(RayExecutor(self._ray, actor, host, self.worker))
            else:
                self._ray.kill(actor)

    def _arrival(self, ref: Any) -> Host | None:
        try:
            host, digest = self._ray.get(ref)
        except self._ray.exceptions.RayError as error:
            self._false_starts += 1
            # A node that has just died can still be given an executor.
            if (
                not getattr(error, "actor_init_failed", True)
                and self._false_starts <= _MOST_FALSE_STARTS
            ):
                self._request(1)
                return None
            cause = str(error).strip().splitlines()[-1]
            self._leave_out(f"opgauge does not start on a node ({cause}): install it there.")
            return None
        if host and digest != own_digest():
            self._leave_out(f"{host.machine} runs another opgauge: install this one there.")
            return None
        return host

    def _leave_out(self, problem: str) -> None:
        self._problem = problem
        logging.getLogger(__name__).warning(problem)


def _import_ray() -> Any:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    try:
        return importlib.import_module("ray")
    except ImportError as error:
        raise UsageError("Ray is not installed: pip install ray.") from error


def _connect(ray: Any, address: str) -> None:
    remedy = "give the address that `ray start --head` printed, as HOST:PORT, or `auto`"
    found = re.fullmatch(r"(?:ray://)?\[?(.+?)\]?:(\d{1,5})", str(address))
    if not found and address != "auto":
        raise UsageError(f"{address!r} is no Ray address: {remedy}.")
    try:
        if found:  # Ray itself would retry for minutes.
            socket.create_connection((found[1], int(found[2])), timeout=10).close()
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ValueError, OverflowError) as error:
        raise UsageError(f"Cannot join Ray at {address} ({summarise(error)}): {remedy}.") from error


def _ship(case: PlannedCase, loader: Worker) -> ShippedCase:
    """A case file is loaded on this machine, since a node may lack the data files that it reads."""
    path = loader.payload_path
    if isinstance(case.make, CaseFile):
        loader.select(case.make, case.settings, case.description)
        payload = loader.call(CallFunction(Payload.of((_save, (path,)))))
    else:
        payload = CasePayload.save(case.freeze(), path)
    return ShippedCase(path.read_bytes(), payload.sources, _files(case.description.code))


def _save(frozen: FrozenCase, device: object, report: object, path: Path) -> CasePayload:
    return CasePayload.save(frozen, path)


def _files(code: Code) -> Files:
    files = {}
    for name, path in code.files.items():
        with contextlib.suppress(OSError):
            files[name] = path, Path(path).read_bytes()
    return files
