"""The time and the peak memory of a single call."""

import contextlib
import ctypes
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from toolkit.base.errors import summarise

T = TypeVar("T")
Watch = Callable[[], contextlib.AbstractContextManager[Any]]
"""Makes the context that surrounds the call to measure."""

_STATUS = Path("/proc/self/status")


@dataclass(frozen=True)
class CallCost:
    milliseconds: float
    peak_memory_mb: float | None
    """None if this system cannot measure it, or if measuring failed."""
    memory_error: str = ""
    """Why measuring the memory failed."""


def measure_call(device: torch.device, run: Callable[[Watch], T]) -> tuple[T, CallCost]:
    """Return `run(watch)`, and the cost of the one call that it makes inside `with watch()`."""
    costs: list[CallCost] = []

    @contextlib.contextmanager
    def watch() -> Iterator[None]:
        _synchronize(device)
        read_peak, error = _attempt(_gpu_peak if device.type == "cuda" else _resident_peak, device)
        start = time.perf_counter()
        yield
        _synchronize(device)
        milliseconds = 1e3 * (time.perf_counter() - start)
        peak, error = _attempt(read_peak) if read_peak else (None, error)
        costs.append(CallCost(milliseconds, None if peak is None else peak / 2**20, error))

    return run(watch), costs[0]


def _attempt(probe: Callable[..., T], *args: Any) -> tuple[T | None, str]:
    """A memory probe's error must not look like an error of the call that it surrounds."""
    try:
        return probe(*args), ""
    except Exception as error:
        return None, summarise(error)


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _gpu_peak(device: torch.device) -> Callable[[], int] | None:
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    return lambda: torch.cuda.max_memory_allocated(device) - before


def _resident_peak(device: torch.device) -> Callable[[], int] | None:
    """Use Linux's high-water mark of the process, which covers every runtime's allocator."""
    try:
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # Otherwise the call reuses freed pages unseen.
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
