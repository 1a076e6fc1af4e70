"""The locks that calls take, and what becomes of them when the process forks.

A child has only the thread that forked, so a lock that another thread held would never be released.
"""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Iterator

from toolkit.base.errors import UsageError

# A fork waits for a first call to end, and longer for a compiler, whose state a child cannot
# mend. It cannot wait for ever, since the other thread may be waiting for the one that forks.
_WAIT_FOR_CALL_S = 10.0
_WAIT_FOR_COMPILER_S = 120.0
# It waits for later calls too, since Dynamo checks its guards under a lock that we cannot renew.
_WAIT_FOR_LATER_CALLS_S = 1.0


class Lock:
    """Use it as `with lock.current:`. A forked child gets a new, unlocked one."""

    def __init__(self) -> None:
        self.current = threading.RLock()
        _locks.add(self)


class _Thread(threading.local):
    held_for_fork: contextlib.ExitStack


_locks: weakref.WeakSet[Lock] = weakref.WeakSet()
_this_thread = _Thread()
_compiling: list[int] = []
"""The threads that are inside a compiler. In a child, that may be one which no longer exists."""

process_lock = Lock()
"""Held while torch's process-wide state is in use: by compilers, and for the TF32 flags."""


@contextlib.contextmanager
def inside_compiler() -> Iterator[None]:
    """The caller holds `process_lock`, so any other thread on the list was lost in a fork."""
    if set(_compiling) - {threading.get_ident()}:
        raise UsageError(
            "This process was forked while another thread was compiling, so it cannot compile: "
            "call the model once before forking, or start processes with the spawn method."
        )
    _compiling.append(threading.get_ident())
    try:
        yield
    finally:
        _compiling.pop()


def _before_fork() -> None:
    held = _this_thread.held_for_fork = contextlib.ExitStack()

    def hold(lock: Lock | None, seconds: float) -> bool:
        if lock and lock.current.acquire(timeout=max(0, seconds)):
            held.callback(lock.current.release)
            return True
        return False

    if not hold(process_lock, _WAIT_FOR_CALL_S) and _compiling:
        hold(process_lock, _WAIT_FOR_COMPILER_S)
    deadline = time.monotonic() + _WAIT_FOR_LATER_CALLS_S
    for reference in _locks.data.copy():  # type: ignore[attr-defined]  # Threads may add to it.
        hold(reference(), deadline - time.monotonic())


def _after_fork_in_parent() -> None:
    _this_thread.held_for_fork.close()


def _after_fork_in_child() -> None:
    # A new thread can get a lost one's identifier.
    _compiling[:] = [ident if ident == threading.get_ident() else -1 for ident in _compiling]
    for lock in _locks:
        lock.current = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )
