import pytest
import torch

import toolkit as tk
from toolkit.tuning.split import split_data


def numbered(sizes, **options):
    """Each example's input is its number, and so is its score."""
    data = [(x[:, None].float(), x) for x in torch.arange(sum(sizes)).split(list(sizes))]
    return tk.Case(torch.nn.Identity(), data[0][0], data=data, **options)


def numbers(case, part):
    batches = list(case.data)
    return [int(batches[some.place][1][row]) for some in part for row in some.rows]


@pytest.mark.parametrize("sizes", [[40], [20, 20], [1] * 40, [4] * 9 + [3], [2]])
def test_the_search_and_the_calibration_never_see_a_held_out_example(sizes):
    split = split_data(case := numbered(sizes), 1000)
    search, held_out = numbers(case, split.search.data.examples()), numbers(case, split.held_out)
    assert sorted(search + held_out) == list(range(sum(sizes)))
    assert abs(len(search) - len(held_out)) <= 1
    calibrated = {int(n) for batch in split.search.calibration for n in batch["input"]}
    assert calibrated and calibrated <= set(search)
    assert sum(split.search.calibration.sizes) == len(calibrated)


@pytest.mark.parametrize("label", [lambda n: n % 2, lambda n: n >= 100])
def test_both_parts_get_each_class_of_sorted_or_alternating_data(label):
    split = split_data(case := numbered([1] * 200), 1000)
    assert 35 <= sum(map(label, numbers(case, split.held_out))) <= 65


def test_large_data_is_mostly_kept_to_confirm_and_the_users_calibration_stays():
    case = numbered([10] * 100, calibration=[torch.ones(3, 1)])
    split = split_data(case, 100)
    assert len(numbers(case, split.search.data.examples())) == 100
    assert len(numbers(case, split.held_out)) == 900
    assert split.search.calibration is case.calibration
    assert len(numbers(case, split.confirming(split.search, 300).data.examples())) == 300


def test_examples_that_the_user_calibrates_on_are_not_held_out():
    own = torch.arange(30.0).flip(0)[:, None].split(7)
    split = split_data(case := numbered([10] * 10, calibration=own), 1000)
    otherwise = numbers(case, split_data(numbered([10] * 10), 1000).held_out)
    assert numbers(case, split.held_out) == [n for n in otherwise if n >= 30] != otherwise
    assert not split.calibrates_on_held_out

    split = split_data(case := numbered([10] * 10, calibration=case.data), 1000)
    assert split.calibrates_on_held_out and numbers(case, split.held_out) == otherwise


@pytest.mark.parametrize("sizes", [[12], [3] * 8])
@pytest.mark.parametrize("reduce", [lambda scores: scores, torch.mean], ids=["each", "mean"])
def test_a_row_scores_only_its_own_part(sizes, reduce, trials):
    case = numbered(sizes, metric=lambda output, target: reduce(output[:, 0] + target))
    split = split_data(case, 1000)
    held_out = numbers(case, split.held_out)
    row = trials(split.confirming(split.search, 1000))()
    assert row["examples"] == len(held_out)
    assert row["score"] == pytest.approx(2 * sum(held_out) / len(held_out))


def test_one_example_is_not_split():
    split = split_data(case := numbered([1]), 1000)
    assert split.search is case and not split.held_out
