"""Casts to integers, ties, routers, and NaN in the reference."""

import math

import pytest
import torch
from torch import nn

import toolkit as tk
from tests.judge.backends import Replaced, Spoiled

X = torch.randn(64, 32, generator=torch.Generator().manual_seed(0))
VOTES = torch.randint(0, 4, (8, 32), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    "step",
    [
        torch.Tensor.long,
        torch.floor,
        torch.ceil,
        torch.trunc,
        lambda v: v // 1,
        lambda v: torch.div(v / 10, 0.1, rounding_mode="floor"),
        lambda v: torch.bucketize(v / 10, torch.arange(-1, 33) / 10),
        lambda v: torch.searchsorted(torch.arange(-1, 33) / 10, v / 10, right=True),
    ],
)
def test_values_on_an_edge_take_float32s_side_and_leave_the_floor_tight(trial, step):
    def binned(x):
        return x + step(torch.arange(32) * 0.1 * 10 / 7 * 7) % 2

    row = trial(tk.Case(binned, X)).row
    assert (row["status"], row["excess"] < 2, row["floor"] < 1e-6) == ("ok", True, True)
    assert trial(tk.Case(binned, X), Spoiled(lambda y, _: 1.05 * y)).row["status"] == "inaccurate"


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_a_quantiser_may_land_on_the_next_step(trial, precision):
    case = tk.Case(lambda x: (x.tanh() * 100).round().long().to(x.dtype) / 100, X.repeat(40, 1))
    assert trial(case, precision=precision).row["status"] == "ok"
    assert trial(case, Spoiled(lambda y, _: 1.05 * y), precision).row["status"] == "inaccurate"


def test_one_value_that_wraps_around_is_inaccurate(trial):
    image = 0.9 * torch.rand(64, 64)
    image[3, 3] = 1
    case = tk.Case(lambda x: (x * 255 + 0.5).to(torch.uint8).to(x.dtype), image)
    outcome = trial(case, precision="bf16")
    assert (outcome.row["status"], outcome.row["error"] < 0.1) == ("inaccurate", True)


def test_integer_outputs_may_be_a_step_off_but_may_not_wrap_around(trial):
    image = 0.9 * torch.rand(64, 64)
    case = tk.Case(lambda x: (x * 255 + 0.5).to(torch.uint8), image)
    assert trial(case, precision="bf16").row["status"] == "ok"
    image[3] = 1
    outcome = trial(tk.Case(case.model, image), precision="bf16")
    assert (outcome.row["status"], outcome.cause.detail) == ("inaccurate", "integer cast")


def test_whole_numbers_that_the_precision_cannot_store_are_inaccurate(trial):
    case = tk.Case(lambda ids: ids.long(), torch.arange(300.0))
    assert trial(case, precision="fp16").row["status"] == "ok"
    assert trial(case, precision="bf16").row["status"] == "inaccurate"


def test_a_quantiser_that_works_in_place_may_land_on_the_next_step(trial):
    case = tk.Case(lambda x: x.mul(50).round_().long().to(x.dtype) / 50, X)
    assert trial(case, precision="bf16").row["status"] == "ok"


def test_the_module_that_holds_a_faulty_cast_is_named(trial):
    class Positions(nn.Module):
        def forward(self, mask):
            return mask.cumsum(-1).long()

    model = nn.Sequential(Positions(), nn.Embedding(400, 4))
    outcome = trial(tk.Case(model, torch.ones(300)), precision="bf16")
    assert (outcome.row["status"], outcome.cause.detail) == ("inaccurate", "integer cast")
    assert f"in 0 ({__file__}" in outcome.row["message"]


def last_first(votes):
    return 31 - votes.flip(-1).argsort(dim=-1, descending=True, stable=True)


@pytest.mark.parametrize(
    ("model", "other_choice"),
    [
        (lambda v: v.topk(4).indices, lambda v: last_first(v)[:, :4]),
        (lambda v: v.argsort(descending=True)[:, 2:9].int(), lambda v: last_first(v)[:, 2:9].int()),
        (lambda v: v.argmax(-1), lambda v: last_first(v)[:, 0]),
    ],
)
def test_any_choice_among_ties_passes_and_no_other_index_does(trial, model, other_choice):
    case = tk.Case(model, VOTES)
    row = trial(case, Replaced(other_choice)).row
    assert (row["status"], row["error"]) == ("ok", 0)
    assert trial(case, Replaced(lambda v: other_choice(-v))).row["status"] == "inaccurate"


def test_one_of_several_ties_may_not_be_chosen_twice(trial):
    twice = Replaced(lambda v: last_first(v)[:, [0, 0]])
    assert trial(tk.Case(lambda v: v.topk(2).indices, VOTES), twice).row["status"] == "inaccurate"


