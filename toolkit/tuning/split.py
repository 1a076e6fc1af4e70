"""Splits a case's data into a part to calibrate and search on, and one to confirm the choice."""

import hashlib
import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from toolkit.cases.batch_layout import Batch, Layout
from toolkit.cases.case import Case, Origin, batches
from toolkit.cases.data import Batches, BatchRows, freeze_batches
from toolkit.model import trees
from toolkit.quantisation.samples import MOST_EXAMPLES

# With fewer batches, each is divided. Both parts then run all of them, which costs little.
_FEWEST_WHOLE_BATCHES = 8
# If the user's calibration leaves less of the held-out part unseen, that is too little to confirm.
_LEAST_LEFT = 0.25

Part = Sequence[BatchRows]


@dataclass(frozen=True)
class Split:
    search: Case
    held_out: Part = ()
    """It is empty without data, or with too little to split."""
    name: str = ""
    """That of the user's case."""
    calibrates_on_held_out: bool = False
    """Whether the user's calibration holds so much of the data that the held-out part keeps it."""

    def confirming(self, searched: Case, most_examples: float) -> Case:
        """The same model and calibration as `searched`, scored on the held-out part."""
        origin = replace(origin_of(searched), params={"tune": "confirmation"})
        name = searched.name.replace(self.search.name, f"{self.name} (confirmation)", 1)
        if not (data := batches(searched.data)) or not self.held_out:
            return replace(searched, name=name, _origin=origin)
        part = _spread(self.held_out, most_examples)
        return replace(searched, data=data.scoring(part), name=name, _origin=origin)


def split_data(case: Case, most_to_search: int) -> Split:
    """Both parts are compiled for the shapes of all the data, so they share one artifact."""
    if not (data := batches(case.data)):
        return Split(case, name=case.name)
    first, second = _halves(data)
    if not second:
        return Split(case, name=case.name)
    search = _spread(first, most_to_search)
    held_out = sorted([*second, *(set(first) - set(search))], key=lambda some: some.place)
    origin = replace(origin_of(case), params={"tune": "search"})
    searched = replace(
        case, data=data.scoring(search), name=f"{case.name} (search)", _origin=origin
    )
    if not (calibration := batches(case.calibration)):
        return Split(_calibrated(searched, data, search), held_out, case.name)
    unseen = _outside(calibration, data, held_out)
    if count(unseen) < _LEAST_LEFT * count(held_out):
        return Split(searched, held_out, case.name, calibrates_on_held_out=True)
    return Split(searched, unseen, case.name)


def origin_of(case: Case) -> Origin:
    """What a changed case keeps of its origin."""
    return Origin(distribution=case._origin.distribution, seed=case._origin.seed)


def count(part: Part) -> int:
    return sum(len(some.rows) for some in part)


def _halves(data: Batches) -> tuple[list[BatchRows], list[BatchRows]]:
    every = data.examples()
    if len(every) >= _FEWEST_WHOLE_BATCHES or not all(map(_is_divisible, data.read())):
        return _deal(every)
    singles = [(some.place, row) for some in every for row in some.rows]
    first, second = (
        [
            BatchRows(place, tuple(row for _, row in rows))
            for place, rows in itertools.groupby(half, lambda single: single[0])
        ]
        for half in _deal(singles)
    )
    return first, second


def _deal(items: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Give each half one of every two neighbours, at random: data may be sorted, or alternate.

    The first item is mostly the example input, which the search sees anyway.
    """
    draws, halves = random.Random(0), (list[Any](), list[Any]())
    for start in range(0, len(items), 2):
        order = draws.sample(halves, 2) if start else halves
        for half, item in zip(order, items[start : start + 2], strict=False):
            half.append(item)
    return halves


def _is_divisible(batch: Batch) -> bool:
    return all(len(tensor) == batch.size for tensor in batch.tensors if tensor.dim())


def _outside(calibration: Batches, data: Batches, part: Part) -> Part:
    """Leave out the examples that also calibrate: users often take those from the data."""
    seen = {digest for batch in calibration.read() for digest in _digests(batch)}
    left = []
    for some, batch in zip(part, data.read(some.place for some in part), strict=True):
        digests = _digests(batch)
        if rows := tuple(row for row in some.rows if digests[row] not in seen):
            left.append(BatchRows(some.place, rows))
    return left


def _digests(batch: Batch) -> list[bytes]:
    """One for each example, whichever batch it is in."""
    digests = [hashlib.sha256() for _ in range(batch.size)]
    for tensor in batch.tensors:
        if tensor.dim() and len(tensor) == batch.size and tensor.numel():
            flat = tensor.to_dense().clone(memory_format=torch.contiguous_format).view(torch.uint8)
            for digest, row in zip(digests, flat.view(batch.size, -1).numpy(), strict=True):
                digest.update(row.tobytes())
    return [digest.digest() for digest in digests]


def _spread(part: Part, most_examples: float) -> Part:
    """Take evenly spaced batches, with about that many examples."""
    if count(part) <= most_examples:
        return part
    taken = max(1, round(len(part) * most_examples / count(part)))
    return [part[n * len(part) // taken] for n in range(taken)]


def _calibrated(case: Case, data: Batches, search: Part) -> Case:
    """Half of the search's batches calibrate, without the first, on which `error` is measured."""
    chosen = _spread(search[1::2] or search, MOST_EXAMPLES)
    layout = Layout(case.model, case.args, case.kwargs)
    frozen = freeze_batches(_calls(case, data, chosen), layout, "calibration")
    sizes = [len(some.rows) for some in chosen]  # A row must not count the repeats as examples.
    return replace(case, calibration=replace(frozen, sizes=sizes))


def _calls(case: Case, data: Batches, part: Part) -> Iterator[dict[str, Any]]:
    spec = trees.flatten((case.args, case.kwargs))[1]
    for some, batch in zip(part, data.read(some.place for some in part), strict=True):
        tensors = batch.tensors
        if len(some.rows) < batch.size:  # Repeats keep the shape, which the model may insist on.
            rows = list(itertools.islice(itertools.cycle(some.rows), batch.size))
            tensors = [tensor[rows] if tensor.dim() else tensor for tensor in tensors]
        yield trees.named_arguments(case.model, *trees.unflatten(spec, tensors))
