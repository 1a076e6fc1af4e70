import json
import math

import pytest

import toolkit as tk
from tests.analysis.rows import frame, row
from toolkit.analysis.groups import TITLE, complete, current
from toolkit.analysis.parameters import swept
from toolkit.analysis.payback import break_even
from toolkit.analysis.selection import Results
from toolkit.analysis.verdict import verdict
from toolkit.analysis.wording import records
from toolkit.base.rows import STATUSES


def rows_of(*rows):
    return current(complete(frame(*rows)))


def results(*rows, **options):
    return Results(complete(frame(*rows)), **options)


def test_the_newest_row_counts_among_the_chosen_runs():
    both = results(row(speedup=2), row(speedup=3, minute=1))
    assert (list(both.select({}).rows["speedup"]), both.select({}).superseded) == ([3], 1)
    assert list(both.select({"run_id": ["run0"]}).rows["speedup"]) == [2]


def test_a_number_is_filtered_by_its_text_and_a_stale_value_matches_nothing():
    both = results(row(), row(threads=4))
    assert list(both.select({"threads": ["4"], "mode": []}).rows["threads"]) == [4]
    assert both.select({"threads": ["many"]}).rows.empty


def test_the_newest_runs_cases_come_first_in_their_own_order():
    rows = (row(case="a"), row(case="b", minute=1), row(case="c", minute=1))
    assert list(results(*rows, newest_run_first=True).select({}).cases["case"]) == ["b", "c", "a"]


def test_a_page_keeps_the_titles_that_tell_its_cases_from_those_on_other_pages():
    selection = results(row(), row(distribution="uniform"), row(case="b", machine="M2")).select({})
    page = selection.of(selection.groups[:1])
    assert list(page[TITLE]) == ["conv (normal, Test CPU)"]
    assert "conv (normal, Test CPU)" in tk.plots.tradeoff(page).layout.annotations[0].text


def test_an_untimed_repeat_replaces_a_timed_row_only_with_another_verdict():
    def explained(status, minute):
        return row(speedup=None, minute=minute, tool="explain", status=status)

    timed = row(speedup=2, tool="sweep")
    assert list(tk.best(frame(timed, explained("ok", 1)))["speedup"]) == [2]
    assert tk.best(frame(timed, explained("inaccurate", 1))).empty
    assert len(tk.best(frame(timed, explained("crash", 1), explained("ok", 2)))) == 1


def variant(name, family="net", **params):
    changes = {key: params.pop(key) for key in ("mode", "machine") if key in params}
    return row(case=name, family=family, params=json.dumps(params), **changes)


def labels(found):
    return {
        name: {s.title: [v.label for v in s.values.values()] for s in found[name]} for name in found
    }


def test_a_series_holds_only_cases_that_differ_in_one_parameter():
    found = swept(
        rows_of(
            variant("a", n=1, k=3, inputs={"x": [1]}),
            variant("b", n=2, k=3, inputs={"x": [2]}),
            variant("c", n=4, k=5, inputs={"x": [4]}),
            variant("d", n=8, k=3, inputs={"x": [8]}, mode="backward"),
            variant("e", n=9, k=3, inputs={"x": [9]}, machine="M2"),
        )
    )
    assert labels(found) == {"n": {"net (Test CPU, cpu)": ["1", "2"]}}


def test_own_models_are_joined_only_if_their_names_differ_by_their_sizes():
    sizes = {"mlp-8": 8, "mlp-64": 64, "resnet18": 2, "resnet50": 4}
    cases = [variant(name, "custom", inputs={"x": [n, 3]}) for name, n in sizes.items()]
    assert labels(swept(rows_of(*cases))) == {"inputs": {"mlp-*": ["8x3", "64x3"]}}


def test_the_versions_of_an_edited_case_file_are_no_series():
    same = {"file": "m.py", "inputs": {"x": [4]}}
    versions = [variant("m", "file", sha256=text, **same) | {"case_key": text} for text in "ab"]
    assert swept(rows_of(*versions)) == {}


def test_compiling_pays_when_the_saved_time_equals_its_cost():
    timed = {"compile_s": 2.0, "baseline_ms": 10.0}
    rows = rows_of(
        row("a", speedup=2, speedup_low=1.25, speedup_high=5, **timed),
        row("b", speedup=0.5, **timed),
        row("c", speedup=1.01, **timed),
        row("d", speedup=9, status="inaccurate", **timed),
        row(compile_s=0.0, baseline_ms=10.0),
    )
    found = break_even(rows)
    assert list(found["outlook"]) == ["pays", "never", "undecided"]
    # 400 calls take 4 s eagerly, and 2 s + 2 s compiled.
    assert list(found["calls"]) == [400, math.inf, math.inf]
    assert list(found.iloc[0][["calls_low", "calls_high"]]) == pytest.approx([250, 1000])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"speedup": 2}, "It is faster than eager fp32 (2.00x, 95% interval 1.96-2.04)."),
        ({"speedup": 0.5}, "It is slower than eager fp32 (0.50x"),
        ({"speedup": 1.01}, "cannot be told from"),
        ({"speedup": None}, "It was not timed."),
        ({"error": 0.0}, "matches float64 exactly"),
        ({"emulated": True}, "not the numbers of fp32"),
        ({"status": "inaccurate", "excess": 725.0}, "is wrong: its error is 720 times"),
        ({"status": "crash", "stage": "compile", "error": None}, "at the compile stage"),
    ],
)
def test_the_verdict_says_what_happened(changes, words):
    assert words in verdict(records(rows_of(row("mine", **changes)))[0])


def test_each_status_has_its_own_verdict_and_only_ok_is_praised():
    texts = [verdict(records(rows_of(row("a", speedup=9, status=s)))[0]) for s in STATUSES]
    assert len(set(texts)) == len(STATUSES)
    assert not any(
        "faster" in text or "correct" in text or "ended as" in text for text in texts[1:]
    )
