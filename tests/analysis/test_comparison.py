import math

import numpy as np
import pandas as pd
import pytest

import toolkit as tk
from tests.analysis.rows import frame, python, refused, row, write_store


def timed(speedup=2.0, baseline=1.0, backend="inductor", precision="fp32", **changes):
    """A row whose latency follows from its baseline and its speed-up."""
    times = {"baseline_ms": baseline, "latency_ms": baseline / speedup}
    return row(backend, precision, speedup, **times | changes)


def change(old, new, **options):
    (only,) = tk.compare(frame(old), frame(new | {"run_id": "new"}), **options).to_dict("records")
    return only


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("ok", "ok", "same"),
        ("crash", "crash", "same"),
        ("ok", "inaccurate", "worse"),
        ("ok", "fallback", "worse"),
        ("ok", "unsupported", "worse"),
        ("ok", "unavailable", "worse"),
        ("ok", "built", "worse"),
        ("built", "unsupported", "worse"),
        ("built", "fallback", "worse"),
        ("unsupported", "crash", "worse"),
        ("fallback", "error", "worse"),
        ("crash", "ok", "better"),
        ("unsupported", "built", "better"),
        ("crash", "unavailable", "changed"),
        ("crash", "timeout", "changed"),
    ],
)
def test_a_status_that_gives_less_of_an_answer_is_a_regression(old, new, expected):
    found = change(refused("a", status=old), refused("a", status=new))
    assert (found["status_change"], found["regression"]) == (expected, expected == "worse")


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (1e-7, 1.9e-7, "same"),
        (1e-7, 3e-7, "worse"),
        (3e-7, 1e-7, "better"),
        (0.0, 0.0, "same"),
        (0.0, 3e-8, "same"),
        (0.0, 1e-6, "worse"),
        (1e-7, math.inf, "worse"),
        (math.inf, 1e-7, "better"),
        (math.inf, math.inf, "same"),
        (None, 1e-7, ""),
    ],
)
def test_accuracy_changes_by_a_factor_and_above_rounding(old, new, expected):
    found = change(timed(error=old), timed(error=new))
    assert (found["accuracy"], found["regression"]) == (expected, expected == "worse")


def test_an_error_under_the_floor_or_of_an_ill_conditioned_row_is_luck():
    assert change(timed(error=1e-7), timed(error=9e-7, floor=1e-6))["accuracy"] == "same"
    found = change(*(timed(error=e, status="ill_conditioned") for e in (0.1, 5.0)))
    assert (found["accuracy"], found["regression"]) == ("undecided", False)


def test_emulation_is_not_an_accuracy_gain_and_losing_it_is_no_regression():
    real, emulated = timed(error=1e-3), timed(error=1e-4, emulated=True)
    found = change(real, emulated)
    assert (found["accuracy"], found["regression"]) == ("undecided", True)
    assert "another precision" in found["note"]
    assert not change(emulated, real)["regression"]


@pytest.mark.parametrize(
    ("speedup", "expected"), [(2 / 1.15, "slower"), (2.3, "faster"), (1.96, "same")]
)
def test_speed_comes_from_the_paired_speedups(speedup, expected):
    found = change(timed(), timed(speedup))
    assert (found["speed"], found["regression"]) == (expected, expected == "slower")
    assert found["speed_ratio"] == pytest.approx(speedup / 2)
    assert found["speed_ratio_low"] < found["speed_ratio"] < found["speed_ratio_high"]
    assert not found["baseline_moved"]


def test_a_wide_interval_is_neither_same_nor_slower():
    for speedup in (2.0, 1.7):
        noisy = timed(speedup, speedup_low=speedup / 1.3, speedup_high=speedup * 1.3)
        assert change(timed(), noisy)["speed"] == "undecided"


def test_a_slowdown_of_both_sides_is_flagged_though_the_ratio_hides_it():
    found = change(timed(), timed(baseline=1.5))
    assert (found["speed"], found["baseline_moved"], found["regression"]) == ("same", True, False)
    assert found["baseline_ratio"] == pytest.approx(1.5)


@pytest.mark.parametrize("machine", [0.5, 2.0])
def test_a_slowdown_shows_through_a_change_in_the_machines_speed(machine):
    assert change(timed(), timed(2 / 1.15, machine))["speed"] == "slower"


def test_a_faster_baseline_does_not_make_the_backend_slower():
    found = change(timed(), timed(1.0, baseline=0.5))
    assert (found["speed"], found["baseline_moved"]) == ("undecided", True)
    upgrade = timed(1.5, 0.5, versions='{"torch": "2"}')  # Its own latency fell too.
    assert change(timed(versions='{"torch": "1"}'), upgrade)["speed"] == "undecided"


def test_eager_fp32_is_never_called_the_same_when_its_time_moved():
    found = change(timed(1, backend="eager"), timed(1, 1.15, backend="eager"))
    assert (found["speed"], found["baseline_moved"]) == ("undecided", True)
    assert change(timed(1, backend="eager"), timed(1, 1.02, backend="eager"))["speed"] == "same"


def test_eager_with_options_is_no_baseline():
    graphed = {"backend": "eager", "options": '{"cuda_graphs": true}'}
    assert change(timed(3, **graphed), timed(2, **graphed))["speed"] == "slower"


