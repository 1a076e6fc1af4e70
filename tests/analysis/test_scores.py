"""Ranking, wording and comparing by the drop in a score."""

import math

import pytest

import toolkit as tk
from tests.analysis.rows import frame, refused, row, scored
from toolkit.analysis import comparison_wording, score_wording
from toolkit.analysis.commands import deploy_line, repeat_command
from toolkit.analysis.groups import complete
from toolkit.analysis.verdict import verdict
from toolkit.analysis.wording import records
from toolkit.base.errors import UsageError

LADDER = frame(
    scored(),
    scored("exact", "bf16", 2, 0, reach=0.004),
    scored("small", "int8", 4, 0.006),
    scored("large", "int8", 8, 0.05),
)


def whole(values):
    return records(complete(frame(values)))[0]


def backends(rows):
    return rows["backend"].tolist()


@pytest.mark.parametrize(
    ("budget", "by_drop", "by_upper_end"),
    [
        (None, "large", "large"),
        (0.05, "large", "small"),
        (0.01, "small", "exact"),
        (0, "exact", "eager"),
    ],
)
def test_the_budget_binds_the_drop_or_its_upper_end(budget, by_drop, by_upper_end):
    assert backends(tk.best(LADDER, budget, "score_drop")) == [by_drop]
    assert backends(tk.best(LADDER, budget, "score_drop_high")) == [by_upper_end]


def test_the_chosen_rows_are_returned_as_stored():
    assert tk.best(LADDER, 0, "score_drop_high")["score_drop_high"].tolist() == [0.01]


def test_eager_fp32_is_on_the_frontier_unless_a_faster_row_costs_nothing():
    assert backends(tk.frontier(LADDER, "score_drop")) == ["large", "small", "exact"]
    assert backends(tk.frontier(LADDER, "score_drop_high")) == ["large", "small", "exact", "eager"]


@pytest.mark.parametrize(("gain", "expected"), [(0.005, ["exact"]), (0.02, ["exact", "gains"])])
def test_a_gain_beats_no_change_only_if_it_is_beyond_luck(gain, expected):
    rows = frame(scored(), scored("exact", speedup=3), scored("gains", speedup=2, drop=-gain))
    assert backends(tk.frontier(rows, "score_drop")) == expected


def test_a_negative_drop_is_within_a_budget_of_zero_and_luck_breaks_no_tie():
    lucky = scored("lucky", "int8", 3.01, -0.005, error=0.1)
    assert backends(tk.best(frame(scored(), lucky), 0, "score_drop")) == ["lucky"]
    assert backends(tk.best(frame(lucky, scored("exact", speedup=3)), 0, "score_drop")) == ["exact"]


def test_an_unbounded_drop_meets_no_budget_but_may_be_the_fastest():
    rows = frame(scored(reach=math.inf), scored("a", speedup=2, reach=math.inf))
    assert backends(tk.best(rows, 1e9, "score_drop_high")) == ["eager"]
    assert backends(tk.frontier(rows, "score_drop_high")) == ["a", "eager"]


@pytest.mark.parametrize("budget", [None, 0.01])
def test_rows_without_a_score_are_left_out_with_the_reason(budget):
    rows = frame(scored(), row("unscored", speedup=9), row(case="plain"))
    found = tk.best(rows, budget, "score_drop")
    assert backends(found) == ["eager"]
    assert found.attrs["summary"].splitlines() == [
        "conv: eager fp32, dice drop 0",
        "plain: none (1 without a score)",
    ]
    edge = tk.frontier(rows, "score_drop")
    assert (list(edge.index), edge.attrs["summary"]) == ([0], "plain: none (no score)")


@pytest.mark.parametrize("rank", [tk.best, tk.frontier])
def test_results_with_no_score_at_all_are_refused_unless_all_failed(rank):
    with pytest.raises(UsageError, match="No row has a score_drop: sweep a case that has data"):
        rank(frame(row(score_drop=None)), metric="score_drop")
    assert rank(frame(refused("a", score_drop=None)), metric="score_drop").empty


def test_the_summary_gives_the_drop_and_says_if_its_interval_passes_the_budget():
    start = "conv: small int8, dice drop 0.006 (-0.004 to 0.016)"
    assert tk.best(LADDER, 0.02, "score_drop").attrs["summary"] == start
    assert tk.best(LADDER, 0.01, "score_drop").attrs["summary"] == (
        f"{start}; may be over budget: the drop's interval reaches past 0.01"
    )
    assert "budget" not in tk.best(LADDER[:1], 0, "score_drop").attrs["summary"]
    assert "1 over the drop budget" in tk.best(LADDER[3:], 0, "score_drop").attrs["summary"]


