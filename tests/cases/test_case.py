import threading

import pytest
import torch
from torch import nn

import toolkit as tk
from toolkit.base.precisions import PRECISIONS
from toolkit.cases.frozen import FrozenCase
from toolkit.cases.snapshot import freeze
from toolkit.judge.prepared import PreparedModel

X = torch.ones(4, 8)
RANGE = tk.ShapeRange(min=(1, 8), opt=(4, 8), max=(16, 8))


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: tk.Case(nn.ReLU, (X,)), "module instance"),
        (lambda: tk.Case(nn.ReLU(), X, X), "one tuple"),
        (lambda: tk.Case(nn.ReLU(), (X, X)), "do not fit"),
        (lambda: tk.Case(nn.ReLU(), X, loss="mse"), "loss must be a function"),
        (lambda: tk.Case(nn.ReLU(), X, dynamic={"inpt": RANGE}), "did you mean 'input'"),
        (lambda: tk.Case(nn.ReLU(), X, dynamic={"input": (1, 4)}), "must be a ShapeRange"),
        (lambda: tk.Case(nn.ReLU(), X.repeat(5, 1), dynamic={"input": RANGE}), "20x8, outside"),
        (lambda: tk.ShapeRange(min=(4, 8), opt=(2, 8), max=(8, 8)), "min <= opt <= max"),
        (lambda: tk.ShapeRange(min=1, opt=2, max=3), "whole shape"),
        (lambda: freeze(tk.Case(nn.LazyLinear(2), X)), "lazy layers"),
        (lambda: freeze(tk.Case(nn.Linear(8, 2, device="meta"), X)), "meta device"),
        (lambda lock=threading.Lock(): freeze(tk.Case(lambda x: (lock, x), X)), "cannot be copied"),  # noqa: B008
    ],
)
def test_a_wrong_case_says_why(make, complaint):
    with pytest.raises(tk.UsageError, match=complaint):
        make()


def test_checkpoints_hold_the_corners_and_odd_sizes_inside_the_range():
    span = tk.ShapeRange(min=(1, 6, 8), opt=(16, 6, 16), max=(32, 6, 32))
    shapes = list(span.checkpoints().values())
    assert shapes[:3] == [span.min, span.opt, span.max]
    assert all(shape in span and shape[0] % 2 == shape[2] % 2 == 1 for shape in shapes[3:])


def as_half(case):
    return PreparedModel(FrozenCase.of(case), PRECISIONS["fp16"], torch.device("cpu")).module


def test_a_copy_casts_what_a_function_closes_over_and_leaves_the_original():
    layer, offset = nn.Linear(8, 2), torch.ones(2)
    copy = as_half(tk.Case(lambda x: layer(x) + offset, X))
    assert copy(X.half()).dtype == torch.float16
    assert len(list(copy.parameters())) == 2
    assert layer.weight.dtype == offset.dtype == torch.float32


def test_a_copy_keeps_tied_weights_tied():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight = model[0].weight
    copy = as_half(tk.Case(model, X))
    assert copy[0].weight is copy[1].weight is not model[0].weight


def test_copies_of_a_local_class_do_not_share_what_its_methods_refer_to():
    scale = torch.full((8,), 2.0)

    class Scaled(nn.Module):
        def forward(self, x):
            return x * scale

    model = Scaled()
    assert as_half(tk.Case(model, X))(X.half()).dtype == torch.float16
    assert model(X.half()).dtype == torch.float32


def test_a_parametrized_module_can_be_copied():
    model = nn.utils.parametrizations.weight_norm(nn.Linear(8, 2))
    copy = as_half(tk.Case(model, X))
    torch.testing.assert_close(copy(X.half()).float(), model(X), atol=0.01, rtol=0)
