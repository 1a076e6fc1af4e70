"""Which shapes the next artifact should serve."""

from collections.abc import Sequence

from toolkit.model.shapes import Shape, ShapeRange

Ranges = tuple[ShapeRange | None, ...]

_ANY_SIZE = 2**31 - 1
# A backend that reserves memory for the largest shape gets room for this many times the elements.
_HEADROOM = 4


class Sizes:
    """The shapes seen so far by calls that differ in nothing else."""

    def __init__(self, shapes: Sequence[Shape], declared: Ranges) -> None:
        self._largest = [list(shape) for shape in shapes]
        self._first = shapes
        self._varying: list[set[int]] = [set() for _ in shapes]
        self._declared = declared
        self.stays_static = False
        """Set once a dynamic artifact has failed, so that each shape is not compiled twice."""

    def note(self, shapes: Sequence[Shape]) -> None:
        for index, shape in enumerate(shapes):
            self._varying[index] |= {a for a, n in enumerate(shape) if n != self._first[index][a]}
            self._largest[index] = list(map(max, self._largest[index], shape))

    def candidates(self, shapes: Sequence[Shape], bounded: bool, first: bool) -> list[Ranges]:
        """Ranges that hold `shapes`, most useful first. The last one is static."""
        static: Ranges = (None,) * len(shapes)
        if self.stays_static:
            return [static]
        around = tuple(self._around(i, shape, bounded) for i, shape in enumerate(shapes))
        declared = tuple(given or own for given, own in zip(self._declared, around, strict=True))
        return list(dict.fromkeys([declared if first else around, around, static]))

    def _around(self, index: int, shape: Shape, bounded: bool) -> ShapeRange | None:
        """A range that is traced at `shape` itself, and so takes the branches that it takes."""
        declared = self._declared[index]
        # A tracer takes a size of 1 for a constant.
        axes = [a for a in (declared.axes if declared else self._varying[index]) if shape[a] > 1]
        if not axes or 0 in shape:
            return None
        low, high = list(shape), list(shape)
        for axis in axes:
            roomy = int(self._largest[index][axis] * _HEADROOM ** (1 / len(axes)))
            low[axis] = declared.min[axis] if declared else 1
            high[axis] = declared.max[axis] if declared else roomy if bounded else _ANY_SIZE
        return ShapeRange(tuple(low), tuple(shape), tuple(high))
