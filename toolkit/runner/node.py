"""A lane as it lives on a cluster's node: a worker with cores or a GPU of its own."""

import contextlib
import getpass
import importlib
import os
import sys
import tempfile
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from toolkit.backends.contract import Probe
from toolkit.base.rows import Outcome
from toolkit.base.settings import Settings
from toolkit.cases.files import is_case_module
from toolkit.cases.sources import own_digest
from toolkit.runner.executors import LocalExecutor, Site
from toolkit.runner.requests import Parcel, RunTrial

Files = dict[str, tuple[str, bytes]]
"""The path and the text of each of the user's modules, on the machine that started the sweep."""


class Node:
    def __init__(self, on_gpu: bool, settings: Settings, timeout: float) -> None:
        # The cluster shows a lane its own GPU and no other.
        self._lane = LocalExecutor(torch.device("cuda:0" if on_gpu else "cpu"), settings, timeout)
        self._code = self._lane.worker.folder / "code"
        sys.path.insert(0, str(self._code))
        self._claims: list[FileLock] = []
        self._has_room = on_gpu or self._claim_cores(settings.threads)

    def arrive(self) -> tuple[Site | None, str]:
        """Where it is, or None if no core is left for it; and which opgauge it runs."""
        if self._has_room:
            self._lane.worker.start()
        return self._lane.site if self._has_room else None, own_digest()

    def default_backends(self, mode: str) -> list[str]:
        return self._lane.default_backends(mode)

    def default_precisions(self, mode: str) -> list[str]:
        return self._lane.default_precisions(mode)

    def probe(self, backend: Parcel, files: Files) -> Probe:
        self._install(files)
        return self._lane.probe(backend.open())

    def run(self, task: RunTrial, is_eager: bool, frozen: bytes | None, files: Files) -> Outcome:
        """Without `subject`, the trial is of the last one's."""
        self._install(files)
        if frozen is not None:
            self._lane.worker.offer(lambda file: file.write(frozen))
        return self._lane.worker.run(task, is_eager)

    def close(self) -> None:
        self._lane.close()
        for claim in self._claims:
            claim.release()

    def _claim_cores(self, count: int) -> bool:
        """Ray only counts CPUs, hyperthreads included. A lock on each core makes it ours."""
        if not hasattr(os, "sched_getaffinity"):
            return True
        folder = Path(tempfile.gettempdir()) / f"opgauge-cores-{getpass.getuser()}"
        cores: dict[int, int] = {}
        for cpu in sorted(os.sched_getaffinity(0)):
            if len(cores) < count and (core := _physical_core(cpu)) not in cores:
                with contextlib.suppress(Timeout):
                    (claim := FileLock(folder / f"{core}.lock")).acquire(timeout=0)
                    self._claims.append(claim)
                    cores[core] = cpu
        self._lane.worker.cores = tuple(cores.values())
        return len(cores) == count

    def _install(self, files: Files) -> None:
        """On a shared disk a module keeps its place, and with it the data files beside it."""
        for name, (path, text) in files.items():
            original, place = Path(path), self._code.joinpath(*name.split("."))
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
    """Named by the first of its hyperthreads."""
    with contextlib.suppress(OSError, ValueError):
        listing = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        return int(listing.read_text().replace("-", ",").split(",")[0])
    return cpu
