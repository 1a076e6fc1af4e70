"""`python -m toolkit.jobs.supervisor COMMAND...`: run a command for as long as stdin stays open.

The kernel closes the pipe however its owner dies, so cancelling and `kill -9` take the same path.
It is a process of its own because the command may hang with the interpreter's lock held.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable

import psutil

# Long enough for an interrupted sweep to stop its worker and delete its scratch files.
_GRACE_S = 5.0
_PR_SET_CHILD_SUBREAPER = 36


def supervise(command: list[str]) -> int:
    """The command's exit status, as a shell gives it. By then all that it started is gone."""
    if sys.platform == "linux":  # Orphans become our children instead of init's.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    over = threading.Event()
    # A handler also undoes an inherited "ignore", which would make the command deaf to SIGINT.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: over.set())
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL)

    def end_after(wait: Callable[[], object]) -> None:
        wait()
        over.set()

    for wait in (child.wait, lambda: os.read(0, 1)):
        threading.Thread(target=end_after, args=(wait,), daemon=True).start()
    over.wait()
    # Where orphans cannot be adopted, this is the last chance to find them.
    family = psutil.Process().children(recursive=True)
    with contextlib.suppress(subprocess.TimeoutExpired, ValueError):
        child.send_signal(signal.SIGINT)
        child.wait(_GRACE_S)
    # The command goes first, or it would store the death of its worker as a trial's crash.
    child.kill()
    status = child.wait()
    while family := [*family, *psutil.Process().children(recursive=True)]:
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.kill()
        gone, family = psutil.wait_procs(family, timeout=_GRACE_S)
        if not gone:
            break  # What is left cannot be killed.
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(supervise(sys.argv[1:]))
