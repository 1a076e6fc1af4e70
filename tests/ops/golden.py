"""PaddlePaddle's inputs and outputs from tests/golden, as tensors."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

FOLDER = Path(__file__).parents[1] / "golden"
# Relative to max(1, max|reference|). Paddle rounds epsilon to float32, hence 1e-7 in float64.
LIMITS = {torch.float64: 1e-7, torch.float32: 2e-5}


@dataclass(frozen=True)
class Golden:
    name: str
    op: str
    params: dict
    facts: dict
    arrays: dict

    def inputs(self, dtype, *names):
        return [torch.tensor(self.arrays[name], dtype=dtype, requires_grad=True) for name in names]

    def check(self, dtype, **results):
        for name, result in results.items():
            reference = self.arrays[name]
            assert (result.dtype, tuple(result.shape)) == (dtype, reference.shape), name
            error = np.abs(result.detach().double().numpy() - reference).max()
            assert error <= LIMITS[dtype] * max(1, np.abs(reference).max()), name

    def fc_arguments(self, dtype):
        tensors = self.inputs(dtype, "x", "fc_w", "fc_bias", "add_y", "ln_scale", "ln_bias")
        options = dict(self.params)
        options["activation"] = options.pop("activation_type")
        return tensors, options


def _load(entry):
    with np.load(FOLDER / entry["file"]) as arrays:
        return Golden(entry["name"], entry["op"], entry["params"], entry["facts"], dict(arrays))


CASES = [_load(entry) for entry in json.loads((FOLDER / "cases.json").read_text())["cases"]]


def each_case(op):
    cases = [case for case in CASES if case.op == op]
    assert cases
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


each_dtype = pytest.mark.parametrize("dtype", LIMITS, ids=str)
