"""Splits large tensors into chunks, so that no temporary is as large as the tensor."""

from collections.abc import Iterator

from torch import Tensor

# On a CPU a chunk stays in the cache. On a GPU each chunk costs a wait for the device.
CPU_ENTRIES = 2**16
_ENTRIES = {"cpu": CPU_ENTRIES, "cuda": 2**23}


def chunks(first: Tensor, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Yield matching views of tensors of one shape, in the order of their entries."""
    most, tensors = _ENTRIES.get(first.device.type, _ENTRIES["cuda"]), (first, *others)
    if first.numel() <= most:
        yield tensors
    elif (rows := most // (first.numel() // len(first))) >= 1:
        for start in range(0, len(first), rows):
            yield tuple(tensor[start : start + rows] for tensor in tensors)
    else:
        for row in range(len(first)):
            yield from chunks(*(tensor[row] for tensor in tensors))
