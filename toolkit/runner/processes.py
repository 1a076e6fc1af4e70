"""The owner's side of `supervisor.py`: start a child, talk to it, and learn how it ended."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any

from toolkit.base.errors import UsageError
from toolkit.base.home import IN_WORKER

KILL = "kill"
"""The request to a supervisor to end its child."""

_WORKER_MODULES = ("toolkit.runner.serving", "torch._dynamo")
_TAIL_BYTES = 2**16
_MOST_ECHOED_BYTES = 2**20
_PACKAGE_ROOT = str(Path(__file__).parents[2])  # A plain checkout is on no other path.


@dataclass(frozen=True)
class Fork:
    """The request to a supervisor for a child that calls `entry` with its end of a connection."""

    entry: str
    """As `module:function`."""
    import_paths: list[str]
    environment: dict[str, str]
    directory: Path


class Ended(Exception):
    """The child is dead, and so is all that it started. A signal is a negative status."""

    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.status = status

    @property
    def signal_name(self) -> str:
        """Empty if the child exited."""
        names = {number.value: number.name for number in signal.Signals}
        return names.get(-self.status, f"signal {-self.status}") if self.status < 0 else ""


class Supervisor:
    """Starts a supervisor, which imports `modules` while its owner goes on."""

    def __init__(self, modules: Sequence[str] = ()) -> None:
        if not hasattr(os, "fork"):
            raise UsageError("Workers are forked, which this system cannot do: use Linux or WSL.")
        try:
            self._scratch = tempfile.TemporaryDirectory("", "opgauge-", ignore_cleanup_errors=True)
            self.folder, self._modules = Path(self._scratch.name), modules
            """The folder is deleted when the supervisor ends."""
            self.restart()
        except OSError as error:
            raise UsageError(
                f"Cannot start a process ({error}): free some space or memory, or set TMPDIR."
            ) from error

    def restart(self) -> None:
        """Start the supervisor's process, which must not be running."""
        self.folder.mkdir(exist_ok=True)
        self.control, their_control = Pipe()
        self.output, their_output = Pipe(duplex=False)
        command = [sys.executable, "-P", "-u", "-m", "toolkit.runner.supervisor"]
        with their_control, their_output:
            self.popen = subprocess.Popen(
                [*command, str(os.getpid()), self.folder, *self._modules],
                stdin=their_control.fileno(),
                stdout=their_output.fileno(),
                stderr=subprocess.STDOUT,
                env=os.environ | {"PYTHONPATH": _joined(sys.path), "PYTHONIOENCODING": "utf-8"},
                start_new_session=True,  # Ctrl-C in a terminal must leave it to clear up.
            )

    def fork(self, entry: str, paths: Sequence[str], variables: Mapping[str, str]) -> "Process":
        """The last child must have ended. The new one gets `variables` on top of this process's."""
        joined = _joined(paths)
        environment = {**os.environ, "PYTHONPATH": joined, **variables}
        ours, theirs = Pipe()
        with theirs, contextlib.suppress(OSError):  # If it is dead, `receive` says how.
            self.control.send(Fork(entry, joined.split(os.pathsep), environment, Path.cwd()))
            send_handle(self.control, theirs.fileno(), self.popen.pid)
        return Process(self, ours)

    def close(self) -> None:
        """End it and its child. A thread that is waiting for the child gets `Ended`."""
        self.popen.terminate()
        self.popen.wait()
        self._scratch.cleanup()


