"""A small net for mixed-precision training: convolution, instance norm, max pooling."""

from typing import Any

from toolkit import ops
from toolkit.base.errors import UsageError
from toolkit.cases.case import Case
from toolkit.cases.families import Pick, Suites, random_scale, random_shift, sample, sizes
from toolkit.model.shapes import Shape


def build(distribution: str = "normal", *, shape: Shape = (4, 2, 6, 6)) -> Case:
    shape = sizes("shape", shape, range(4, 5))
    if shape[1] != 2 or min(shape[2:]) < 4:
        raise UsageError(f"shape must be Nx2xHxW with H and W of at least 4, not {shape}.")
    model = ops.ConvNormPool()
    model.norm.weight, model.norm.bias = random_scale(4), random_shift(4)
    return Case(model, (sample(distribution, shape),))


def example(pick: Pick) -> dict[str, Any]:
    """Odd sizes leave a row unpooled, and sizes above 16 exercise a vector loop's remainder."""
    sides = [*range(4, 13), 18, 19, 35]
    return {"shape": (pick([1, 1, 2, 3, 4, 17]), 2, pick(sides), pick(sides))}


SUITES: Suites = {
    "quick": {"4x2x6x6": {}},
    "core": {"4x2x6x6": {}},
    "large": {"64x2x512x512": {"shape": (64, 2, 512, 512)}},
}
