import io
import random

import pandas as pd
import pytest

import toolkit as tk
from tests.analysis.rows import frame, refused, row, write_store
from toolkit.base.rows import STATUSES

LADDER = (
    row("eager", "fp32", 1.0, 1e-7),
    row("inductor", "fp32", 2.0, 2e-7),
    row("eager", "fp16", 1.5, 1e-3),
    row("inductor", "fp16", 3.0, 1e-3),
    row("inductor", "bf16", 4.0, 1e-2),
)


def choices(df):
    return [f"{b} {p}" for b, p in zip(df["backend"], df["precision"], strict=True)]


@pytest.mark.parametrize(
    ("budget", "expected"),
    [
        (None, ["inductor bf16"]),
        (float("inf"), ["inductor bf16"]),
        (1e-3, ["inductor fp16"]),
        (1e-5, ["inductor fp32"]),
        (0, []),
    ],
)
def test_best_is_the_fastest_within_the_budget(budget, expected):
    assert choices(tk.best(frame(*LADDER), budget)) == expected


def test_the_budget_applies_to_the_chosen_metric():
    df = frame(row("a", speedup=2, max_error=0.5), row("b", max_error=1e-6))
    assert choices(tk.best(df, 1e-3)) == ["a fp32"]
    assert choices(tk.best(df, 1e-3, metric="max_error")) == ["b fp32"]


def test_only_ok_rows_are_ranked():
    failed = [row(status, speedup=9, error=0, status=status) for status in set(STATUSES) - {"ok"}]
    df = frame(row(), *failed)
    assert choices(tk.best(df)) == choices(tk.frontier(df)) == ["eager fp32"]


@pytest.mark.parametrize("function", [tk.best, tk.frontier])
def test_emulated_rows_take_part_only_when_asked(function):
    df = frame(row(), row("onnxruntime", "fp16", 3, emulated=True))
    assert choices(function(df)) == ["eager fp32"]
    assert choices(function(df, emulated=True)) == ["onnxruntime fp16"]


@pytest.mark.parametrize(
    "difference",
    [
        {"case": "norm"},
        {"case_key": "other weights"},
        {"distribution": "uniform"},
        {"mode": "train"},
        {"machine": "Another CPU"},
        {"device": "cuda:0"},
        {"threads": 4},
    ],
    ids=lambda difference: next(iter(difference)),
)
def test_rows_measured_differently_are_never_ranked_together(difference):
    df = frame(row(), row("inductor", speedup=5, error=0, **difference))
    assert choices(tk.best(df)) == choices(tk.frontier(df)) == ["eager fp32", "inductor fp32"]


def test_one_case_under_two_names_is_ranked_together():
    df = frame(
        row(case="Net #2", case_key="k"), row("inductor", speedup=2, case="Net", case_key="k")
    )
    assert choices(tk.best(df)) == ["inductor fp32"]


def test_the_paired_speedup_outranks_latency():
    df = frame(row("a", speedup=2, latency_ms=9), row("b", latency_ms=1), row("c", speedup=None))
    df.loc[2, "latency_ms"] = 0.1
    assert choices(tk.best(df)) == ["a fp32"]


def test_latency_ranks_a_case_that_has_no_speedup():
    df = frame(
        row("a", speedup=None, latency_ms=2), row("b", speedup=None, latency_ms=1, error=1e-3)
    )
    assert choices(tk.best(df)) == ["b fp32"]
    assert choices(tk.frontier(df)) == ["b fp32", "a fp32"]


def test_the_newest_run_of_a_trial_counts_wherever_it_stands():
    df = frame(row("a", speedup=1.5, minute=5), row("a", speedup=9), row("b", speedup=2))
    assert choices(tk.best(df)) == ["b fp32"]


def test_a_new_failure_withdraws_an_old_success():
    df = frame(row(), row("a", speedup=9), refused("a", status="crash", minute=1))
    assert choices(tk.best(df)) == ["eager fp32"]


def test_a_run_on_another_machine_replaces_nothing():
    df = frame(row(), row(minute=1, machine="Another CPU"))
    assert list(tk.best(df)["machine"]) == ["Test CPU", "Another CPU"]


def test_frontier_matches_a_search_of_all_pairs():
    draw = random.Random(0)
    rows = [
        row(f"b{n}", speedup=draw.randint(1, 8), error=draw.randint(0, 8), case=f"case{n % 12}")
        for n in range(240)
    ]

    def beats(a, b):
        ahead = (a["speedup"] - b["speedup"], b["error"] - a["error"])
        return a["case"] == b["case"] and min(ahead) >= 0 and max(ahead) > 0

    expected = {b["backend"] for b in rows if not any(beats(a, b) for a in rows)}
    assert set(tk.frontier(frame(*rows))["backend"]) == expected


def test_a_frame_with_few_columns_and_a_repeated_index_works():
    df = pd.DataFrame(
        {"case": list("aabb"), "status": "ok", "latency_ms": [1, 2, 4, 3], "mine": list("wxyz")},
        index=[7, 7, 8, 8],
    )
    before = df.copy()
    pd.testing.assert_frame_equal(tk.best(df), df.iloc[[0, 3]])
    pd.testing.assert_frame_equal(df, before)


def test_a_loaded_store_ranks_the_same_after_a_trip_through_csv(tmp_path):
    emulated = row("ort", "fp16", 9, emulated=True)
    df = tk.load(write_store(tmp_path / "s.db", *LADDER, refused("ort"), emulated))
    again = pd.read_csv(io.StringIO(df.to_csv(index=False)))
    expected = ["inductor bf16", "inductor fp16", "inductor fp32", "eager fp32"]
    assert choices(tk.frontier(df)) == choices(tk.frontier(again)) == expected
    assert tk.best(df).dtypes.equals(df.dtypes)


@pytest.mark.parametrize("function", [tk.best, tk.frontier])
def test_nothing_to_rank_gives_an_empty_frame_of_the_same_columns(function, tmp_path):
    for df in (pd.DataFrame(), tk.load(write_store(tmp_path / "s.db")), frame(refused("a"))):
        assert function(df).empty
        assert list(function(df)) == list(df)


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda df: tk.best(df, metric="eror"), "did you mean 'error'"),
        (lambda df: tk.frontier(df, metric="speedup"), "Unknown metric"),
        (lambda df: tk.best(df, -1), "budget must be"),
        (lambda df: tk.best(df, float("nan")), "budget must be"),
        (lambda df: tk.best(df, "1e-3"), "budget must be"),
        (lambda df: tk.best(df, emulated="no"), "True or False"),
        (lambda df: tk.best("runs.db"), "Expected a DataFrame"),
        (lambda df: tk.best(df.drop(columns="status")), "no column 'status'"),
        (lambda df: tk.frontier(df.drop(columns="error")), "no column 'error'"),
        (lambda df: tk.best(df.drop(columns=["speedup", "latency_ms"])), "no column to rank by"),
        (lambda df: tk.best(df.assign(speedup="fast")), "'speedup' must hold float"),
    ],
)
def test_a_wrong_call_says_what_is_wrong(call, complaint):
    with pytest.raises(tk.UsageError, match=complaint):
        call(frame(*LADDER))
