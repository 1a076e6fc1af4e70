"""Sweeps on one machine take turns, so that none times while another compiles or runs."""

from collections.abc import Callable

from filelock import FileLock, Timeout

from toolkit.base.errors import UsageError
from toolkit.base.home import cache_directory


class TimingLock:
    def __init__(self) -> None:
        folder = cache_directory()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for name in ("turn.lock", "next.lock"):
                (folder / name).touch()
        except OSError as error:
            raise UsageError(f"Cannot write to {folder} ({error}): set OPGAUGE_HOME.") from error
        self._turn, self._next = FileLock(folder / "turn.lock"), FileLock(folder / "next.lock")

    def take(self, waiting: Callable[[], None] = lambda: None) -> None:
        """`waiting` is called if that takes a while. Whoever waits goes before whoever just ran."""
        if self._turn.is_locked:
            return
        _acquire(self._next, waiting)
        try:
            _acquire(self._turn, waiting)
        finally:
            self._next.release()

    def give_up(self) -> None:
        self._turn.release(force=True)


def _acquire(lock: FileLock, waiting: Callable[[], None]) -> None:
    try:
        lock.acquire(timeout=3)
    except Timeout:
        waiting()
        lock.acquire()
