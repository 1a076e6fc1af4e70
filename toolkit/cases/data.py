"""A case's data: one pass over the user's batches, frozen on disk."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from toolkit.base.errors import UsageError, summarise
from toolkit.base.spool import Spool
from toolkit.cases.batch_layout import Batch, Layout
from toolkit.model.fingerprint import fingerprint, short_hash
from toolkit.model.shapes import Shape, ShapeRange

Shapes = tuple[Shape, ...]

METRICS = ("accuracy", "dice", "agreement", "cosine")
NEEDING_TARGETS = ("accuracy", "dice")

# A loader that has not ended by now repeats for ever, as training loaders often do.
_MOST_BATCHES = 200_000


@dataclass(frozen=True)
class BatchRows:
    """Some rows of the batch at one place."""

    place: int
    rows: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Batches:
    """Iterating gives the batches again, in the order of the one pass that was made."""

    spool: Spool = field(repr=False)
    shapes: list[Shapes] = field(repr=False)
    """Those of each batch's tensors."""
    sizes: list[int] = field(repr=False)
    """The number of examples in each batch."""
    has_targets: bool
    digest: str
    signature: Any = field(repr=False)
    """Of the `Layout` that read them."""
    part: tuple[BatchRows, ...] = field(default=(), repr=False, kw_only=True)
    """If there are any, only these are scored. A model is still compiled for every batch."""

    def __len__(self) -> int:
        return len(self.sizes)

    def __iter__(self) -> Iterator[Any]:
        for batch in self.read():
            yield (batch.inputs, batch.target) if self.has_targets else batch.inputs

    def __deepcopy__(self, memo: Any) -> "Batches":
        return self

    def read(self, places: Iterable[int] | None = None) -> Iterator[Batch]:
        return (self.spool[place] for place in (range(len(self)) if places is None else places))

    def examples(self) -> tuple[BatchRows, ...]:
        """Those that are scored."""
        return self.part or tuple(BatchRows(n, tuple(range(s))) for n, s in enumerate(self.sizes))

    def scoring(self, part: Sequence[BatchRows]) -> "Batches":
        digest = short_hash(self.digest, [(some.place, some.rows) for some in part])
        return replace(self, part=tuple(part), digest=digest)


def freeze_batches(source: Any, layout: Layout, name: str) -> Batches:
    """Go through `source` once. `name` is the argument that it came as."""
    if isinstance(source, Batches) and source.signature == layout.signature:
        return source
    spool, shapes, sizes, targets, digest = Spool(), [], [], set(), ""
    for number, given in enumerate(one_pass(source, name), start=1):
        batch = layout.read(given, f"Batch {number} of {name}")
        if not batch.size:
            continue
        targets.add(batch.target is not None)
        if len(targets) > 1:
            raise UsageError(
                f"Of the first {number} batches of {name}, only some have a target: give one to "
                "all or to none."
            )
        spool.append(batch)
        shapes.append(shapes_of(batch.tensors))
        sizes.append(batch.size)
        digest = short_hash(digest, fingerprint((batch.tensors, batch.target)))
    if not sizes:
        raise UsageError(f"Every batch of {name} is empty: pass at least one example.")
    frozen = Batches(spool, shapes, sizes, True in targets, digest, layout.signature)
    return frozen.scoring(source.part) if isinstance(source, Batches) and source.part else frozen


def shapes_of(tensors: Iterable[Tensor]) -> Shapes:
    return tuple(tuple(tensor.shape) for tensor in tensors)


def ranges_around(
    given: Sequence[Tensor], shapes: Iterable[Shapes]
) -> tuple[ShapeRange | None, ...]:
    """The range of each input that holds all of these shapes, or nothing if none varies."""
    own, distinct = shapes_of(given), set(shapes)
    ranges = []
    for shape, *others in zip(own, *distinct, strict=True):
        axes = list(zip(shape, *others, strict=True))
        low, high = tuple(map(min, axes)), tuple(map(max, axes))
        ranges.append(ShapeRange(low, shape, high) if low != high and 0 not in low else None)
    return tuple(ranges) if any(ranges) else ()


def one_pass(source: Any, name: str) -> Iterator[Any]:
    is_single = isinstance(source, Tensor | Mapping | str | bytes | os.PathLike)
    if is_single or not (isinstance(source, Iterable) or hasattr(source, "__getitem__")):
        raise UsageError(
            f"{name} must be an iterable of batches, not a {type(source).__name__}: pass a "
            "DataLoader, or a list such as [batch]."
        )
    count = 0
    try:
        with torch.random.fork_rng(devices=[]):  # Even a loader in order draws a seed.
            for batch in itertools.islice(source, _MOST_BATCHES):
                count += 1
                yield batch
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"Reading {name} failed ({summarise(error)}): fix the loader.") from error
    if count == _MOST_BATCHES:
        raise UsageError(
            f"{name} has {_MOST_BATCHES:,} batches or more, so it may never end: pass some of "
            "them, as itertools.islice(loader, 100) does."
        )
    if not count:
        spent = isinstance(source, Iterator)
        cause = "an iterator is spent after one pass" if spent else "check its path and drop_last"
        raise UsageError(f"{name} is empty ({cause}): pass at least one batch.")
