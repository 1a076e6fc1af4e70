"""`python -m toolkit.runner.supervisor OWNER SCRATCH MODULE...`: forks children, and ends them.

It imports the modules once and runs nothing of them, so a fork is both quick and safe: a fork
after OpenMP has run hangs. It has one child at a time. When that child ends, or the owner does,
it kills every process that the child started. A thread of the child could not do that, since a
kernel that hangs may hold the interpreter's lock.

`multiprocessing` is no substitute, because it reruns a script that has no `__main__` guard.
"""

import contextlib
import ctypes
import gc
import importlib
import os
import pkgutil
import shutil
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import NoReturn

import psutil

from toolkit.runner.processes import KILL, Ended, Fork

_POLL_S = 0.1
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def main(owner: str, scratch: str, *modules: str) -> None:
    control = Connection(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # A daemon's parent is then this process, and not init.
    try:
        _import_for_forking(modules)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        with contextlib.suppress(EOFError, ConnectionError):
            _serve(control, int(owner))
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _kill_descendants()
        shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)  # Unloading torch would take a second.


def _import_for_forking(modules: tuple[str, ...]) -> None:
    # Otherwise an import that asks for GPUs would start CUDA, which no fork could then use.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    gc.disable()  # Importing torch makes little garbage, and looking for it takes a second.
    for module in modules:
        importlib.import_module(module)
    gc.freeze()  # Or every collection would walk the million objects that torch imports.
    gc.enable()


def _serve(control: Connection, owner: int) -> None:
    child = None
    # A process that the owner forked would hold the pipe open, so the owner is watched too.
    while os.getppid() == owner:
        request = control.recv() if control.poll(_POLL_S) else None
        if isinstance(request, Fork):
            channel = Connection(recv_handle(control))
            if not (child := os.fork()):
                control.close()
                _run_child(request, channel)
            channel.close()
            control.send(child)
        elif child and (status := _exit_status(child, kill=request == KILL)) is not None:
            with contextlib.suppress(OSError):  # Only on Linux are its orphans our descendants.
                os.killpg(child, signal.SIGKILL)
            _kill_descendants()
            control.send(Ended(status))
            child = None


def _run_child(request: Fork, channel: Connection) -> NoReturn:
    try:
        os.setsid()
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # It may have been ignored.
        os.set_inheritable(channel.fileno(), False)
        os.chdir(request.directory)
        os.environ.clear()
        os.environ.update(request.environment)
        sys.path[:], sys.argv[1:] = request.import_paths, []
        pkgutil.resolve_name(request.entry)(channel)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _exit_status(child: int, kill: bool) -> int | None:
    """Collect the processes that have ended, and give the child's status if it is among them."""
    if kill:
        os.kill(child, signal.SIGKILL)
    while (ended := os.waitpid(-1, 0 if kill else os.WNOHANG))[0]:
        if ended[0] == child:
            return os.waitstatus_to_exitcode(ended[1])
    return None


def _kill_descendants() -> None:
    """Parents go first, or a sweep would store the death of its worker as a trial's crash."""
    while family := psutil.Process().children(recursive=True):
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.kill()
        if not psutil.wait_procs(family, timeout=5)[0]:
            return  # What is left cannot be killed.


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
