"""The scout: a throwaway process that loads each case file before the sweep's own does.

A file's code may segfault, exit or hang. The worker would do for that too, but what a load leaves
behind (threads, memory, a CUDA context) would then be there while other cases are timed.
"""

import contextlib
import faulthandler
import gc
import logging
import re
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch

from toolkit.base.texts import visible
from toolkit.cases.files import CaseFile
from toolkit.runner.processes import START_UP_S, Ended, Process, WorkerFailed, new_scratch

# A timeout is chosen with trials in mind, and a healthy model may take far longer to load. So a
# load is stopped for doing nothing that long, and one that computes or downloads gets much more.
_LEAST_PATIENCE_S = 60.0
_BUSY_FACTOR = 10
# The share of one core that counts as doing something. Polling a stale lock takes less.
_LEAST_ACTIVITY = 0.005
_SILENT_S = 10.0


class Scout(contextlib.ExitStack):
    """It starts for the first file, and serves until a file kills it."""

    def __init__(self, timeout: float) -> None:
        super().__init__()
        self._patience = max(timeout, _LEAST_PATIENCE_S)
        self._running: tuple[Process, Path] | None = None

    def try_loading(self, file: CaseFile) -> None:
        """Raises `WorkerFailed` if loading kills the scout or hangs.

        A file that raises passes, since the caller's own load reports that.
        """
        process, stack = self._start()
        process.send((file, stack))
        if not _has_begun(process):  # That is not the file's doing.
            self.close()
            return
        frozen = f"Loading {file.path}"
        try:
            if not (overrun := self._watch(process, file)):
                return
            process.popen.terminate()  # It writes its stack as it goes.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.popen.wait(2)
            remedy = f"fix {_place(stack, file)}, or raise the timeout"
            failed = WorkerFailed("timeout", f"{frozen} was stopped after {overrun}: {remedy}.")
        except Ended:
            remedies = "remove the exit from the file", f"fix {_place(stack, file)}"
            failed = WorkerFailed("crash", process.describe_exit(frozen, *remedies))
        self.close()
        raise failed

    def _start(self) -> tuple[Process, Path]:
        if not self._running or self._running[0].popen.poll() is not None:
            self.close()
            folder = Path(self.enter_context(new_scratch()))
            self._running = Process(folder, __name__), folder / "stack.txt"
            self.callback(self._running[0].kill)
        return self._running

    def _watch(self, process: Process, file: CaseFile) -> str:
        """Wait for the load to end. If it does not, gives the limit that it met."""
        start = active = time.monotonic()
        used, told = _cpu_seconds(process), False
        while not process.receive(time.monotonic() + 1):
            now = time.monotonic()
            if abs((total := _cpu_seconds(process)) - used) >= _LEAST_ACTIVITY * self._patience:
                active, used = now, total
            if now - active >= self._patience:
                return f"{self._patience:g} s without activity"
            if now - start >= _BUSY_FACTOR * self._patience:
                return f"{_BUSY_FACTOR * self._patience:g} s"
            if now - start >= _SILENT_S and not told:
                logging.getLogger(__name__).warning("Still loading %s.", visible(str(file.path)))
                told = True
        return ""


class Server:
    """The scout's own side. It sends one event as a load begins, and one as it ends."""

    def __init__(self, send: Callable[[str, Any], None]) -> None:
        self._send = send

    def serve(self, request: tuple[CaseFile, Path]) -> None:
        file, stack = request
        with stack.open("w") as report:
            faulthandler.enable(report, all_threads=False)
            if hasattr(faulthandler, "register"):
                faulthandler.register(signal.SIGTERM, report, chain=True)
            self._send("begun", None)
            with contextlib.suppress(BaseException):
                file()
            gc.collect()  # The sweep is about to need as much memory.
            torch.cuda.empty_cache()
        self._send("ended", None)


def _has_begun(process: Process) -> bool:
    with contextlib.suppress(Ended):
        return process.receive(time.monotonic() + START_UP_S) is not None
    return False


def _cpu_seconds(process: Process) -> float:
    """With its descendants', since a file may be waiting for a compiler."""
    total = 0.0
    with contextlib.suppress(psutil.Error):
        scout = psutil.Process(process.popen.pid)
        for member in (scout, *scout.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total += sum(member.cpu_times()[:4])
    return total


def _place(stack: Path, file: CaseFile) -> str:
    """The file's innermost line in the stack that the dying scout wrote."""
    name = str(file.path.resolve()).encode("ascii", "backslashreplace")
    with contextlib.suppress(OSError):
        if found := re.search(rb'File "%b", line (\d+)' % re.escape(name), stack.read_bytes()):
            return f"line {int(found[1])}"
    return "the file"
