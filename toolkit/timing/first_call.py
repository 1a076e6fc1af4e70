"""The time and the peak memory of a compiled program's first call."""

import contextlib
import ctypes
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from toolkit.base.rows import Record

_STATUS = Path("/proc/self/status")


@contextlib.contextmanager
def watch_first_call(device: torch.device, record: Record) -> Iterator[None]:
    """Fill in `first_call_ms` and `peak_memory_mb` for the call made inside."""
    on_gpu = device.type == "cuda"
    peak = _gpu_peak(device) if on_gpu else _resident_peak()
    start = time.perf_counter()
    yield
    if on_gpu:
        torch.cuda.synchronize(device)
    record["first_call_ms"] = 1e3 * (time.perf_counter() - start)
    record["peak_memory_mb"] = peak() / 2**20 if peak else None


def _gpu_peak(device: torch.device) -> Callable[[], int]:
    torch.cuda.synchronize(device)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    return lambda: torch.cuda.max_memory_allocated(device) - before


def _resident_peak() -> Callable[[], int] | None:
    """The process's own high-water mark, which sees every runtime's allocator. Linux only."""
    try:
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # Or the call would reuse freed pages unseen.
        Path("/proc/self/clear_refs").write_text("5")
        before = _memory()
    except (OSError, AttributeError):
        return None

    def peak() -> int:
        after = _memory()
        code_paged_in = after["RssFile"] - before["RssFile"]
        return max(0, after["VmHWM"] - before["VmRSS"] - code_paged_in)

    return peak if "RssFile" in before else None


def _memory() -> dict[str, int]:
    found = re.findall(r"(\w+):\s+(\d+) kB", _STATUS.read_text())
    return {name: 1024 * int(kibibytes) for name, kibibytes in found}
