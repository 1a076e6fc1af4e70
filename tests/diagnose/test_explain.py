import copy
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn

import toolkit as tk
from tests.diagnose.models import Cancels

FIELD = Path(__file__).parents[1] / "field"
FP16_ROUNDING = 2.0**-11

pytestmark = pytest.mark.usefixtures("in_process")


def explain(model, *args, precision="fp16", **kwargs):
    case = tk.Case(model, args, kwargs)
    return tk.explain(case, precision, device="cpu", progress=False).set_index("module")


def test_the_overflowing_conv_is_blamed_and_not_the_norm_that_it_poisons():
    path = FIELD / "conv3d_groupnorm_autocast_nan.py"
    case = tk.load_case(path)
    overflows = int((case.model.conv(*case.args).abs() > 65520).sum())
    df = tk.explain(path, precision="amp-fp16", device="cpu")
    assert overflows > 0
    assert df.iloc[0][["module", "type", "nonfinite"]].tolist() == ["conv", "Conv3d", overflows]
    assert df["nonfinite"].iloc[1:].tolist() == [0, 0]


def test_a_model_with_no_children_is_blamed_itself():
    df = tk.explain(str(FIELD / "layernorm_by_hand_fp16.py"), device="cpu")
    assert df["module"].tolist() == ["(root)"]
    assert df["error"][0] == pytest.approx(1.0)  # Every output is zero.


def test_neither_containers_nor_later_modules_share_the_blame():
    model = nn.Sequential(nn.Linear(8, 8), nn.Sequential(Cancels(), nn.Tanh()), nn.Linear(8, 8))
    df = explain(model, torch.randn(16, 8))
    assert df.index[0] == "1.0"
    assert df.loc["1.0", "error"] > 100 * FP16_ROUNDING
    assert df.loc[["0", "1.1", "2"], "error"].between(1e-6, 3 * FP16_ROUNDING).all()
    assert df.loc[["(root)", "1"], "error"].tolist() == [0, 0]


def test_the_error_is_the_modules_own_against_float64():
    x = torch.randn(64)
    wanted = ((x.half() + 300 - 300).double() - x.half().double()).norm() / x.half().double().norm()
    assert explain(nn.Sequential(Cancels()), x).loc["0", "error"] == pytest.approx(float(wanted))


def test_a_parent_is_blamed_for_what_it_hands_to_its_child():
    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.child = nn.Linear(4, 4)

        def forward(self, x):
            return self.child(x * x)

    df = explain(Parent(), torch.tensor([[300.0, 1, 2, 3], [1, 2, 3, 4]]))
    assert df["nonfinite"].to_dict() == {"(root)": 1, "child": 0}


def test_the_first_overflow_comes_before_a_larger_later_one():
    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.late, self.early = Square(), Square()

        def forward(self, x):
            return self.early(x[:1]), self.late(x)

    class Square(nn.Module):
        def forward(self, x):
            return x * x

    df = explain(Both(), torch.full((5,), 300.0))
    assert list(df["nonfinite"].items()) == [("early", 1), ("late", 5), ("(root)", 0)]


def test_a_module_called_twice_has_one_row_with_its_worse_call():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.step = Cancels()

        def forward(self, exact, x):
            return self.step(x) + self.step(exact)

    df = explain(Twice(), torch.ones(32), torch.randn(32))
    assert df.index.tolist() == ["step", "(root)"]
    assert df.loc["step", "calls"] == 2
    assert df.loc["step", "error"] > 0.01


def test_an_in_place_module_is_blamed_though_its_result_is_dropped():
    class InPlace(nn.Module):
        def forward(self, x):
            x.add_(300).sub_(300)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.spoil, self.relu = InPlace(), nn.ReLU(inplace=True)

        def forward(self, x):
            self.spoil(x)
            self.relu(x)
            return x

    df = explain(Net(), torch.randn(64))
    assert df.index[0] == "spoil"
    assert df.loc[["relu", "(root)"], "error"].tolist() == [0, 0]


@dataclass
class Result:
    parts: dict
    count: int


def test_keyword_arguments_nested_results_and_expanded_tensors():
    class Inner(nn.Module):
        def forward(self, *, x, wide):
            return Result({"good": wide, "bad": [(x + 300) - 300]}, 2)

    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Inner()

        def forward(self, x):
            return self.inner(x=x, wide=x[:1].expand(9)).parts["bad"]

    df = explain(Outer(), x=torch.randn(64))
    assert df.index.tolist() == ["inner", "(root)"]
    assert df.loc["(root)", "error"] == 0 < df.loc["inner", "error"]


def test_a_branch_that_rounding_flips_is_blamed_on_the_module_that_takes_it():
    class Flips(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Sequential(nn.Tanh()), nn.Sigmoid()

        def forward(self, x):
            return self.a(x) if (x + 4096).sum() > 4096 else self.b(x)

    df = explain(Flips(), torch.tensor([0.5]))
    assert df["error"].to_dict() == {"(root)": float("inf"), "b": 0}


def test_inputs_that_the_precision_cannot_hold_get_a_row_but_masks_do_not():
    assert explain(nn.Tanh(), torch.tensor([1e6, 1.0]))["nonfinite"].to_dict() == {
        "(inputs)": 1,
        "(root)": 0,
    }
    masked = torch.tensor([torch.finfo(torch.float32).min, 1.0, 2.0])
    assert explain(nn.Softmax(-1), masked)["nonfinite"].to_dict() == {"(root)": 0}


def test_the_callers_model_and_inputs_stay_as_they_were():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4), nn.BatchNorm1d(4))
    x = torch.randn(8, 4)
    weights, before = copy.deepcopy(model.state_dict()), x.clone()
    explain(model, x, precision="o2-bf16")
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert torch.equal(x, before)
    assert model.training
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


def test_a_decorated_model_is_explained_as_plain_pytorch():
    model, x = nn.Sequential(nn.Linear(4, 4), Cancels()), torch.randn(8, 4)
    plain = explain(model, x)
    assert explain(tk.inference(model, backend="onnxruntime", precision="fp32"), x).equals(plain)


@pytest.mark.parametrize(
    ("case", "precision", "words"),
    [
        (nn.ReLU(), "fp16", "takes a Case"),
        ("missing.py", "fp16", "no case file"),
        ("conv3d", "fp16", "takes one case .* such as conv3d/"),
        (tk.Case(nn.ReLU(), torch.ones(2)), "fpp16", "did you mean 'fp16'"),
        (tk.Case(torch.rand_like, torch.ones(2)), "fp16", "random"),
    ],
)
def test_a_wrong_call_names_its_cause(case, precision, words):
    with pytest.raises(tk.UsageError, match=words):
        tk.explain(case, precision)
