"""What `repair` keeps."""

import copy
import itertools
import math
import random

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
from toolkit.cases.case import with_distribution
from toolkit.diagnose.search import choose

pytestmark = pytest.mark.usefixtures("in_process")


def repair(model, *args, precision="fp16", budget=1e-2, **options):
    """Its model must really meet the budget, when called as the original is."""
    fixed = tk.repair(tk.Case(model, args), precision, budget, progress=False, **options)
    assert fixed.met
    if isinstance(model, nn.Module):
        measured = error(model, fixed.model(*args), *args)
        assert measured <= budget
        assert measured == pytest.approx(fixed.error, rel=1e-3)
    return fixed


def dtypes(model):
    return {name: weight.dtype for name, weight in model.state_dict().items()}


@pytest.mark.parametrize(
    ("precision", "kept"),
    [("fp16", ["up", "norm"]), ("o2-fp16", ["up", "norm"]), ("amp-fp16", ["up"]), ("bf16", [])],
)
def test_a_value_too_large_for_float16_stays_wide_between_two_kept_modules(precision, kept):
    model = Overflowing()
    before = copy.deepcopy(model.state_dict())
    fixed = repair(model, torch.randn(8, 16), precision=precision, budget=3e-2)
    assert (fixed.keep_fp32, fixed.keep_low) == ([f"blocks.1.{name}" for name in kept], [])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_parents_own_ops_are_kept_without_its_children():
    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(32, 32), nn.Linear(32, 32)

        def forward(self, x):
            y = 1000 * self.a(x)
            return self.b(y / (y @ y.T).diagonal().sqrt()[:, None])

    fixed = repair(nn.Sequential(nn.Linear(32, 32), Parent()), torch.randn(8, 32))
    assert (fixed.keep_fp32, fixed.keep_low) == (["1"], ["1.a", "1.b"])
    assert set(dtypes(fixed.model).values()) == {torch.float16}


def test_two_cheap_modules_are_kept_rather_than_one_costly_one():
    class Costly(nn.Linear):
        def forward(self, x):
            return (super().forward(x) + 600) - 600

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.costly, self.a, self.b = Costly(64, 64), Cancels(), Cancels()

        def forward(self, x):
            return self.costly(x) + self.a(x.roll(1, 0)) + self.b(x.roll(2, 0))

    model, x = Net(), torch.randn(64, 64)
    causes = tk.explain(tk.Case(model, x), progress=False).set_index("module")["cause"]
    assert causes["costly"] > math.hypot(causes["a"], causes["b"])
    assert repair(model, x, budget=1.04 * causes["costly"]).keep_fp32 == ["a", "b"]


def test_the_choice_is_as_good_as_trying_every_set():
    draw = random.Random(0)
    for _ in range(20):
        work = {
            frozenset([str(i)]): draw.choice([1, 10, 100]) + draw.randrange(9) for i in range(8)
        }
        causes = {unit: draw.random() for unit in work}

        def measure(low, causes=causes):
            return math.hypot(*(causes[unit] for unit in low))

        sets = (s for n in range(9) for s in itertools.combinations(work, n) if measure(s) <= 0.9)
        best = max(sum(work[unit] for unit in low) for low in sets)
        assert sum(work[unit] for unit in choose(work, measure, 0.9)) == best


def test_tied_weights_are_split_only_when_their_modules_differ():
    class Tied(nn.Module):
        def __init__(self, gain):
            super().__init__()
            self.embed, self.scale, self.head = nn.Embedding(32, 16), Scale(gain), nn.Linear(16, 32)
            self.head.weight = self.embed.weight

        def forward(self, ids):
            return self.head(self.scale(self.embed(ids)))

    split = repair(Tied(1e4), torch.arange(32))
    assert split.keep_fp32 == ["head"]
    assert (split.model.embed.weight.dtype, split.model.head.weight.dtype) == (
        torch.float16,
        torch.float32,
    )
    whole = repair(Tied(1), torch.arange(32)).model
    assert whole.head.weight is whole.embed.weight


def test_a_shared_module_serves_a_kept_caller_and_another():
    class Caller(nn.Module):
        def __init__(self, shared, offset):
            super().__init__()
            self.shared, self.offset = shared, offset
            self.weight = nn.Parameter(torch.randn(8, 8))

        def forward(self, x):
            return (F.linear(self.shared(x), self.weight) + self.offset) - self.offset

    shared = nn.Linear(8, 8)
    fixed = repair(nn.Sequential(Caller(shared, 0), Caller(shared, 3000)), torch.randn(8, 8))
    assert fixed.keep_fp32 == ["1"]
    assert fixed.model[0].shared.weight.dtype == torch.float16


