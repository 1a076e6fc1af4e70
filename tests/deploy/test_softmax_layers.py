"""Both softmax layers against eager, at one size and then the next."""

import copy

import pytest
import torch
from torch.testing import assert_close

from toolkit import inference
from toolkit.backends.registry import find_backend
from toolkit.ops import SoftmaxLinear, SoftmaxLinearList

pytestmark = pytest.mark.parametrize(
    "backend", ["inductor", "onnxruntime", pytest.param("tensorrt", marks=pytest.mark.gpu)]
)
SLOW = pytest.mark.slow
# Five softmaxes over 1024 entries erase the input, so only the narrow layer checks its use.
LOGIT_SCALE = {4: 30.0, 1024: 1.0}


def decorate(layer, how, backend):
    if how == "method":
        layer.forward = inference(layer.forward, backend=backend)
    elif how == "func":
        layer.func = inference(layer.func, backend=backend)
    else:
        inference(layer, backend=backend)
    if how == "twice":
        inference(layer, backend=backend)


def check(kind, how, backend, hidden, calls):
    device = "cuda" if backend == "tensorrt" else "cpu"
    probe = find_backend(backend).probe(torch.device(device))
    if backend == "tensorrt" and (reason := probe.problem or probe.builds_only):
        pytest.skip(reason)
    layer = kind(hidden).to(device)
    plain = copy.deepcopy(layer).requires_grad_(False)
    decorate(layer, how, backend)
    for rows in (4096, 4097):
        for args in calls(
            *(LOGIT_SCALE[hidden] * torch.rand(2, rows, hidden, device=device)).unbind()
        ):
            assert_close(layer(*args), plain(*args), rtol=1e-3, atol=1e-5)
    return inference.compiles(layer)


@pytest.mark.parametrize(
    ("hidden", "how"),
    [
        pytest.param(4, "method", marks=SLOW),
        *(pytest.param(1024, how, marks=SLOW) for how in ("module", "method", "func", "twice")),
    ],
)
def test_one_tensor(backend, hidden, how):
    assert check(SoftmaxLinear, how, backend, hidden, lambda x, y: [(x,)]) == 2


@pytest.mark.parametrize(
    ("hidden", "how"), [(4, "twice"), pytest.param(1024, "module", marks=SLOW)]
)
def test_a_list_and_both_flags(backend, hidden, how):
    def calls(x, y):
        return [([x, y], True), ([y, x], False)]

    assert check(SoftmaxLinearList, how, backend, hidden, calls) == 4
