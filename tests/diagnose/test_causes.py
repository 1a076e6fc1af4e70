"""Ranking by cause, the op at which the trouble starts, and bisecting a backend's fault."""

import copy
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import toolkit as tk
from tests.diagnose.models import (
    Cancels,
    Faulty,
    Overflowing,
    Scale,
    Wired,
    error,
    nested,
    padded_encoder,
)

FIELD = Path(__file__).parents[1] / "field"

pytestmark = pytest.mark.usefixtures("in_process")


def explain(model, *args, precision="fp16", **options):
    return tk.explain(tk.Case(model, args), precision, progress=False, **options).set_index(
        "module"
    )


def test_the_cause_is_the_outputs_error_with_only_that_module_cast():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)), torch.randn(32, 8)
    first = copy.deepcopy(model[0]).bfloat16()
    by_hand = error(model, model[1:](first(x.bfloat16()).float()), x)
    assert explain(model, x, precision="bf16").loc["0", "cause"] == pytest.approx(by_hand, rel=1e-3)


def test_cause_local_and_accumulated_error_each_put_another_module_first():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.ignored, self.offset, self.centre = Cancels(), Scale(1.1), nn.LayerNorm(64)
            self.cube = Cube()

        def forward(self, x, y):
            return self.centre(self.offset(x)) + 1e-4 * self.cube(self.ignored(y))

    class Cube(nn.Module):
        def forward(self, x):
            return (4 * x).sin()

    df = explain(Net(), (30 + torch.randn(8, 64)).half().float(), torch.randn(8, 64))
    assert df.index[0] in ("offset", "centre")
    assert (df["error"].idxmax(), df["accumulated"].idxmax()) == ("ignored", "cube")
    assert df["cause"].is_monotonic_decreasing


def test_only_the_deepest_module_is_responsible_and_not_what_receives_its_overflow():
    df = explain(Overflowing(), torch.randn(8, 16))
    assert df.index[df["responsible"]].tolist() == [df.index[0]] == ["blocks.1.up"]
    assert df.iloc[0][["cause", "event", "op"]].tolist() == [math.inf, "overflow", "addmm"]
    assert df["event"].astype(bool).sum() == 1


def test_the_squaring_line_is_named():
    (row,) = tk.explain(FIELD / "layernorm_by_hand_fp16.py", progress=False).to_dict("records")
    assert (row["event"], row["op"]) == ("overflow", "pow")
    assert row["source"].endswith(".py:23: spread = centred.pow(2).mean(-1, keepdim=True)")


def test_an_underflow_is_named_and_not_the_harmless_mask_and_softmax_before_it():
    def attend(x, mask):
        weights = F.softmax(20 * x + mask * -1e9, -1)
        small = weights * 1e-5
        squares = small * small
        return squares * 1e4 * 1e4

    row = explain(attend, torch.randn(8, 8), torch.eye(8)).iloc[0]
    assert row["event"] == "underflow"
    assert row["source"].endswith("squares = small * small")


def test_a_mask_is_named_when_it_does_harm():
    def attend(x, mask):
        scores = x + mask * -1e9
        return scores.softmax(-1)

    mask = torch.zeros(4, 4).index_fill(0, torch.tensor(1), 1)
    row = explain(attend, torch.randn(4, 4), mask).iloc[0]
    assert (row["event"], row["op"]) == ("overflow", "mul")


def test_a_nan_that_rounding_alone_leads_to_is_named():
    def spread(x):
        variance = (x * x).mean(-1) - x.mean(-1) ** 2
        return variance.sqrt()

    row = explain(spread, 100 + 0.5 * torch.randn(64, 16)).iloc[0]
    assert (row["event"], row["op"]) == ("nan", "sqrt")


def test_a_weight_that_does_not_fit_is_named_as_a_cast():
    model = nn.Sequential(Scale(0.01), nn.Linear(4, 4), nn.Tanh())
    model[1].weight.data[0] = torch.tensor([1e5, -1e5, 1e5, -1e5])
    df = explain(model, torch.randn(8, 4))
    assert (df.index[0], *df.iloc[0][["event", "op"]]) == ("1", "overflow", "cast for addmm")


