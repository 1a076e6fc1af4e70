"""A function run in a background process: its progress, its result, and cancelling it."""

import pkgutil
import signal
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import astuple, dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

from toolkit.base.errors import UsageError
from toolkit.runner.processes import Ended, Process, Supervisor
from toolkit.runner.progress import Step

State = Literal["running", "cancelling", "finished", "cancelled", "refused", "died"]

_LOG_LINES = 40
# Long enough for an interrupted sweep to stop its worker.
_GRACE_S = 5.0


@dataclass(frozen=True)
class Progress:
    done: int = 0
    total: int = 0
    label: str = ""
    seconds_left: float | None = None

    @property
    def share(self) -> float:
        return self.done / (self.total or 1)


@dataclass(frozen=True)
class _End:
    state: State
    problem: str = ""
    result: Any = None


class Job:
    """Calls `function(report, *arguments)`, where `function` is named as `module:function`.

    The function passes its progress to `report(done, total, label)`, and refuses a wrong call
    with `UsageError`. Nothing that it starts outlives it, or this process.
    """

    def __init__(self, function: str, *arguments: Any) -> None:
        self.state: State = "running"
        self.progress = Progress()
        self.result: Any = None
        self.problem = ""
        """Why it was refused or how it died."""
        self.log: list[str] = []
        """The last lines that it printed, once it has ended."""
        self.interrupted = False
        self._lock = threading.Lock()
        self._paced_from: tuple[float, int] | None = None
        self._follower = threading.Thread(
            target=self._follow, args=(Supervisor(), function, arguments), daemon=True
        )
        self._follower.start()

    @property
    def active(self) -> bool:
        return self.state in ("running", "cancelling")

    def cancel(self) -> None:
        """Returns at once. The state is `cancelled` when the last process is gone."""
        with self._lock:
            if self.state == "running":
                self.state = "cancelling"

    def interrupt(self) -> None:
        """Send it Ctrl-C once, and go on waiting for its result."""
        self.interrupted = True

    def wait(self, timeout: float | None = None) -> State:
        self._follower.join(timeout)
        return self.state

    def _follow(self, supervisor: Supervisor, function: str, arguments: tuple[Any, ...]) -> None:
        process = fork(supervisor, f"{__name__}:serve")
        process.send((function, arguments))
        try:
            end = self._await_end(process)
        except Ended as ended:
            end = _End("died", _describe_exit(ended))
        supervisor.close()
        with self._lock:
            self.log, self.result = process.output[-_LOG_LINES:], end.result
            self.problem, self.state = end.problem, end.state

    def _await_end(self, process: Process) -> _End:
        signalled = False
        while self.state == "running":
            if self.interrupted and process.pid and not signalled:
                process.send_signal(signal.SIGINT)
                signalled = True
            if isinstance(message := process.receive(0.1), _End):
                return message
            if message:
                self._advance(*message)
        process.send_signal(signal.SIGINT)
        process.kill(patience=_GRACE_S)
        return _End("cancelled")

    def _advance(self, done: int, total: int, label: str) -> None:
        if (done, total, label) == astuple(self.progress)[:3]:
            return  # A new estimate alone is not worth drawing a page again.
        now, left = time.monotonic(), None
        if self._paced_from and done > self._paced_from[1]:
            since, first = self._paced_from
            left = (now - since) * (total - done) / (done - first)
        elif done:  # The first step also starts a worker, so it says little about the others.
            self._paced_from = (now, done)
        self.progress = Progress(done, total, label, left)


def fork(supervisor: Supervisor, entry: str) -> Process:
    # Streamlit puts the pages' folder on the path, where it would hide a user's modules.
    paths = [path for path in sys.path if not Path(path, "streamlit_app.py").exists()]
    return supervisor.fork(entry, paths, {"TMPDIR": str(supervisor.folder)})


def serve(channel: Connection) -> None:
    """The job's own side."""
    name, arguments = channel.recv()
    try:
        result = pkgutil.resolve_name(name)(lambda *step: channel.send(Step(*step)), *arguments)
        channel.send(_End("finished", result=result))
    except UsageError as error:
        channel.send(_End("refused", str(error)))
    except KeyboardInterrupt:
        channel.send(_End("cancelled"))
        raise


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


def _describe_exit(ended: Ended) -> str:
    if not ended.signal_name:
        return f"Its process exited with status {ended.status}."
    hint = " That usually means that memory ran out." if ended.signal_name == "SIGKILL" else ""
    return f"Its process was ended by {ended.signal_name}.{hint}"