class Process:
    """A supervisor's child."""

    def __init__(self, supervisor: Supervisor, channel: Connection) -> None:
        self._supervisor, self._channel = supervisor, channel
        self._tail, self._echoed = b"", 0
        self._ended: Ended | None = None
        self.pid: int | None = None
        """Known once anything has been received."""
        self.echoes = False
        """Whether the start of what it prints is copied to this process's standard error."""

    @property
    def output(self) -> list[str]:
        """The last lines that it has printed since the last `send`."""
        return self._tail.decode(errors="replace").strip().splitlines()

    def send(self, message: Any) -> None:
        self._tail = b""
        with contextlib.suppress(OSError):  # If it is dead, `receive` says how.
            self._channel.send(message)

    def receive(self, seconds: float) -> Any:
        """Its next message, or None after that long. Raises `Ended` after its last one."""
        control, output = self._supervisor.control, self._supervisor.output
        deadline = time.monotonic() + seconds
        while True:
            channels = [] if self._channel.closed else [self._channel]
            left = 0 if self._ended else max(0, deadline - time.monotonic())
            ready = wait([control, output, *channels], left)
            if output in ready:
                self._read_output()
            if control in ready and not self._ended:
                self._read_control()
            elif self._channel in ready:
                try:
                    return self._channel.recv()
                except (EOFError, OSError):
                    self._channel.close()
            elif self._ended:
                raise self._ended
            elif not left:
                return None

    def is_alive(self) -> bool:
        """For a child that has no message to send."""
        with contextlib.suppress(Ended):
            self.receive(0)
        return not self._ended and not self._channel.closed

    def send_signal(self, number: int) -> None:
        with contextlib.suppress(OSError):
            if self.pid and not self._ended:
                os.kill(self.pid, number)

    def kill(self, patience: float = 0) -> None:
        """Give it that many seconds to end by itself. Returns when all that it started is gone."""
        with contextlib.suppress(Ended):
            deadline = time.monotonic() + patience
            while (left := deadline - time.monotonic()) > 0:
                self.receive(left)
            with contextlib.suppress(OSError):
                self._supervisor.control.send(KILL)
            while True:
                self.receive(1)

    def describe_exit(self, subject: str, after_exit: str, after_signal: str) -> str:
        """A sentence on how it ended, with the remedy for that, and its last line of output."""
        ended, lines = self._ended, self.output
        assert ended
        last = f" Its last output: {lines[-1][:300]}" if lines else ""
        if not ended.signal_name:
            return f"{subject} exited with status {ended.status}: {after_exit}.{last}"
        if ended.signal_name == "SIGKILL":
            return f"{subject} got SIGKILL, most likely out of memory: shrink the case.{last}"
        return f"{subject} died of {ended.signal_name}: {after_signal}.{last}"

    def _read_output(self) -> None:
        chunk = os.read(self._supervisor.output.fileno(), _TAIL_BYTES)
        self._tail = (self._tail + chunk)[-_TAIL_BYTES:]
        if self.echoes and self._echoed < _MOST_ECHOED_BYTES:
            self._echoed += len(chunk)
            with contextlib.suppress(OSError, ValueError):  # Nobody may be reading it.
                print(chunk.decode(errors="replace"), end="", file=sys.stderr, flush=True)

    def _read_control(self) -> None:
        try:
            news = self._supervisor.control.recv()
        except (EOFError, OSError):  # The supervisor itself is gone, and may not have cleared up.
            with contextlib.suppress(OSError):
                if self.pid:
                    os.killpg(self.pid, signal.SIGKILL)
            news = Ended(self._supervisor.popen.wait())
        if isinstance(news, Ended):
            self._ended = news
        else:
            self.pid = news


_started_early: list[Supervisor] = []


def worker_supervisor() -> Supervisor:
    """One whose children have torch imported."""
    return _started_early.pop() if _started_early else Supervisor(_WORKER_MODULES)


@contextlib.contextmanager
def head_start() -> Iterator[None]:
    """Start the first worker's supervisor now, so that it imports torch while this process does."""
    if IN_WORKER not in os.environ:
        _started_early.append(worker_supervisor())
    try:
        yield
    finally:
        while _started_early:
            _started_early.pop().close()


def _joined(paths: Sequence[str]) -> str:
    return os.pathsep.join(str(Path(path).absolute()) for path in (*paths, _PACKAGE_ROOT))
