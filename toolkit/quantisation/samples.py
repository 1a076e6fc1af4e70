"""Chooses the inputs that calibrate a model."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor

from toolkit.cases.data import Batches, Shapes, shapes_of

# Ranges hardly move after this many examples, and each costs a forward pass.
MOST_EXAMPLES = 512


@dataclass(frozen=True)
class Samples:
    read: Callable[[], Iterable[list[Tensor]]]
    shapes: Collection[Shapes]
    description: str


def choose_samples(
    calibration: Batches | None, data: Batches | None, given: list[Tensor]
) -> Samples:
    """The calibration batches, or else at most a quarter of the data, or else the given inputs."""
    if calibration:
        return _batches(calibration, range(len(calibration)), "calibration")
    if data and (room := min(sum(data.sizes) // 4, MOST_EXAMPLES)):
        # They are spread over the data, which may be sorted by class.
        count = room // max(data.sizes)
        if places := [(2 * n + 1) * len(data) // (2 * count) for n in range(count)]:
            return _batches(data, places, "data")
        if samples := _part_of_a_batch(data, room):
            return samples
    return Samples(lambda: [given], [shapes_of(given)], "the given inputs")


def _batches(source: Batches, places: Sequence[int], name: str) -> Samples:
    return Samples(
        lambda: (batch.tensors for batch in source.read(places)),
        {source.shapes[place] for place in places},
        _describe(sum(source.sizes[place] for place in places), name),
    )


def _part_of_a_batch(data: Batches, count: int) -> Samples | None:
    (batch,) = data.read([data.sizes.index(max(data.sizes))])
    if any(tensor.dim() and len(tensor) != batch.size for tensor in batch.tensors):
        return None
    rows = [n * batch.size // count for n in range(count)]
    # Repeating them keeps the batch's shape, which may be the only one that the model takes.
    filled = [rows[n % count] for n in range(batch.size)]
    tensors = [tensor[filled] if tensor.dim() else tensor for tensor in batch.tensors]
    return Samples(lambda: [tensors], [shapes_of(tensors)], _describe(count, "data"))


def _describe(count: int, name: str) -> str:
    return f"{count} example{'s' * (count != 1)} of {name}"
