"""Whether the message is true of each outcome, on made-up results."""

from dataclasses import replace

import pandas as pd
import pytest
import torch

import toolkit as tk
from tests.tuning.test_policy import candidate
from toolkit.analysis.groups import complete
from toolkit.analysis.wording import records
from toolkit.tuning.budget import Budget
from toolkit.tuning.candidates import Result
from toolkit.tuning.policy import Standings
from toolkit.tuning.search import Findings
from toolkit.tuning.split import split_data
from toolkit.tuning.summary import summarise

BUDGET = Budget(0.01, "score_drop")


def result(text, speedup=1.0, drop=0.0, budget=BUDGET, **columns):
    backend, precision = text.split()
    row = {"backend": backend, "precision": precision, "options": "{}", "status": "ok"}
    row |= {"speedup": speedup, "speedup_low": 0.9 * speedup, "speedup_high": 1.1 * speedup}
    row |= {"score_drop": drop, "score_drop_low": drop - 0.03, "score_drop_high": drop + 0.03}
    row |= {"case_key": "k", "latency_ms": 1.0, "error": 1e-3, "score": 0.9, "examples": 8}
    (row,) = records(complete(pd.DataFrame([row | columns])))
    return Result(candidate(text), row, budget.cost(row), 1)


def message(confirmed, *searched, budget=BUDGET, calibrates_on_data=False, stopped=""):
    data = list(torch.randn(8, 2, 1))
    case = tk.Case(torch.abs, data[0], data=data, calibration=data if calibrates_on_data else None)
    split = split_data(case, 100)
    results = {one.candidate: one for one in (result("eager fp32", budget=budget), *searched)}
    standings = Standings(budget, True, results=results)
    cases = {"k": split.confirming(split.search, 100)}
    findings = Findings(standings, split, confirmed, cases=cases, stopped=stopped)
    return summarise(findings, confirmed, met=True)


@pytest.mark.parametrize(
    ("speedup", "start"),
    [(1.5, "The fastest within"), (1.05, "Nothing surely beats"), (0.8, "Nothing beats")],
)
def test_the_verdict_follows_the_confirmed_speed_and_not_the_searchs(speedup, start):
    found = message(result("openvino fp32", speedup), result("openvino fp32", 1.5))
    assert found.startswith(start)


@pytest.mark.parametrize(("speedup", "is_named"), [(2.3, False), (3, True)])
def test_another_candidate_is_called_faster_only_if_the_intervals_are_apart(speedup, is_named):
    choice = result("openvino fp32", 2)
    found = message(choice, choice, result("inductor fp32", speedup))
    assert ("inductor fp32 was faster" in found) == is_named


def test_a_search_that_was_stopped_speaks_only_of_what_it_tried():
    found = message(result("eager fp32"), result("inductor fp32", 0.5), stopped="time")
    assert found.startswith("Nothing tried beats eager fp32")


def test_candidates_that_gave_no_speed_are_named_and_not_called_slower():
    failed = result("openvino fp32", status="unsupported"), result("eager fp16", emulated=True)
    found = message(result("eager fp32"), *failed)
    assert found.startswith("Nothing but eager fp32 gave a usable result")
    assert "openvino fp32 (unsupported), eager fp16 (emulated)" in found


def test_a_faster_candidate_that_misses_only_for_lack_of_data_is_named():
    budget = replace(BUDGET, metric="score_drop_high")
    fast = result("openvino int8", 3, budget=budget)
    found = message(result("eager fp32", budget=budget), fast, budget=budget)
    assert "openvino int8 was faster" in found and "give more data" in found


@pytest.mark.parametrize("precision", ["int8", "fp32"])
def test_calibrating_on_the_held_out_data_is_disclosed_where_it_matters(precision):
    choice = result(f"openvino {precision}", 2)
    found = message(choice, choice, calibrates_on_data=True)
    assert ("also set its ranges" in found) == (precision == "int8")
