"""Rows of `Case` objects from before format 3 pair with later rows of the same case."""

import pytest

import toolkit as tk
from tests.analysis.rows import frame, row, write_store
from toolkit.cli import main

NET = {"case": "Net", "family": "custom", "tool": "sweep", "params": '{"inputs": {"x": [4]}}'}
NET |= {"flops": 1e6, "bytes": 1e4, "floor": 1e-7}


def old(key="old", **changes):
    return row(**NET | {"case_key": key, "format_version": None} | changes)


def new(key="new", **changes):
    return row(**NET | {"case_key": key, "format_version": 3, "minute": 9} | changes)


def outcomes(before, after):
    changes = tk.compare(frame(*before), frame(*after))
    return sorted(zip(changes["status_change"], changes["by_description"], strict=True))


UNPAIRED = [("added", False), ("missing", False)]


@pytest.mark.parametrize(
    "both", [{}, {"family": "conv3d"}, {"family": "file"}, {"flops": None, "floor": None}]
)
def test_an_old_row_pairs_with_a_new_one_in_either_order(both):
    assert outcomes([old(**both)], [new(status="crash", **both)]) == [("worse", True)]
    assert outcomes([new(**both)], [old(**both)]) == [("same", True)]


@pytest.mark.parametrize(
    "difference",
    [
        {"case": "Other"},
        {"params": '{"inputs": {"x": [8]}}'},
        {"distribution": "uniform"},
        {"seed": 1},
        {"backend": "inductor"},
        {"options": {"cuda_graphs": True}},
        {"precision": "fp16"},
        {"mode": "backward"},
        {"threads": 2},
        {"flops": 2e6, "bytes": 2e4},
    ],
)
def test_another_trial_does_not_pair(difference):
    assert outcomes([old()], [new(**difference)]) == UNPAIRED


def test_a_new_way_to_count_operations_does_not_part_a_pair():
    assert outcomes([old()], [new(flops=2e6, floor=2e-7)]) == [("same", True)]


def test_keys_decide_wherever_they_can_be_compared():
    named = {"family": "file", "target": "net.py"}
    for before, after in [(old(**named), new(**named)), (new("a"), new("b")), (old("a"), old("b"))]:
        changes = tk.compare(frame(before), frame(after))
        assert changes[["edited", "by_description"]].values.tolist() == [[True, False]]
    assert outcomes([old("same")], [new("same")]) == [("same", False)]


def test_of_two_models_with_one_description_the_floor_picks_or_none_pairs():
    before = [old("a", status="crash"), old("b", floor=3e-7)]
    assert outcomes(before, [new()]) == [("better", True), ("missing", False)]
    assert outcomes(before, [new(floor=2e-7)]) == [*UNPAIRED, ("missing", False)]


def test_a_store_that_also_holds_the_old_rows_is_judged_by_its_new_ones():
    assert outcomes([old()], [old(), new(status="crash")]) == [("worse", True)]


def test_the_command_finds_the_previous_run_and_says_how_it_paired(tmp_path, capfd):
    rows = [old(), old("other", case="Other", minute=1), new(status="crash")]
    store = write_store(tmp_path / "runs.db", *(own | {"params": {}} for own in rows))
    assert main(["compare", "--store", str(store), "--check"]) == 1
    text = " ".join(capfd.readouterr().out.split())
    assert "ok -> crash" in text
    assert "Paired by description, as their keys cannot be compared: 1 trial." in text
    assert "check that both sides ran the same model" in text
