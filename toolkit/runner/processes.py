"""Starting a worker process, and making sure that nothing which it started outlives the sweep."""

import contextlib
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

import psutil

from toolkit.errors import UsageError

IN_WORKER = "_OPGAUGE_WORKER"
"""Set in a worker's environment, and so in its descendants', to a mark of its own."""


class Process:
    """`python -m toolkit.runner.serve`. Modules in `scratch/code` come first in its imports."""

    def __init__(self, scratch: Path) -> None:
        self.log, self._mark = scratch / "worker.log", uuid.uuid4().hex
        self._surroundings = _surroundings()
        try:
            self.popen = self._launch(scratch)
        except OSError as error:
            raise UsageError(
                f"Cannot start a worker in {scratch} ({error}): free some space or memory, or set "
                "TMPDIR."
            ) from error

    def is_outdated(self) -> bool:
        """Whether this process's working directory or environment has changed since it started."""
        return self._surroundings != _surroundings()

    def _launch(self, scratch: Path) -> "subprocess.Popen[bytes]":
        (scratch / "code").mkdir(exist_ok=True)
        paths = [str(scratch / "code"), *import_paths(), str(Path(__file__).parents[2])]
        with self.log.open("ab") as output:
            return subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "toolkit.runner.serve", str(scratch)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(paths), IN_WORKER: self._mark},
                start_new_session=True,
            )

    def kill(self) -> None:
        if hasattr(os, "killpg"):
            with contextlib.suppress(OSError):
                os.killpg(self.popen.pid, signal.SIGKILL)
        self.popen.kill()
        _kill_marked(self._mark)
        self.popen.wait()
        with contextlib.suppress(OSError):
            assert self.popen.stdin
            self.popen.stdin.close()


Scratch = tempfile.TemporaryDirectory[str]
_started_early: list[tuple[Scratch, Process]] = []


def import_paths() -> list[str]:
    return [str(Path(path).absolute()) for path in sys.path]


@contextlib.contextmanager
def head_start(wanted: bool = True) -> Iterator[None]:
    """Start the first worker now, so that it imports torch while this process does."""
    if wanted and IN_WORKER not in os.environ:
        scratch = _new_scratch()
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
    return _started_early.pop() if _started_early else (_new_scratch(), None)


def _new_scratch() -> Scratch:
    try:
        return tempfile.TemporaryDirectory(prefix="opgauge-", ignore_cleanup_errors=True)
    except OSError as error:
        raise UsageError(f"Cannot make a temporary folder ({error}): set TMPDIR.") from error


def die_with_parent(scratch: Path) -> None:
    """Fork a watcher that kills the worker and all its descendants when the sweep is gone.

    A thread would not do: a kernel that hangs may hold the interpreter's lock.
    """
    sweep = psutil.Process().parent()
    if not hasattr(os, "fork") or os.fork():
        return
    try:
        os.close(1)
        watcher = select.poll()
        watcher.register(0, select.POLLHUP)
        # A process that the sweep forked would hold the pipe open, so look at the sweep too.
        while not watcher.poll(500) and sweep and _is_alive(sweep):
            pass
        _kill_marked(os.environ[IN_WORKER])
        shutil.rmtree(scratch, ignore_errors=True)
    finally:
        os.killpg(0, signal.SIGKILL)


def go_first_when_memory_runs_out() -> None:
    """Have Linux's out-of-memory killer take this process rather than the sweep."""
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _surroundings() -> tuple[str, dict[str, str]]:
    """Without the variables that torch and the backends set in any process that imports them."""
    variables = {
        name: value
        for name, value in os.environ.items()
        if name != "ORT_DISABLE_TELEMETRY" and not Path(value).name.startswith("torchinductor_")
    }
    return str(Path.cwd()), variables


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _kill_marked(mark: str) -> None:
    """A daemon leaves its process group and its parent, but keeps its environment."""
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if pid != os.getpid() and process.environ().get(IN_WORKER) == mark:
                process.kill()