def test_torchs_transformer_layer_with_its_fast_path_and_borrowed_weights():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    layer.self_attn.in_proj_weight.data[32:] *= 1e6
    layer.self_attn.out_proj.weight.data *= 1e-6
    x = torch.randn(2, 5, 16)
    with torch.no_grad():
        fixed = repair(layer, x)
    assert fixed.keep_fp32 == ["self_attn"]


def test_a_function_and_a_module_that_raises_in_float16():
    class Masked(nn.Module):
        def forward(self, x):
            return x.masked_fill(x > 1, -1e9).softmax(-1)

    net, x = nn.Sequential(nn.Linear(8, 8), Masked()), torch.randn(4, 8)
    fixed = repair(lambda x: net(x) * 2, x)
    assert fixed.keep_fp32 == ["net.1"]
    assert error(net, fixed.model(x) / 2, x) < 1e-2
    assert net[0].weight.dtype == torch.float32


def test_an_in_place_module_still_changes_its_argument():
    class InPlace(nn.Module):
        def forward(self, x):
            x.add_(3000).sub_(2999)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.shift = nn.Linear(8, 8), InPlace()

        def forward(self, x):
            self.shift(y := self.linear(x))
            return y * 2

    assert repair(Net(), torch.randn(8, 8)).keep_fp32 == ["shift"]


def test_the_budget_holds_at_every_shape_of_a_range():
    class Total(nn.Module):
        def forward(self, x):
            return (x.abs() * 1000).sum(0) / len(x)

    dynamic = {"input": tk.ShapeRange((2, 4), (8, 4), (400, 4))}
    case = tk.Case(nn.Sequential(nn.Linear(4, 4), Total()), torch.randn(8, 4), dynamic=dynamic)
    assert tk.repair(case, progress=False).keep_fp32 == ["1"]


def test_what_only_the_backend_gets_wrong_in_float16_is_kept():
    fixed = repair(nested(), torch.randn(8, 8), backend=Faulty("half gelu"))
    assert fixed.keep_fp32 == ["1.1.1"]


def test_a_backend_whose_results_go_stale_confirms_nothing():
    case = tk.Case(nested(), torch.randn(8, 8))
    with pytest.warns(UserWarning, match="not confirmed on faulty"):
        fixed = tk.repair(case, backend=Faulty("stale"), progress=False)
    assert not (fixed.met or fixed.confirmed)


def test_a_destroyed_output_is_not_said_to_meet_the_budget_unrepaired():
    model = Wired(lambda self, x: (x * 2, self.lossy(x / 100)), lossy=Cancels())
    case = tk.Case(model, torch.randn(64))
    fixed = tk.repair(case, backend=Faulty(), progress=False)
    assert fixed.met and fixed.rows["error"][0] < 1e-2  # The row leaves that output out.
    assert "unrepaired model meets" not in fixed.message


def test_a_stressed_case_is_confirmed_under_the_same_stress():
    case = with_distribution(tk.Case(nested(), torch.randn(8, 8)), "small-activations")
    fixed = tk.repair(case, budget=0.5, progress=False)
    assert fixed.error == pytest.approx(fixed.rows["error"][0], rel=1e-3)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_self_attention_still_gets_one_tensor_as_query_key_and_value():
    model, *args = padded_encoder()
    fixed = tk.repair(tk.Case(model, args), progress=False)
    assert "layers.1.self_attn" in fixed.keep_low
    assert all(name.startswith("layers.1") for name in fixed.keep_fp32)


@pytest.mark.parametrize(("budget", "backend"), [(1e-12, "eager"), (1e-2, Faulty())])
def test_it_says_so_when_no_set_meets_the_budget(budget, backend):
    case = tk.Case(nested(), torch.randn(8, 8))
    with pytest.warns(UserWarning, match="No set of modules meets the budget"):
        fixed = tk.repair(case, "fp16", budget, backend=backend, progress=False)
    assert not fixed.met
    assert fixed.error > budget


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"precision": "fp32"}, "choose from fp16"),
        ({"budget": 0}, "positive"),
        ({"budget": math.nan}, "positive"),
        ({"backend": "indutor"}, "did you mean 'inductor'"),
    ],
)
def test_a_wrong_call_names_its_cause(options, words):
    with pytest.raises(tk.UsageError, match=words):
        tk.repair(tk.Case(nn.ReLU(), torch.ones(2)), **options)


@pytest.mark.slow
def test_an_engine_that_cannot_run_here_confirms_nothing():
    pytest.importorskip("tensorrt_rtx")
    fixed = repair(Overflowing(), torch.randn(8, 16), backend="tensorrt", device="cpu")
    assert (fixed.confirmed, fixed.rows["status"].tolist()) == (False, ["built", "built"])
    assert "not confirmed on tensorrt" in fixed.message
    assert math.isnan(fixed.latency_cost)
    df = tk.explain(fixed.case, backend="tensorrt", device="cpu", progress=False)
    assert df.attrs["status"] == "built"
