import math

import numpy as np
import pytest

from toolkit.judge.score_interval import drop_interval
from toolkit.tuning.budget import Budget


def row_of(drops, resolution):
    ones = np.ones(len(drops))
    low, high = drop_interval(ones, ones - drops, ones, resolution)
    figures = {"score_drop": drops.mean(), "score_drop_low": low, "score_drop_high": high}
    return figures | {"examples": len(drops), "backend": "b", "options": "", "precision": "int8"}


@pytest.mark.parametrize(
    ("drops", "resolution", "budget"),
    [
        ([0] * 50, 1, 0.01),
        ([1] + [0] * 199, 1, 0.01),
        ([1, -1] + [0] * 98, 1, 0.01),
        ([-1] + [0] * 99, 1, 0.01),
        ([0.03, -0.016] * 5, 1e-3, 0.01),
    ],
)
def test_the_examples_that_it_asks_for_do_settle_the_interval(drops, resolution, budget):
    allowed, drops = Budget(budget, "score_drop"), np.array(drops, float)
    row = row_of(drops, resolution)
    assert allowed.is_unsettled(row)
    repeats = allowed.examples_to_settle(row) / len(drops)
    assert not allowed.is_unsettled(row_of(np.tile(drops, math.ceil(repeats)), resolution))
    assert allowed.is_unsettled(row_of(np.tile(drops, max(1, int(repeats / 4))), resolution))


def test_a_budget_on_the_intervals_end_searches_enough_for_a_few_examples_to_differ():
    allowed = Budget(0.01, "score_drop_high")
    drops = np.arange(allowed.examples_to_search) < 3
    assert allowed.cost(row_of(drops.astype(float), 1)) <= allowed.value


def test_no_amount_of_data_settles_a_drop_that_equals_the_budget():
    row = row_of(np.array([1.0] + [0] * 99), 1)
    assert Budget(0.01, "score_drop").examples_to_settle(row) == math.inf
