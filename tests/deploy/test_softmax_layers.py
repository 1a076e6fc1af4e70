"""Both softmax layers against eager, at one size and then the next."""

import copy

import pytest
import torch
from torch.testing import assert_close

from toolkit import inference
from toolkit.ops import SoftmaxLinear, SoftmaxLinearList

pytestmark = [
    pytest.mark.parametrize(
        "backend", ["inductor", "onnxruntime", pytest.param("tensorrt", marks=pytest.mark.gpu)]
    ),
    # Five softmaxes over 1024 entries erase the input, so only the narrow layer checks its use.
    pytest.mark.parametrize(
        ("hidden", "scale"), [(4, 30.0), pytest.param(1024, 1.0, marks=pytest.mark.slow)]
    ),
]


def decorate(layer, how, backend):
    if how == "method":
        layer.forward = inference(layer.forward, backend=backend)
    elif how == "func":
        layer.func = inference(layer.func, backend=backend)
    else:
        inference(layer, backend=backend)
    if how == "twice":
        inference(layer, backend=backend)


def check(kind, how, backend, hidden, scale, calls):
    device = "cuda" if backend == "tensorrt" else "cpu"
    layer = kind(hidden).to(device)
    plain = copy.deepcopy(layer).requires_grad_(False)
    decorate(layer, how, backend)
    for rows in (4096, 4097):
        for args in calls(*(scale * torch.rand(2, rows, hidden, device=device)).unbind()):
            assert_close(layer(*args), plain(*args), rtol=1e-3, atol=1e-5)
    return inference.compiles(layer)


@pytest.mark.parametrize("how", ["module", "method", "func", "twice"])
def test_one_tensor(backend, hidden, scale, how):
    assert check(SoftmaxLinear, how, backend, hidden, scale, lambda x, y: [(x,), (y,)]) == 2


@pytest.mark.parametrize(
    "how", ["module", *(pytest.param(how, marks=pytest.mark.slow) for how in ("method", "twice"))]
)
def test_a_list_and_both_flags(backend, hidden, scale, how):
    def calls(x, y):
        return [([x, y], True), ([x, y], False), ([y, x], True)]

    assert check(SoftmaxLinearList, how, backend, hidden, scale, calls) == 4