@pytest.mark.parametrize(("stage", "regression"), [("setup", True), ("run", False)])
def test_a_case_file_that_no_longer_loads_is_a_regression(stage, regression):
    dead = row(speedup=None, status="crash", stage=stage, trial_key="another", message="SIGSEGV")
    found = tk.compare(frame(timed()), frame(dead)).iloc[0]
    assert (found["status_change"], found["regression"]) == ("added", regression)


def test_a_fix_may_cost_speed():
    found = change(timed(status="inaccurate", error=0.5), timed(1.0))
    assert (found["speed"], found["regression"]) == ("slower", False)


def test_speed_is_not_judged_across_machines_or_without_a_timing():
    found = change(timed(), timed(1.0, machine="Other CPU"))
    assert (found["speed"], found["regression"], found["speed_ratio"]) == ("undecided", False, 0.5)
    untimed = row("inductor", speedup=None)
    assert change(timed(), untimed)["speed"] == "undecided"
    assert change(untimed, untimed)["speed"] == ""


def unsteady(random, runs, slowdown=1.0):
    """Twelve trials on a machine whose speed varies by 20%, and their speed-ups by 4%."""
    rows = [
        timed(2 / slowdown * random.lognormal(0, 0.04), random.lognormal(0, 0.2), **names)
        for run in random.integers(10**6, size=runs)
        for names in ({"case": f"c{case}", "minute": int(run)} for case in range(12))
    ]
    return frame(*rows)


def test_an_unsteady_machine_raises_no_alarm_and_repeats_see_through_it():
    random = np.random.default_rng(0)
    for _ in range(8):
        assert not tk.compare(unsteady(random, 1), unsteady(random, 1))["regression"].any()
    old, slow = unsteady(random, 8), unsteady(random, 8, 1.15)
    assert set(tk.compare(old, slow)["speed"]) == {"undecided"}
    assert (tk.compare(old, slow, repeats=8)["speed"] == "slower").sum() >= 10
    assert not tk.compare(old, unsteady(random, 8), repeats=8)["regression"].any()
    assert set(tk.compare(old, unsteady(random, 1, 2.0))["speed"]) == {"slower"}


@pytest.mark.parametrize(("own_baseline", "expected"), [(1.0, "slower"), (0.55, "undecided")])
def test_on_an_unsteady_machine_a_baselines_own_move_widens_the_margin(own_baseline, expected):
    """A neighbour that leaves can speed up the baseline's kernels and hardly the trial's."""
    old = [timed(case=f"c{case}") for case in range(7)]
    new = [timed(2, b, case=f"c{case}") for case, b in enumerate((0.6, 0.8, 1, 1.2, 1.5, 1.7))]
    found = tk.compare(frame(*old), frame(*new, timed(2 / 1.6, own_baseline, case="c6")))
    assert found["speed"].iloc[-1] == expected


def test_slow_calls_reveal_an_unsteady_machine_where_there_are_few_baselines():
    for lag, expected in ((1.02, "slower"), (1.4, "undecided")):
        new = timed(1.7, 1.01, latency_p95_ms=lag * 1.01 / 1.7)
        assert change(timed(latency_p95_ms=lag / 2), new)["speed"] == expected


def test_the_newest_row_counts_but_an_untimed_one_does_not_hide_a_timing():
    old = frame(timed(minute=1), timed(9.0, minute=0))
    new = frame(timed(1.0, minute=2), row("inductor", speedup=None, minute=3))
    assert tk.compare(old, new)["speed_ratio"].tolist() == [0.5]
    failed = frame(timed(minute=2), refused("inductor", status="crash", minute=3))
    assert tk.compare(old, failed)["status_new"].tolist() == ["crash"]


def test_rows_copied_from_the_old_store_are_not_repeats_of_the_new():
    history = [timed(minute=minute) for minute in range(4)]
    found = tk.compare(frame(*history), frame(*history, timed(1.0, minute=9)), repeats=4)
    assert found["speed_ratio"].tolist() == pytest.approx([0.5])


def test_each_machine_pairs_with_itself_and_the_rest_is_listed():
    old = frame(timed(2.0), timed(8.0, machine="B"), timed(case="gone"))
    new = frame(timed(8.0, machine="B"), timed(2.0), timed(case="fresh", status="crash"))
    found = tk.compare(old, new)
    assert found["status_change"].tolist() == ["same", "same", "added", "missing"]
    assert found["speed"].tolist() == ["same", "same", "", ""]
    assert not found["regression"].any()


def test_stores_compare_without_torch_and_name_the_versions_that_differ(tmp_path):
    old = write_store(tmp_path / "a.db", timed(versions={"torch": "2.12", "numpy": "2"}))
    new = write_store(tmp_path / "b.db", timed(versions={"torch": "2.13", "numpy": "2", "x": "1"}))
    code = "import sys, toolkit as tk; print(tk.compare(*sys.argv[1:]).versions[0], 'torch' in sys.modules)"  # noqa: E501
    assert python("-c", code, old, new).stdout == "torch 2.12 -> 2.13; x none -> 1 False\n"


@pytest.mark.parametrize(
    ("old", "complaint"),
    [
        (pd.DataFrame(), "no trial"),
        (frame(timed()).drop(columns="trial_key"), "trial_key"),
        (frame(timed(trial_key="")), "trial_key"),
        (None, "DataFrame or the path"),
        ("missing.db", "no store"),
    ],
)
def test_a_wrong_side_is_refused(old, complaint):
    with pytest.raises(tk.UsageError, match=complaint):
        tk.compare(old, frame(timed()))
