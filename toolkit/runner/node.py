"""The part of a Ray executor that runs on a cluster's node: a worker with its own cores or GPU."""

import contextlib
import getpass
import importlib
import os
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from toolkit.backends.contract import Probe
from toolkit.base.rows import Outcome
from toolkit.base.settings import Settings
from toolkit.cases.sources import is_case_module, own_digest
from toolkit.runner.executors import Host, LocalExecutor
from toolkit.runner.messages import CallFunction, CasePayload, Payload, RunTrial
from toolkit.runner.worker import Worker

Files = dict[str, tuple[str, bytes]]
"""The path and the text of each of the user's modules, on the machine that started the sweep."""


@dataclass(frozen=True)
class ShippedCase:
    """A `CasePayload` with all that a machine which shares no disk needs to open it."""

    pickled: bytes
    sources: dict[str, str]
    files: Files


class Node:
    def __init__(self, on_gpu: bool, settings: Settings) -> None:
        self._settings, self._claims = settings, list[FileLock]()
        cores = () if on_gpu else self._claim_cores(settings.threads)
        self._has_room = cores is not None
        # Ray shows each executor its own GPU and no other.
        self._executor = LocalExecutor(torch.device("cuda:0" if on_gpu else "cpu"), cores or ())
        folder = self._executor.worker.payload_path.parent
        self._case_code, self._backend_code = folder / "case", folder / "backends"
        sys.path[:0] = [str(self._case_code), str(self._backend_code)]

    def arrive(self) -> tuple[Host | None, str]:
        """Say where it is (None if no core is left for it), and which opgauge it runs."""
        return self._executor.host if self._has_room else None, own_digest()

    def default_backends(self, mode: str) -> list[str]:
        return self._executor.default_backends(mode)

    def default_precisions(self, mode: str) -> list[str]:
        return self._executor.default_precisions(mode)

    def probe(self, backend: Payload, files: Files) -> Probe:
        _install(files, self._backend_code)
        return self._executor.probe(backend.open())

    def run(self, request: RunTrial, case: ShippedCase | None) -> Outcome:
        """Without a `case`, it is a trial of the previous one."""
        return self._worker(case).run(request)

    def call(self, request: CallFunction, case: ShippedCase | None) -> Any:
        return self._worker(case).call(request)

    def close(self) -> None:
        self._executor.worker.close()
        for claim in self._claims:
            claim.release()

    def _worker(self, case: ShippedCase | None) -> Worker:
        worker = self._executor.worker
        if case:
            shutil.rmtree(self._case_code, ignore_errors=True)
            _install(case.files, self._case_code)
            worker.payload_path.write_bytes(case.pickled)
            worker.select(CasePayload(worker.payload_path, case.sources), self._settings)
        return worker

    def _claim_cores(self, count: int) -> tuple[int, ...] | None:
        """Lock that many physical cores, or give None. Ray only counts CPUs, hyperthreads too."""
        if not hasattr(os, "sched_getaffinity"):
            return ()
        folder = Path(tempfile.gettempdir()) / f"opgauge-cores-{getpass.getuser()}"
        cores: dict[int, int] = {}
        for cpu in sorted(os.sched_getaffinity(0)):
            if len(cores) < count and (core := _physical_core(cpu)) not in cores:
                with contextlib.suppress(Timeout):
                    (claim := FileLock(folder / f"{core}.lock")).acquire(timeout=0)
                    self._claims.append(claim)
                    cores[core] = cpu
        return tuple(cores.values()) if len(cores) == count else None


def _install(files: Files, folder: Path) -> None:
    """On a shared disk a module is only linked, so that it finds the data files beside it."""
    for name, (path, text) in files.items():
        original, place = Path(path), folder.joinpath(*name.split("."))
        is_package = original.name == "__init__.py"
        place = place / original.name if is_package else place.with_suffix(".py")
        shared = os.access(original, os.R_OK) and original.read_bytes() == text
        if place.exists() or (shared and is_case_module(name)):
            continue
        place.parent.mkdir(parents=True, exist_ok=True)
        if shared:
            place.symlink_to(original)
        else:
            place.write_bytes(text)
    importlib.invalidate_caches()


def _physical_core(cpu: int) -> int:
    """The number of the first hyperthread on the same core."""
    with contextlib.suppress(OSError, ValueError):
        listing = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        return int(listing.read_text().replace("-", ",").split(",")[0])
    return cpu
