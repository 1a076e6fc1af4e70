"""A Python module run in the background: its progress, its end, and cancelling it."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Generic, Literal, TypeVar

import toolkit
from toolkit.base.errors import UsageError
from toolkit.cli.streams import WRONG_CALL

State = Literal["running", "cancelling", "finished", "cancelled", "refused", "died"]

_LOG_LINES, _LONGEST_LINE = 40, 4000
# How the command line reports progress in a log: the third step of ten starts, or a share is done.
_STEP = re.compile(r"(\d{1,9})/(\d{1,9}) ?(.*)")
_PERCENT = re.compile(r" *(100|\d\d?)% (.*)")


@dataclass(frozen=True)
class Progress:
    done: int = 0
    total: int = 0
    label: str = ""
    seconds_left: float | None = None


class Job:
    """Runs `python -m MODULE ARGUMENTS...`. Nothing that it starts outlives this process.

    As on the command line, the result goes to stdout and progress to stderr, and exit status 2
    means a wrong call, explained by the last line there.
    """

    def __init__(self, module: str, *arguments: str) -> None:
        self.state: State = "running"
        self.progress = Progress()
        self.log: deque[str] = deque(maxlen=_LOG_LINES)
        self.output = b""
        self.problem = ""
        """Why it was refused or how it died."""
        self._lock = threading.Lock()
        self._paced_from: tuple[float, int] | None = None
        self._process = _launch(module, arguments)
        self._follower = threading.Thread(target=self._follow, daemon=True)
        self._follower.start()

    @property
    def active(self) -> bool:
        return self.state in ("running", "cancelling")

    def cancel(self) -> None:
        """Returns at once. The state is `cancelled` when the last process is gone."""
        with self._lock:
            if self.state == "running":
                self.state = "cancelling"
                _pipe(self._process.stdin).close()

    def wait(self, timeout: float | None = None) -> State:
        self._follower.join(timeout)
        return self.state

    def _follow(self) -> None:
        readers = [
            threading.Thread(target=read, daemon=True)
            for read in (self._read_output, self._read_log)
        ]
        for reader in readers:
            reader.start()
        status = self._process.wait()
        if status < 0:  # The supervisor itself was killed, and could not clear up.
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
        for reader in readers:
            reader.join(timeout=30)
        with self._lock:
            _pipe(self._process.stdin).close()
            if status == 0:
                self.state = "finished"
            elif self.state == "cancelling":
                self.state = "cancelled"
            elif status == WRONG_CALL and self.log:
                self.problem, self.state = self.log[-1], "refused"
            else:
                self.problem, self.state = _obituary(status), "died"

    def _read_output(self) -> None:
        with _pipe(self._process.stdout) as stream:
            self.output = stream.read()

    def _read_log(self) -> None:
        with _pipe(self._process.stderr) as stream:
            while raw := stream.readline(_LONGEST_LINE):
                line = raw.decode(errors="replace").rstrip()
                if (step := _STEP.fullmatch(line)) and 0 < int(step[1]) <= int(step[2]):
                    self._advance(int(step[1]) - 1, int(step[2]), step[3])
                elif share := _PERCENT.fullmatch(line):
                    self.progress = Progress(int(share[1]), 100, share[2])
                elif line:
                    self.log.append(line)

    def _advance(self, done: int, total: int, label: str) -> None:
        now, left = time.monotonic(), None
        if self._paced_from and done > self._paced_from[1]:
            since, first = self._paced_from
            left = (now - since) * (total - done) / (done - first)
        elif done:  # The first step also starts a worker, so it says little about the others.
            self._paced_from = (now, done)
        self.progress = Progress(done, total, label, left)


AnyJob = TypeVar("AnyJob", bound=Job)


class Slot(Generic[AnyJob]):
    """Holds the latest job of one kind for every browser tab, and lets one run at a time."""

    def __init__(self, noun: str) -> None:
        self.job: AnyJob | None = None
        self._noun, self._lock = noun, threading.Lock()

    @property
    def busy(self) -> bool:
        return self.job is not None and self.job.active

    def start(self, make: Callable[[], AnyJob]) -> AnyJob:
        with self._lock:
            if self.busy:
                raise UsageError(f"Another {self._noun} is running: wait for it, or cancel it.")
            self.job = make()
            return self.job


def _launch(module: str, arguments: tuple[str, ...]) -> "subprocess.Popen[bytes]":
    python = [sys.executable, "-P", "-u", "-m"]
    # A plain checkout is on no path that the new process would search.
    paths = filter(None, [os.environ.get("PYTHONPATH"), str(Path(toolkit.__file__).parents[1])])
    try:
        return subprocess.Popen(
            [*python, "toolkit.jobs.supervisor", *python, module, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONIOENCODING": "utf-8"},
            # A signal to the server's whole group must leave the supervisor to clear up.
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot start a process ({error}): check what it is given.") from error


def _pipe(stream: IO[bytes] | None) -> IO[bytes]:
    assert stream is not None
    return stream


def _obituary(status: int) -> str:
    number = -status if status < 0 else status - 128
    if number not in list(signal.Signals):
        return f"Its process exited with status {status}."
    name = signal.Signals(number).name
    hint = " That usually means that memory ran out." if name == "SIGKILL" else ""
    return f"Its process was ended by {name}.{hint}"
