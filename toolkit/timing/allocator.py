"""Keeps page faults out of timings.

glibc maps each large tensor afresh unless earlier work left a hole in its heap. Which of the two
happens is chance, and changes the time of a 3-D U-Net by 1.4 times.
"""

import contextlib
import ctypes
import resource
from collections.abc import Iterator

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_KEEPING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}
# Setting any option stops glibc from adapting its thresholds. These are where that would end.
_USUAL = {_MMAP_MAX: 2**16, _MMAP_THRESHOLD: 32 * 2**20, _TRIM_THRESHOLD: 64 * 2**20}

PAGE_FAULT_S = 3e-6
"""About what one costs in a virtual machine."""


@contextlib.contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Reuse freed memory inside the block, as jemalloc and the runtimes' own arenas do."""
    _configure(_KEEPING)
    try:
        yield
    finally:
        _configure(_USUAL)


def page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def _configure(options: dict[int, int]) -> None:
    with contextlib.suppress(OSError, AttributeError):  # The system has another C library.
        for option, value in options.items():
            ctypes.CDLL("libc.so.6").mallopt(option, value)
