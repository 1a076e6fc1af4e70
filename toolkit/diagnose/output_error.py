"""Measures how far a run's outputs are from those of a reference run."""

import math

import torch
from torch import Tensor

from toolkit.cases.frozen import InputSet
from toolkit.judge.distance import Expected, ratio
from toolkit.judge.modes import Forward
from toolkit.judge.prepared import PreparedModel
from toolkit.judge.shadow import widened


class _WithoutGradients(Forward):
    def _grad_mode(self) -> torch.set_grad_enabled:
        return torch.set_grad_enabled(False)


def forward_outputs(prepared: PreparedModel, input_set: InputSet) -> dict[str, Tensor]:
    """Run the forward pass alone, whatever the case's mode."""
    return _WithoutGradients(prepared).observe(input_set).outputs


class ReferenceOutputs:
    def __init__(self, outputs: dict[str, Tensor]) -> None:
        self._expected = [Expected(t.to(widened(t.dtype), copy=True)) for t in outputs.values()]

    def error(self, outputs: dict[str, Tensor]) -> float:
        """Return the worst relative L2 error, as in a row. A new NaN or Inf makes it infinite."""
        if len(outputs) != len(self._expected):
            return math.inf
        worst = 0.0
        for expected, actual in zip(self._expected, outputs.values(), strict=True):
            distance, nonfinite = expected.distance(actual)
            worst = max(worst, math.inf if nonfinite else ratio(distance.l2, expected.size.l2))
        return worst
