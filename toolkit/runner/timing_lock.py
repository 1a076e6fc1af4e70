"""Sweeps on one machine take turns, so that none times while another compiles or runs."""

from collections.abc import Callable

from filelock import FileLock, Timeout

from toolkit.backends.cache import is_read_only, writable_substitute
from toolkit.base.errors import UsageError
from toolkit.base.home import cache_directory


class TimingLock:
    """A fair lock: a sweep that is waiting goes before the one that has just released it."""

    def __init__(self) -> None:
        folder = cache_directory()
        try:
            folder = writable_substitute(folder) if is_read_only(folder) else folder
            folder.mkdir(parents=True, exist_ok=True)
            for name in ("turn.lock", "next.lock"):
                (folder / name).touch()
        except OSError as error:
            raise UsageError(f"Cannot write to {folder} ({error}): set OPGAUGE_HOME.") from error
        self._lock, self._queue = FileLock(folder / "turn.lock"), FileLock(folder / "next.lock")

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()

    def acquire(self, on_wait: Callable[[], None] = lambda: None) -> None:
        """`on_wait` is called if this takes more than a few seconds."""
        if self._lock.is_locked:
            return
        _acquire(self._queue, on_wait)
        try:
            _acquire(self._lock, on_wait)
        finally:
            self._queue.release()

    def release(self) -> None:
        self._lock.release(force=True)


def _acquire(lock: FileLock, on_wait: Callable[[], None]) -> None:
    try:
        lock.acquire(timeout=3)
    except Timeout:
        on_wait()
        lock.acquire()
