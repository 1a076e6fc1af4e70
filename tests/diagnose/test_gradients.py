import pytest
import torch
from torch import nn

import toolkit as tk

pytestmark = pytest.mark.usefixtures("in_process")


class Steep(nn.Module):
    """Its values fit float16, and its slope does not."""

    def forward(self, x):
        small = x.abs() * 1e-3 + 1e-3
        return small.reciprocal() * 0.5


class Masked(nn.Module):
    def forward(self, x):
        mask = torch.full(x.shape, -1e9).triu(1).to(x.dtype)
        return (x + mask).softmax(-1)


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * 2 if type(grad) is torch.Tensor else grad  # The float64 run's is a subclass.


class WrongBackwards(nn.Module):
    def forward(self, x):
        return Doubling.apply(x)


def explain(*layers, precision="fp16", **options):
    torch.manual_seed(0)
    case = tk.Case(nn.Sequential(nn.Linear(8, 8), *layers), (torch.randn(8, 8),))
    return tk.explain(case, precision, device="cpu", progress=False, **options)


@pytest.mark.parametrize(
    ("layers", "culprit"),
    [([Steep(), nn.Linear(8, 8)], "1"), ([Masked(), nn.Sequential(nn.ReLU(), Steep())], "2.1")],
)
def test_an_overflow_in_a_gradient_is_blamed_on_the_line_where_it_starts(layers, culprit):
    assert explain(*layers).attrs["status"] == "ok"
    df = explain(*layers, mode="backward")
    assert df.attrs["status"] != "ok"
    assert df.loc[df["responsible"], "module"].tolist() == [culprit] == [df["module"][0]]
    assert (df["event"][0], df["op"][0]) == ("overflow", "the gradient of reciprocal")
    assert df["source"][0].endswith("return small.reciprocal() * 0.5")


def test_training_blames_the_overflow_that_no_loss_scale_avoids():
    df = explain(Masked(), Steep(), mode="train", steps=1)
    assert df.loc[df["responsible"], ["module", "event"]].values.tolist() == [["2", "overflow"]]


def test_the_overflows_by_which_the_loss_scale_is_found_are_no_events():
    df = explain(nn.Linear(8, 1, bias=False), mode="train", steps=1)
    assert df.attrs["status"] == "ok" and not any(df["event"])


def test_no_module_is_blamed_for_gradients_that_are_wrong_but_finite():
    df = explain(WrongBackwards(), nn.Linear(8, 8), mode="backward")
    assert df.attrs["status"] == "inaccurate" and not df["responsible"].any()
    assert "arises in the gradients" in df.attrs["summary"]
