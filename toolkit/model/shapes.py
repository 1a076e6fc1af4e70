"""Dynamic-shape ranges, and the shapes at which a range is checked."""

import builtins
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral

from torch import Tensor

from toolkit.base.errors import UsageError, unknown
from toolkit.base.specs import format_value

Shape = tuple[int, ...]


@dataclass(frozen=True)
class ShapeRange:
    """The shapes that one input may take. An axis is dynamic where `min` and `max` differ.

    ShapeRange(min=(1, 128), opt=(16, 128), max=(64, 128))
    """

    min: Shape
    opt: Shape
    max: Shape

    def __post_init__(self) -> None:
        for name in ("min", "opt", "max"):
            shape = getattr(self, name)
            if not isinstance(shape, Sequence) or not all(
                isinstance(size, Integral) and int(size) >= 1 for size in shape
            ):
                raise UsageError(
                    f"ShapeRange's {name} must be a whole shape of positive sizes, such as "
                    f"(16, 128), not {shape!r}."
                )
            object.__setattr__(self, name, tuple(int(size) for size in shape))
        if len(self.min) != len(self.max) or self.opt not in self:
            raise UsageError(
                "ShapeRange needs three shapes of one rank with min <= opt <= max on every axis, "
                f"not {self.min}, {self.opt} and {self.max}."
            )

    def __contains__(self, shape: Sequence[int]) -> bool:
        return len(shape) == len(self.min) and all(
            low <= size <= high for low, size, high in zip(self.min, shape, self.max, strict=True)
        )

    @property
    def axes(self) -> list[int]:
        """The axes that vary."""
        return [axis for axis, low in enumerate(self.min) if low != self.max[axis]]

    def require(self, name: str, shape: Sequence[int]) -> None:
        if shape not in self:
            raise UsageError(
                f"{name} has shape {format_value(tuple(shape))}, outside its range of "
                f"{format_value(self.min)} to {format_value(self.max)}: widen the ShapeRange "
                "or pass a shape inside it."
            )

    def for_tracing(self) -> Shape:
        """`opt`, with no dynamic axis of size 1, which a tracer would take for a constant."""
        return tuple(
            builtins.max(size, 2) if axis in self.axes else size
            for axis, size in enumerate(self.opt)
        )

    def checkpoints(self) -> dict[str, Shape]:
        """Return the corners of the range, and odd sizes between them.

        Strided padding and vectorised loop tails go wrong at sizes that the corners seldom have.
        An axis's size depends on its own bounds alone, so inputs that share a batch still do.
        """
        return {
            "min": self.min,
            "opt": self.opt,
            "max": self.max,
            "odd-low": self._odd_sizes(0.05),
            "odd-high": self._odd_sizes(0.3),
        }

    def _odd_sizes(self, share: float) -> Shape:
        return tuple(
            builtins.min(high, (low + 1 + int(share * (high - low))) | 1)
            for low, high in zip(self.min, self.max, strict=True)
        )


def align_ranges(
    dynamic: Mapping[str, ShapeRange], names: Sequence[str], tensors: Sequence[Tensor]
) -> tuple[ShapeRange | None, ...]:
    """The range of each input tensor, or None where it is static."""
    if not isinstance(dynamic, Mapping):
        raise UsageError('dynamic must map input names to ranges, as {"x": ShapeRange(...)}.')
    for name, span in dynamic.items():
        if name not in names:
            raise unknown("dynamic input", name, names)
        if not isinstance(span, ShapeRange):
            raise UsageError(f"dynamic[{name!r}] must be a ShapeRange, not {span!r}.")
        span.require(name, tensors[names.index(name)].shape)
    return tuple(dynamic.get(name) for name in names)
