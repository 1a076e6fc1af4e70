"""Whether a process can be trusted with another trial."""

import re

import torch

_OUT_OF_MEMORY = re.compile(
    r"can't allocate memory|not enough memory|out of memory|bad_alloc|failed to allocate", re.I
)


def is_sound(device: torch.device) -> bool:
    """After a device-side assert or an illegal address, every later CUDA call fails.

    After a failed graph capture, only those that draw random numbers do.
    """
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return bool(torch.rand(1, device=device).add(1).item() >= 1)
    except Exception:
        return False


def is_out_of_memory(error: BaseException) -> bool:
    """Each allocator has an exception of its own, and backends wrap them."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(str(error)):
        return True
    return error.__cause__ is not None and is_out_of_memory(error.__cause__)
