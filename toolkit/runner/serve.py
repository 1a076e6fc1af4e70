"""The inside of a worker or a scout: `python -m toolkit.runner.serve SCRATCH ROLE`.

It reads pickled requests from stdin and writes pickled events to stdout. It is started afresh
rather than by `multiprocessing`, which would rerun an unguarded script or fork OpenMP's threads.
"""

import contextlib
import gc
import importlib
import os
import pickle
import select
import shutil
import signal
import sys
from pathlib import Path
from typing import Any, BinaryIO

import psutil

from toolkit.base.home import IN_WORKER
from toolkit.runner.processes import kill_marked


def main(scratch: str, role: str) -> None:
    _die_with_parent(Path(scratch))
    with contextlib.suppress(OSError):  # Linux's out-of-memory killer then spares the sweep.
        Path("/proc/self/oom_score_adj").write_text("1000")
    requests, events = _take_pipes()

    def send(kind: str, value: Any) -> None:
        events.write(pickle.dumps((kind, value)))
        events.flush()

    gc.disable()  # Importing torch makes little garbage, and looking for it takes a second.
    server = importlib.import_module(role).Server(send)
    gc.freeze()  # Or every collection would walk the million objects that torch imports.
    gc.enable()
    while True:
        try:
            request = pickle.load(requests)
        except EOFError:
            return
        server.serve(request)


def _die_with_parent(scratch: Path) -> None:
    """Fork a watcher that kills this process and all its descendants when the sweep is gone.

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
        kill_marked(os.environ[IN_WORKER])
        shutil.rmtree(scratch, ignore_errors=True)
    finally:
        os.killpg(0, signal.SIGKILL)


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _take_pipes() -> tuple[BinaryIO, BinaryIO]:
    """Keep the pipes to ourselves, so that a model's `print` or `input` cannot corrupt them."""
    requests, events = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return requests, events


if __name__ == "__main__":
    main(*sys.argv[1:])