@pytest.mark.parametrize(
    ("low", "drop", "high", "expected"),
    [
        (-0.01884, 0, 0.01884, "0 (-0.019 to 0.019)"),
        (-0.00811, 0.00437, 0.01612, "0.004 (-0.009 to 0.017)"),
        (-0.3, -0.125, 0.06, "-0.12 (-0.30 to 0.06)"),
        (0.21341, 0.21342, 0.21343, "0.213 (0.213 to 0.214)"),
        (2.51e-7, 3.14e-7, 3.71e-7, "3.1e-07 (2.5e-07 to 3.8e-07)"),
        (-2.2e-8, 1e-7, 2.2e-7, "1.0e-07 (-3e-08 to 2.2e-07)"),
        (-0.02, -2e-6, 0.02, "0.000 (-0.020 to 0.020)"),
        (-2e-5, -2e-7, 2e-5, "-2e-07 (-2.0e-05 to 2.0e-05)"),
        (-math.inf, 0.01234, math.inf, "0.012 (-inf to inf)"),
        (-math.inf, 0, math.inf, "0 (-inf to inf)"),
        (0, 0, 0, "0 (0 to 0)"),
        (None, math.inf, None, "inf"),
    ],
)
def test_a_drop_has_the_digits_of_its_interval_which_is_rounded_outwards(low, drop, high, expected):
    values = scored("a", drop=drop, score_drop_low=low, score_drop_high=high)
    assert score_wording.drop_phrase(whole(values)) == f"dice drop {expected}"


@pytest.mark.parametrize(
    ("precision", "calibrates"),
    [("int8", True), ("fp8:calibrator=mse", True), ("int8-dynamic", False), ("int2", False)],
)
def test_a_calibrated_precision_is_deployed_with_its_cases_batches(precision, calibrates):
    values = whole(row("openvino", precision, target="m.py", tool="sweep"))
    start = f'model = tk.inference(case.model, backend="openvino", precision="{precision}"'
    assert deploy_line(values).endswith(start + ", calibration=case" * calibrates + ")")
    assert f"-p {precision}" in repeat_command(values)


def test_the_verdict_does_not_blame_rounding_for_what_quantising_costs():
    text = verdict(whole(scored("a", "int8", 4, 0.05, error=0.12)))
    assert text.startswith(
        "a int8 computes the quantised model correctly: quantising costs an error of 1.2e-01 "
        "against float64. Its dice on 64 examples is 0.850, which is below that of eager fp32 "
        "(drop 0.050, 95% interval 0.040 to 0.060)."
    )
    assert "0.899, which cannot be told from" in verdict(whole(scored("a", drop=0.001)))
    assert "only simulates int8" in verdict(whole(row("eager", "int8", emulated=True)))


def change(old, new):
    return tk.compare(frame(old), frame(new | {"run_id": "new"}))


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        ({"drop": 0.049}, "same"),
        ({"drop": 0.051}, "worse"),
        ({"drop": 0.009}, "better"),
        ({"drop": 0.06, "score_drop_low": 0.039}, "same"),
        ({"drop": 0.06, "score_drop_high": 0.5}, "worse"),
        ({"drop": 0.03, "score": 0.8}, "worse"),
        ({"drop": 0.5, "reach": math.inf}, "undecided"),
        ({"drop": 0.03, "reach": math.inf}, "same"),
        ({"drop": 0.5, "metric": "accuracy"}, "undecided"),
        ({"drop": 0.5, "examples": 8}, "undecided"),
        ({"score_drop": None, "score": None}, "undecided"),
    ],
)
def test_a_score_regresses_when_it_falls_beyond_both_intervals(new, expected):
    found = change(scored("a", "int8", drop=0.03), scored("a", "int8", **new)).iloc[0]
    assert (found["score_change"], found["regression"]) == (expected, expected == "worse")


def test_a_negligible_fall_is_no_regression_however_narrow_the_intervals():
    old, new = (scored("a", drop=drop, reach=1e-9) for drop in (1e-7, 3e-7))
    assert change(old, new)["score_change"][0] == "same"


def test_a_fall_is_worded_and_unscored_trials_have_no_verdict_on_it():
    found = change(scored("a"), scored("a", drop=0.06))
    assert "Score: 1 worse." in comparison_wording.summary(found)
    assert comparison_wording.score_text(found.iloc[0]) == "worse 0.900 -> 0.840"
    assert change(row(), row())["score_change"][0] == ""


@pytest.mark.parametrize("precision", ["int8", "int8:calibrator=mse", "int8-dynamic", "fp8"])
@pytest.mark.parametrize(("error", "expected"), [(0.08, "same"), (0.2, "worse"), (0.02, "better")])
def test_a_quantised_error_is_judged_by_its_ratio_whatever_the_floor(precision, error, expected):
    old, new = (row("a", precision, error=value, floor=0.3) for value in (0.05, error))
    assert change(old, new)["accuracy"][0] == expected
