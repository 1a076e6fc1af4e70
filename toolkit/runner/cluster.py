"""Lanes on a Ray cluster. Only trials go out, and only outcomes come back, to the one store."""

import contextlib
import importlib
import logging
import os
import pickle
import re
import socket
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from toolkit.backends.contract import Backend, Probe
from toolkit.base.errors import UsageError, summarise
from toolkit.base.rows import Outcome
from toolkit.base.settings import Settings
from toolkit.cases.frozen import FrozenCase
from toolkit.cases.sources import code_behind, own_digest
from toolkit.runner.executors import Executor, ExecutorLost, Site
from toolkit.runner.node import Files, Node
from toolkit.runner.plan import PlannedCase, Trial
from toolkit.runner.requests import Parcel, RunTrial, failure

# How long a cluster without a fitting node gets to bring one back, and a lane to start.
PATIENCE_S = 120.0
_MOST_FALSE_STARTS = 10


class RayExecutor:
    def __init__(self, ray: Any, actor: Any, site: Site) -> None:
        self._ray, self.actor, self.site = ray, actor, site
        self._thread = ThreadPoolExecutor(1)
        self._offered: PlannedCase | None = None
        self._probes: dict[str, Probe] = {}

    def default_backends(self, mode: str) -> list[str]:
        return list(self._ask("default_backends", mode))

    def default_precisions(self, mode: str) -> list[str]:
        return list(self._ask("default_precisions", mode))

    def probe(self, backend: Backend) -> Probe:
        if (key := f"{backend.name} {backend.options}") not in self._probes:
            parcel = Parcel.of(backend)
            try:
                self._probes[key] = self._ask("probe", parcel, _files(parcel.sources))
            except ExecutorLost:
                return Probe()  # Its next trial finds that out, and goes elsewhere.
            except self._ray.exceptions.RayTaskError as error:
                problem = f"{backend.name} does not load ({summarise(error.cause)}): install it."
                self._probes[key] = Probe(problem=problem)
        return self._probes[key]

    def start(self, trial: Trial, frozen: FrozenCase) -> "Future[Outcome]":
        task = RunTrial(Parcel.of(trial.backend), trial.precision)
        new, self._offered = trial.case is not self._offered, trial.case
        sent = (pickle.dumps(frozen), _files(frozen.snapshot.sources)) if new else (None, {})
        return self._thread.submit(self._run, task, trial.backend.name == "eager", *sent)

    def close(self) -> None:
        self._ray.kill(self.actor)
        self._thread.shutdown()

    def _run(self, *args: Any) -> Outcome:
        try:
            outcome: Outcome = self._ask("run", *args)
        except self._ray.exceptions.RayTaskError as error:
            self._offered = None
            message = f"{self.site.machine} cannot take the trial ({summarise(error.cause)})."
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


class ClusterPool:
    def __init__(self, address: str, options: Settings) -> None:
        device = None if options.device is None else str(options.device)
        if device not in (None, "cpu", "cuda"):
            raise UsageError(f"Ray chooses each trial's GPU: pass cpu or cuda, not {device}.")
        self._ray = ray = _import_ray()
        self._connected = not ray.is_initialized()
        if self._connected:
            _connect(ray, address)
        self._options, self._live, self._arriving = options, list[RayExecutor](), dict[Any, Any]()
        self._on_gpu = device == "cuda" or (device is None and "GPU" in ray.cluster_resources())
        self._false_starts = 0
        self._problem = "No node has a free core: stop its other sweeps, or lower threads."
        try:
            if not self._capacity():
                need = f"{options.threads} CPUs" + " and a GPU" * self._on_gpu
                raise UsageError(f"No node at {address} has {need}: add one, or ask for less.")
            self._request(1)
            if not self.lanes():
                raise UsageError(self._problem)
        except BaseException:
            self.close()
            raise

    def widen(self, count: int, wait: bool) -> None:
        self._request(min(count, self._capacity()) - len(self._live))
        if wait and (refs := list(self._arriving)):
            self._ray.wait(refs, num_returns=len(refs), timeout=PATIENCE_S)

    def lanes(self) -> Sequence[Executor]:
        self._admit(timeout=0)
        deadline = time.monotonic() + PATIENCE_S
        while not self._live and self._arriving and time.monotonic() < deadline:
            self._admit(timeout=1)
            if self._capacity():  # A busy cluster is worth any wait.
                deadline = time.monotonic() + PATIENCE_S
        return list(self._live)

    def lose(self, lane: Executor) -> None:
        assert isinstance(lane, RayExecutor)
        self._live.remove(lane)
        lane.close()
        self._request(1)

    def close(self) -> None:
        for lane in self._live:
            lane.close()
        for actor in self._arriving.values():
            self._ray.kill(actor)
        if self._connected:
            self._ray.shutdown()

    def _capacity(self) -> int:
        nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        by_cores = [int(node.get("CPU", 0)) // self._options.threads for node in nodes]
        by_gpus = [int(node.get("GPU", 0)) for node in nodes] if self._on_gpu else by_cores
        return sum(map(min, by_cores, by_gpus))

    def _request(self, count: int) -> None:
        needs = {"num_cpus": self._options.threads, "num_gpus": int(self._on_gpu)}
        remote = self._ray.remote(**needs, scheduling_strategy="SPREAD")(Node)
        for _ in range(count):
            actor = remote.remote(self._on_gpu, self._options, self._options.timeout)
            self._arriving[actor.arrive.remote()] = actor

    def _admit(self, timeout: float) -> None:
        if not (refs := list(self._arriving)):
            return
        for ref in self._ray.wait(refs, num_returns=len(refs), timeout=timeout)[0]:
            actor = self._arriving.pop(ref)
            if site := self._arrival(ref):
                self._live.append(RayExecutor(self._ray, actor, site))
            else:
                self._ray.kill(actor)

    def _arrival(self, ref: Any) -> Site | None:
        try:
            site, digest = self._ray.get(ref)
        except self._ray.exceptions.RayError as error:
            self._false_starts += 1
            # A node that has just died can still be given a lane.
            if (
                not getattr(error, "actor_init_failed", True)
                and self._false_starts <= _MOST_FALSE_STARTS
            ):
                self._request(1)
                return None
            cause = str(error).strip().splitlines()[-1]
            self._leave_out(f"opgauge does not start on a node ({cause}): install it there.")
            return None
        if site and digest != own_digest():
            self._leave_out(f"{site.machine} runs another opgauge: install this one there.")
            return None
        return site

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


def _files(modules: Iterable[str]) -> Files:
    files = {}
    for name, path in code_behind(modules).files.items():
        with contextlib.suppress(OSError):
            files[name] = path, Path(path).read_bytes()
    return files