def test_values_that_are_gathered_by_ties_pass_in_the_usual_order(trial):
    def in_order(votes, x):
        return x.gather(1, votes.argsort(dim=-1, descending=True, stable=True)[:, :4])

    case = tk.Case(lambda votes, x: x.gather(1, votes.topk(4).indices), (VOTES, X[:8]))
    row = trial(case, Replaced(in_order)).row
    assert (row["status"], row["error"]) == ("ok", 0)


@pytest.mark.parametrize(
    "use",
    [
        lambda x, chosen: x.gather(1, chosen),
        lambda x, chosen: x.gather(1, chosen).sum(-1),
        lambda x, chosen: torch.zeros_like(x).scatter(1, chosen, x),
    ],
)
def test_what_follows_a_valid_choice_passes_and_hides_no_fault(trial, use):
    case = tk.Case(lambda votes, x: use(x, votes.topk(4).indices), (VOTES, X[:8]))
    assert trial(case, Replaced(lambda v, x: use(x, last_first(v)[:, :4]))).row["status"] == "ok"
    for wrong in (
        Replaced(lambda v, x: use(x, last_first(-v)[:, :4])),
        Spoiled(lambda y, _: 1.05 * y),
    ):
        assert trial(case, wrong).row["status"] == "inaccurate"


@pytest.mark.parametrize("pick", [lambda v: v.topk(1).indices, lambda v: v.argmax(-1, True)])
def test_values_that_are_gathered_by_ties_pass_in_any_order(trial, pick):
    shuffle = torch.rand(VOTES.shape) / 2
    case = tk.Case(lambda votes, x: x.gather(1, pick(votes)), (VOTES, X[:8]))
    row = trial(case, Replaced(lambda votes, x: x.gather(1, pick(votes + shuffle)))).row
    assert (row["status"], row["error"]) == ("ok", 0)


@pytest.mark.parametrize(
    "model", [lambda x: (x @ X.T.to(x)).sign(), lambda x: x.tanh() * (x * 1.1 > 1)]
)
def test_steps_that_flip_hide_no_fault_in_the_other_entries(trial, model):
    case = tk.Case(model, X.repeat(4, 1) * torch.rand(256, 32).add(0.5))
    assert trial(case, precision="bf16").row["status"] == "ok"
    assert trial(case, Spoiled(lambda y, _: 1.05 * y), "bf16").row["status"] == "inaccurate"


def test_a_choice_that_rounding_flips_is_named(trial):
    scores = torch.tensor([1.0, 1.001]).repeat(32, 1)
    case = tk.Case(lambda scores, x: 3 * x[scores.argmax(-1)], (scores, X))
    row = trial(case, precision="bf16").row
    assert (row["status"], "at argmax" in row["message"]) == ("ill_conditioned", True)


@pytest.mark.parametrize("tokens", [1, 8, 256])
def test_a_router_that_flips_on_a_near_tie_is_no_alarm(trial, tokens):
    gate, experts = torch.randn(32, 4), torch.randn(4, 32)
    gate[:, 1] = gate[:, 0] + 2e-3 * torch.randn(32)

    def routed(x):
        choice = (x @ gate)[:, :2].argmax(-1)
        return x * experts[choice], choice

    for seed in range(4):
        x = torch.randn(tokens, 32, generator=torch.Generator().manual_seed(seed))
        row = trial(tk.Case(routed, x), precision="bf16").row
        assert row["status"] in ("ok", "ill_conditioned"), row["message"]


@pytest.mark.parametrize(
    ("value", "instead"), [(math.nan, 0.0), (math.inf, 3e38), (math.inf, -math.inf)]
)
def test_nan_and_inf_in_the_reference_must_come_back(trial, value, instead):
    x = X.clone()
    x[2, 5] = value
    case = tk.Case(lambda x: 2 * x, x)
    assert trial(case).row["status"] == "ok"
    outcome = trial(case, Spoiled(lambda y, _: y.where(y.isfinite(), instead)))
    assert (outcome.row["status"], outcome.cause.detail) == ("inaccurate", "lost nan")


def test_many_negative_infinities_must_come_back_too(trial):
    case = tk.Case(lambda x: x.relu().log(), X)
    assert trial(case).row["status"] == "ok"
    assert trial(case, Spoiled(lambda y, _: y.nan_to_num())).row["status"] == "inaccurate"


def test_a_nan_that_rounding_the_input_removes_is_no_fault(trial):
    x = torch.tensor([0.1, 0.2, -0.5, 1.001])
    assert trial(tk.Case(torch.acos, x), precision="bf16").row["status"] == "ok"
