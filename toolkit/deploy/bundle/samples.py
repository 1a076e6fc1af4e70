"""A bundle's samples: inputs, their float64 outputs, and how far a result may lie from those."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from toolkit.backends.saved import Ports
from toolkit.deploy.bundle.arrays import to_numpy
from toolkit.judge.accuracy import Finding
from toolkit.judge.distance import Expected, Size, ratio

# Another processor's error is another draw of the same size. In a quantised model, each flipped
# rounding makes the draws differ more.
_MARGIN, _QUANTISED_MARGIN = 2.0, 3.0
_ONE_STEP = 1 / 255
# Or a coarse model could return zeros and pass.
_MOST_ADDED = 0.25


@dataclass(frozen=True)
class Comparison:
    """One output of one sample."""

    name: str
    error: float
    share_of_allowed: float
    """Its distance as a multiple of what is allowed, in the worst of the norms."""


@dataclass(frozen=True)
class Sample:
    inputs: list[Any]
    outputs: list[Any]
    allowed: list[Size]

    @classmethod
    def read(cls, path: Path, ports: Ports) -> "Sample":
        with np.load(path, allow_pickle=False) as arrays:
            return cls(
                [arrays[f"input:{port.name}"] for port in ports.inputs],
                [arrays[f"output:{port.name}"] for port in ports.outputs],
                [Size(*arrays[f"allowed:{port.name}"].tolist()) for port in ports.outputs],
            )

    def write(self, path: Path, ports: Ports) -> None:
        arrays = {f"input:{p.name}": a for p, a in zip(ports.inputs, self.inputs, strict=True)}
        for port, values, allowed in zip(ports.outputs, self.outputs, self.allowed, strict=True):
            arrays[f"output:{port.name}"] = values
            arrays[f"allowed:{port.name}"] = np.array(astuple(allowed), np.float64)
        np.savez(path, **arrays)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (*self.inputs, *self.outputs))

    def compare(self, results: Sequence[Any], ports: Ports) -> list[Comparison]:
        found = []
        for port, result, values, allowed in zip(
            ports.outputs, results, self.outputs, self.allowed, strict=True
        ):
            expected = Expected(torch.from_numpy(values), is_output=True)
            distance, nonfinite = expected.distance(torch.from_numpy(result))
            if nonfinite or distance.l2 == math.inf:
                found.append(Comparison(port.name, math.inf, math.inf))
            else:
                error = ratio(distance.l2, expected.size.l2)
                found.append(Comparison(port.name, error, distance.multiple_of(allowed)))
        return found


def sample_of(
    inputs: Sequence[Tensor],
    findings: Sequence[Finding],
    results: Sequence[Tensor],
    quantised: bool,
) -> Sample:
    """`results` have passed with these findings, and are now in the user's dtypes."""
    pairs = zip(findings, results, strict=True)
    return Sample(
        [*map(to_numpy, inputs)],
        [to_numpy(finding.expected.values) for finding in findings],
        [_allowed(finding, result, quantised) for finding, result in pairs],
    )


def quantised_allowance(expected: Expected, cost: Size) -> Size:
    """How far a healthy run may lie from the float model, given what quantising cost one run."""
    if expected.discrete:  # A small output may have had no flipped entry yet.
        least = max(_ONE_STEP, 1 / max(1, expected.values.numel()))
        cost |= Size(least, least)
    else:
        cost |= expected.size * _ONE_STEP
    l2 = min(cost.l2 * _QUANTISED_MARGIN, cost.l2 + _MOST_ADDED * expected.size.l2)
    return replace(cost * _QUANTISED_MARGIN, l2=l2, bulk=math.inf, jump=math.inf)


def _allowed(finding: Finding, result: Tensor, quantised: bool) -> Size:
    # A sample does not keep the ties among indices, so the distance is measured without them.
    measured = Expected(finding.expected.values, is_output=True).distance(result)[0]
    if quantised:  # Its floor is what quantising costs.
        return quantised_allowance(finding.expected, finding.floor | measured)
    allowed = finding.floor * finding.limit | measured * _MARGIN
    return replace(allowed, jump=math.inf) if finding.expected.ranking else allowed
