"""Each call gets an artifact that is right for its arguments."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import toolkit as tk
from toolkit import inference

SLOW = pytest.mark.slow
EVERY_KIND = pytest.mark.parametrize(
    "backend",
    ["eager", "frozen", *(pytest.param(b, marks=SLOW) for b in ("inductor", "onnxruntime"))],
    indirect=True,
)
X = torch.linspace(-2, 2, 12).reshape(3, 4)


def agree(function, backend, calls, **options):
    """Compare each call with plain PyTorch, twice over, and return the compile count."""
    fast = inference(function, backend=backend, **options)
    for args in calls * 2:
        assert_close(fast(*args), function(*args))
    return inference.compiles(fast)


@EVERY_KIND
def test_equal_scalars_of_other_types_are_other_calls(backend):
    def function(x, value):
        return x + {bool: 10, int: 20, float: 30}[type(value)]

    assert agree(function, backend, [(X, True), (X, 1), (X, 1.0)]) == 3


def test_signed_zeros_differ_and_nan_equals_itself(frozen):
    fast = inference(lambda x, value: x * math.copysign(1, value), backend=frozen)
    for value in (0.0, -0.0, float("nan"), float("nan")):
        assert_close(fast(X, value), X * math.copysign(1, value))
    assert inference.compiles(fast) == 3


@EVERY_KIND
def test_dtypes_and_ranks(backend):
    calls = [(X,), (X.double(),), (X.long(),), (X[0],)]
    assert agree(lambda x: x * x.dim() * x.element_size(), backend, calls) == 4


@EVERY_KIND
def test_keywords_in_any_order(backend):
    fast = inference(lambda a, b: a - 2 * b, backend=backend)
    for result in (fast(X, -X), fast(a=X, b=-X), fast(b=-X, a=X), fast(X, b=-X)):
        assert_close(result, 3 * X)


@dataclass
class Batch:
    ids: torch.Tensor
    scale: float


def test_nested_arguments_and_results(frozen):
    def function(items, batch):
        return {"sum": [items[0] + items[1]["y"][0]], "rest": (batch.ids * batch.scale, None, 3)}

    calls = [([X, {"y": (X * 3,)}], Batch(X + 1, scale)) for scale in (2.0, 5.0)]
    assert agree(function, frozen, calls) == 2


@EVERY_KIND
def test_one_tensor_passed_twice_is_told_from_two(backend):
    calls = [(X, X), (X, X.clone())]
    assert agree(lambda a, b: a + b if a is b else a - b, backend, calls) == 2


@EVERY_KIND
def test_inputs_in_any_layout(backend):
    square = torch.randn(4, 4)
    layouts = [square, square.T, torch.randn(4, 8)[:, ::2], square[:1].expand(4, 4)]
    agree(lambda x: x.contiguous().view(-1).cumsum(0), backend, [(x,) for x in layouts])


@EVERY_KIND
def test_calls_with_and_without_inference_mode_and_gradients(backend):
    layer = nn.Linear(4, 4)
    wanted = layer(X)
    inference(layer, backend=backend)
    with torch.inference_mode():
        results = [layer(X.clone())]
    results += [layer(X), layer(X.clone().requires_grad_())]
    for result in results:
        assert_close(result, wanted)
        assert not result.requires_grad
    assert torch.is_grad_enabled()


def test_the_callers_autocast_holds_unless_a_precision_is_given(frozen):
    layer = nn.Linear(4, 4)
    as_it_is = inference(layer.forward, backend=frozen)
    exact = inference(layer.forward, backend="eager", precision="fp32")
    wide = layer(X)
    assert_close(as_it_is(X), wide)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(as_it_is(X), layer(X))
        assert_close(exact(X), wide)
    assert_close(as_it_is(X), wide)


@EVERY_KIND
@pytest.mark.parametrize("precision", [None, "fp64"])
def test_a_change_to_an_input_reaches_the_caller_once(backend, precision):
    fast = inference(lambda x, y: x.add_(y) * 2, backend=backend, precision=precision)
    x = X.clone()
    for step in (1, 2):
        assert_close(fast(x, torch.ones(4)), (X + step) * 2)
        assert_close(x, X + step)


def test_a_changed_input_that_overlaps_another_is_refused(frozen):
    x = X.clone()
    with pytest.raises(tk.UsageError, match="shares memory"):
        inference(lambda a, b: a.add_(1) * b, backend=frozen)(x, x[0])
    assert torch.equal(x, X)


def test_a_changed_list_argument_is_carried_out_or_refused(frozen):
    def remember(x, past):
        past.append(x)
        return x + len(past)

    past = []
    assert_close(inference(remember, backend="eager")(X, past), X + 1)
    assert len(past) == 1
    with pytest.raises(tk.UsageError, match="changes a list"):
        inference(remember, backend=frozen)(X, [])


@pytest.mark.parametrize("argument", [np.ones(4), nn.Linear(4, 4)])
def test_an_argument_that_could_go_stale_in_a_graph_is_refused(frozen, argument):
    with pytest.raises(tk.UsageError, match=type(argument).__name__):
        inference(lambda x, other: x + 1, backend=frozen)(X, argument)
