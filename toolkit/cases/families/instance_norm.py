"""Instance norm over one to three spatial axes."""

from typing import Any

import torch
from torch import Tensor, nn

from toolkit import ops
from toolkit.cases.case import Case
from toolkit.cases.families import (
    EPSILONS,
    Pick,
    Suites,
    flag,
    random_scale,
    random_shift,
    sample,
    sizes,
)
from toolkit.model.shapes import Shape


class InstanceNorm(nn.Module):
    def __init__(self, channels: int, affine: bool, epsilon: float, return_stats: bool) -> None:
        super().__init__()
        self.scale = random_scale(channels) if affine else None
        self.bias = random_shift(channels) if affine else None
        self.epsilon, self.return_stats = epsilon, return_stats

    def forward(self, x: Tensor) -> Tensor | dict[str, Tensor]:
        # A backward pass reads the saved statistics, so they are judged whenever one can follow.
        if not (self.return_stats or torch.is_grad_enabled()):
            return ops.instance_norm(x, self.scale, self.bias, epsilon=self.epsilon)
        y, mean, inv_std = ops.instance_norm(
            x, self.scale, self.bias, epsilon=self.epsilon, return_stats=True
        )
        return {"y": y, "mean": mean.detach(), "inv_std": inv_std.detach()}


def build(
    distribution: str = "normal",
    *,
    shape: Shape = (4, 10, 16, 16),
    affine: bool = True,
    epsilon: float = 1e-5,
    return_stats: bool = False,
) -> Case:
    shape = sizes("shape", shape, range(2, 6))
    model = InstanceNorm(
        shape[1], flag("affine", affine), epsilon, flag("return_stats", return_stats)
    )
    return Case(model, (sample(distribution, shape),))


def example(pick: Pick) -> dict[str, Any]:
    """Draw up to three spatial axes, with sizes on both sides of the usual vector widths."""
    axes = pick([0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3])
    spatial = [pick([*range(1, 10), 15, 16, 17, 33]), *(pick(range(1, 9)) for _ in range(2))]
    return {
        "shape": (pick([1, 1, 2, 3, 4]), pick([1, 2, 3, 4, 8, 17]), *reversed(spatial[:axes])),
        "affine": pick([False, True, True]),
        "epsilon": pick(EPSILONS),
        "return_stats": pick([False, False, True]),
    }


SUITES: Suites = {
    "quick": {"4x10x16x16": {}},
    "core": {
        "4x100x4x4": {"shape": (4, 100, 4, 4), "distribution": "uniform"},
        "4x10x4x4": {"shape": (4, 10, 4, 4)},
        "4x10x16x16": {},
        "1d": {"shape": (4, 10, 64)},
        "3d": {"shape": (2, 8, 8, 16, 16)},
        "non-affine": {"affine": False},
        "small-variance": {"distribution": "small-variance"},
        "statistics": {"return_stats": True},
    },
    "large": {
        "2x32x128x128x128": {"shape": (2, 32, 128, 128, 128)},
        "16x64x256x256": {"shape": (16, 64, 256, 256)},
    },
}
