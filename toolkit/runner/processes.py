"""A process that works for the sweep: starting it, talking to it, and leaving none of it behind."""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import psutil

from toolkit.base.errors import UsageError
from toolkit.base.home import IN_WORKER

START_UP_S = 600.0
"""For starting Python and a backend's first compile, which are on no trial's clock."""

Event = tuple[str, Any]
Scratch = tempfile.TemporaryDirectory[str]


class WorkerFailed(Exception):
    """The user's code raised in a worker, killed it or hung it. `status` is as in a row."""

    def __init__(self, status: str, message: str) -> None:
        super().__init__(message)
        self.status, self.message = status, message


class Ended(Exception):
    """The process is dead, and all that it sent has been received."""


class Process:
    """`python -m toolkit.runner.serve`, whose requests go to the `Server` of the module `role`.

    Modules in `scratch/code` come first in its imports.
    """

    def __init__(self, scratch: Path, role: str = "toolkit.runner.requests") -> None:
        self._log, self._log_start = scratch / "worker.log", 0
        self._mark, self._surroundings = uuid.uuid4().hex, _surroundings()
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        try:
            self.popen = self._launch(scratch, role)
        except OSError as error:
            raise UsageError(
                f"Cannot start a worker in {scratch} ({error}): free some space or memory, or set "
                "TMPDIR."
            ) from error
        reading = self.popen.stdout, self._events
        threading.Thread(target=_forward, args=reading, daemon=True).start()

    def send(self, request: Any) -> None:
        self._log_start = self._log.stat().st_size
        # If it dies, its watcher keeps the pipe open, and a long write would never end.
        writing = self.popen.stdin, pickle.dumps(request)
        threading.Thread(target=_write, args=writing, daemon=True).start()

    def receive(self, deadline: float) -> Event | None:
        """The next event, unless `time.monotonic()` passes the deadline first."""
        while time.monotonic() < deadline:
            try:
                return self._events.get(timeout=0.1)
            except queue.Empty:
                if self.popen.poll() is not None:
                    raise Ended from None
        return None

    def describe_exit(self, frozen: str, after_exit: str, after_signal: str) -> str:
        """How it ended, with the remedy for that, and its last line since the last request."""
        code, lines = self.popen.returncode, []
        with contextlib.suppress(OSError), self._log.open("rb") as log:
            log.seek(max(self._log_start, self._log.stat().st_size - 2000))
            lines = log.read().decode(errors="replace").strip().splitlines()
        last = f" Its last output: {lines[-1][:300]}" if lines else ""
        if code >= 0:
            return f"{frozen} exited with status {code}: {after_exit}.{last}"
        name = signal.Signals(-code).name if -code in list(signal.Signals) else f"signal {-code}"
        if name == "SIGKILL":
            return f"{frozen} got SIGKILL, most likely out of memory: shrink the case.{last}"
        return f"{frozen} died of {name}: {after_signal}.{last}"

    def is_outdated(self) -> bool:
        """Whether this process's working directory or environment has changed since it started."""
        return self._surroundings != _surroundings()

    def kill(self) -> None:
        if hasattr(os, "killpg"):
            with contextlib.suppress(OSError):
                os.killpg(self.popen.pid, signal.SIGKILL)
        self.popen.kill()
        kill_marked(self._mark)
        self.popen.wait()
        with contextlib.suppress(OSError):
            assert self.popen.stdin
            self.popen.stdin.close()

    def _launch(self, scratch: Path, role: str) -> "subprocess.Popen[bytes]":
        (scratch / "code").mkdir(exist_ok=True)
        paths = [str(scratch / "code"), *import_paths(), str(Path(__file__).parents[2])]
        with self._log.open("ab") as output:
            return subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "toolkit.runner.serve", str(scratch), role],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(paths), IN_WORKER: self._mark},
                start_new_session=True,
            )


_started_early: list[tuple[Scratch, Process]] = []


def import_paths() -> list[str]:
    return [str(Path(path).absolute()) for path in sys.path]


@contextlib.contextmanager
def head_start(wanted: bool = True) -> Iterator[None]:
    """Start the first worker now, so that it imports torch while this process does."""
    if wanted and IN_WORKER not in os.environ:
        scratch = new_scratch()
        _started_early.append((scratch, Process(Path(scratch.name))))
    try:
        yield
    finally:
        while _started_early:
            scratch, process = _started_early.pop()
            process.kill()
            scratch.cleanup()


def next_scratch() -> tuple[Scratch, Process | None]:
    """A folder for a worker, with its process if that had a head start."""
    return _started_early.pop() if _started_early else (new_scratch(), None)


def new_scratch() -> Scratch:
    try:
        return tempfile.TemporaryDirectory(prefix="opgauge-", ignore_cleanup_errors=True)
    except OSError as error:
        raise UsageError(f"Cannot make a temporary folder ({error}): set TMPDIR.") from error


def kill_marked(mark: str) -> None:
    """A daemon leaves its process group and its parent, but keeps its environment."""
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if pid != os.getpid() and process.environ().get(IN_WORKER) == mark:
                process.kill()


def _surroundings() -> tuple[str, dict[str, str]]:
    """Without the variables that torch and the backends set in any process that imports them."""
    variables = {
        name: value
        for name, value in os.environ.items()
        if name != "ORT_DISABLE_TELEMETRY" and not Path(value).name.startswith("torchinductor_")
    }
    return str(Path.cwd()), variables


def _write(pipe: IO[bytes], data: bytes) -> None:
    with contextlib.suppress(OSError, ValueError):  # It died; its exit status says how.
        pipe.write(data)
        pipe.flush()


def _forward(pipe: IO[bytes], events: "queue.SimpleQueue[Event]") -> None:
    with pipe, contextlib.suppress(EOFError, pickle.UnpicklingError, OSError):
        while True:
            events.put(pickle.load(pipe))
