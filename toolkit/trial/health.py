"""Tells a fault of the machine or the process from a fault of the model."""

import re

import torch

from toolkit.base.errors import is_disk_full

_OUT_OF_MEMORY = re.compile(
    r"can't allocate memory|not enough memory|out of memory|bad_alloc|failed to allocate", re.I
)


def is_sound(device: torch.device) -> bool:
    """Whether this process can still run a trial on the device.

    After a device-side assert or an illegal address, every later CUDA call fails. After a failed
    graph capture, only calls that draw random numbers fail.
    """
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return bool(torch.rand(1, device=device).add(1).item() >= 1)
    except Exception:
        return False


def is_machine_fault(error: BaseException, device: torch.device) -> bool:
    """Whether the error might not recur in a new process with more memory or disk space."""
    return not is_sound(device) or is_out_of_memory(error) or is_disk_full(error)


def is_out_of_memory(error: BaseException) -> bool:
    """Search the text and the causes: each allocator has its own type, and backends wrap it."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(str(error)):
        return True
    return error.__cause__ is not None and is_out_of_memory(error.__cause__)