def test_float32_is_explained_against_float64_despite_the_models_own_casts():
    class Casting(nn.Module):
        def forward(self, x):
            return (x.float() + 1e5) - 1e5

    model = nn.Sequential(nn.Linear(8, 8), Casting(), nn.Linear(8, 8))
    df = explain(model, torch.randn(8, 8), precision="fp32")
    assert df.index[0] == "1"
    assert df.loc["1", "cause"] > 1e-3 > 1e-6 > df.loc["0", "cause"] > 0


def test_a_functions_modules_are_named_after_its_variables():
    encoder = nn.Sequential(nn.Linear(4, 4), Cancels())
    assert explain(lambda x: encoder(x).tanh(), torch.randn(8, 4)).index[0] == "encoder.1"


def test_a_model_that_raises_in_the_precision_is_refused_with_the_line():
    def masked(x):
        return x.masked_fill(x > 0, -1e9)

    with pytest.raises(tk.UsageError, match=r"return x.masked_fill.*overflow.*repair"):
        explain(masked, torch.randn(4))


def test_a_backends_fault_is_bisected_to_the_smallest_submodule():
    df = explain(nested(), torch.randn(8, 8), precision="fp32", backend=Faulty())
    assert df.index[df["responsible"]].tolist() == [df.index[0]] == ["1.1.1"]
    assert df.loc[["0", "1", "1.0", "1.1.1"], "status"].tolist() == ["ok", "inaccurate"] * 2
    assert "alone is 1.1.1" in df.attrs["summary"]


def test_an_overflow_that_the_model_absorbs_is_not_taken_for_the_backends_fault():
    model = nn.Sequential(Scale(1e6), nn.Tanh(), nn.GELU())
    df = explain(model, torch.randn(64), backend=Faulty())
    assert df.loc["0", "status"] == "nonfinite"
    assert df.index[df["responsible"]].tolist() == ["2"]


def test_a_fault_in_a_later_call_of_a_shared_module_is_found():
    model = Wired(lambda self, x: self.act(100 * self.act(x)), act=nn.GELU())
    df = explain(model, torch.randn(64), precision="fp32", backend=Faulty("large gelu"))
    assert df.index[df["responsible"]].tolist() == ["act"]


def test_a_module_that_cannot_be_compiled_alone_is_looked_into():
    inner = Wired(lambda self, x, scales: self.act(x * next(scales)), act=nn.GELU())
    model = Wired(lambda self, x: self.inner(x, (n for n in [2])), inner=inner)
    df = explain(model, torch.randn(64), precision="fp32", backend=Faulty())
    assert df.index[df["responsible"]].tolist() == ["inner.act"]


def test_an_encoder_that_packs_its_padded_input_is_explained():
    df = explain(*padded_encoder())
    assert df.index[df["responsible"]].tolist() == ["layers.1.linear2"]
    assert df.iloc[0]["event"] == "overflow"


def test_inputs_that_overflow_come_before_the_module_that_gets_them():
    assert explain(nn.Sequential(nn.LayerNorm(8)), 1e6 * torch.randn(4, 8)).index[0] == "(inputs)"


def test_a_fault_that_needs_the_whole_model_is_said_to():
    df = explain(nested(), torch.randn(8, 8), precision="fp32", backend=Faulty("fusion"))
    assert df.index[df["responsible"]].tolist() == ["(root)"]
    assert "Only the whole model" in df.attrs["summary"]


def test_a_module_that_could_not_be_judged_alone_is_not_said_to_be_fine():
    inner = Wired(lambda self, x, scales: nn.functional.gelu(x * next(scales)))
    model = Wired(lambda self, x: self.inner(x, (n for n in [2])), inner=inner)
    summary = explain(model, torch.randn(64), precision="fp32", backend=Faulty()).attrs["summary"]
    assert "compiled alone, inner is" in summary and "Only the whole model" not in summary


def test_the_summary_says_when_the_precision_was_not_really_used():
    summary = explain(nn.Linear(4, 4), torch.randn(8, 4), precision="tf32").attrs["summary"]
    assert "float32" in summary.splitlines()[0]
