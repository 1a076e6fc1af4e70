"""Splits a case's data into a part to calibrate and search on, and one to confirm the choice."""

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from toolkit.cases.case import Case, Origin, batches
from toolkit.cases.data import Batches, BatchRows
from toolkit.model import trees
from toolkit.quantisation.samples import MOST_EXAMPLES

# With fewer batches, each is divided. Both parts then run all of them, which costs little.
_FEWEST_WHOLE_BATCHES = 8

Part = Sequence[BatchRows]


@dataclass(frozen=True)
class Split:
    search: Case
    held_out: Part = ()
    """It is empty without data, or with too little to split."""
    name: str = ""
    """That of the user's case."""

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
    return Split(
        searched if case.calibration else _calibrated(searched, search), held_out, case.name
    )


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


def _is_divisible(batch: Any) -> bool:
    return all(len(tensor) == batch.size for tensor in batch.tensors if tensor.dim())


def _spread(part: Part, most_examples: float) -> Part:
    """Take evenly spaced batches, with about that many examples."""
    if count(part) <= most_examples:
        return part
    taken = max(1, round(len(part) * most_examples / count(part)))
    return [part[n * len(part) // taken] for n in range(taken)]


def _calibrated(case: Case, search: Part) -> Case:
    """Half of the search's batches calibrate, without the first, on which `error` is measured."""
    chosen = _spread(search[1::2] or search, MOST_EXAMPLES)
    case = replace(case, calibration=list(_calls(case, chosen)))
    sizes = [len(some.rows) for some in chosen]
    return replace(case, calibration=replace(batches(case.calibration), sizes=sizes))  # type: ignore[type-var]


def _calls(case: Case, part: Part) -> Iterator[dict[str, Any]]:
    data, spec = batches(case.data), trees.flatten((case.args, case.kwargs))[1]
    assert data
    for some, batch in zip(part, data.read(some.place for some in part), strict=True):
        tensors = batch.tensors
        if len(some.rows) < batch.size:  # Repeats keep the shape, which the model may insist on.
            rows = list(itertools.islice(itertools.cycle(some.rows), batch.size))
            tensors = [tensor[rows] if tensor.dim() else tensor for tensor in tensors]
        yield trees.named_arguments(case.model, *trees.unflatten(spec, tensors))
