import pytest

from tests.analysis.rows import frame, refused, row
from toolkit.analysis import wording
from toolkit.analysis.groups import complete, current
from toolkit.analysis.recommendations import recommend


def recommended(*rows, budget=None):
    return recommend(current(complete(frame(*rows))), budget)


@pytest.mark.parametrize(
    ("rows", "caveats"),
    [
        ([row(), row("a", speedup=2)], []),
        ([row(), row("a", speedup=0.5)], []),
        ([row(), row("a", speedup=1.01)], ["tied with eager fp32"]),
        ([row("a", speedup=1.01)], ["tied with eager fp32"]),
        ([row(), row("a", speedup=0.99)], ["tied with a fp32"]),
        ([row(), row("a", speedup=2), row("b", speedup=1.95)], ["tied with b fp32"]),
        ([row(speedup_high=5), row("a", speedup=2)], []),
        ([row("a", speedup=0.5)], ["slower than eager fp32"]),
        ([row(inconclusive=True)], ["inconclusive timing"]),
        ([row(weak_check=True)], ["weak check: a wrong answer would have passed too"]),
        ([row(speedup=None, latency_ms=1)], ["no speed-up to rank by, so ranked by latency"]),
        (
            [row(within_tolerance=True), row("a", speedup=2, within_tolerance=False)],
            ["misses your tolerance (eager fp32 is the fastest to meet it)"],
        ),
    ],
)
def test_an_answer_carries_exactly_the_doubts_that_apply(rows, caveats):
    assert [list(map(str, pick.caveats)) for pick in recommended(*rows)] == [caveats]


def test_a_case_without_an_answer_says_why():
    rows = refused("a"), refused("b"), row("c", emulated=True), row("d", error=0.1)
    (pick,) = recommended(*rows, budget=1e-3)
    assert pick.row is None
    assert pick.caveats_text == "2 unsupported, 1 emulated, 1 over the error budget"


def test_titles_add_only_what_tells_cases_apart():
    found = recommended(
        row(case="a"),
        row(case="a", distribution="uniform"),
        row(case="b", distribution="given"),
        row(case="b", distribution="given", mode="train"),
        row(case="c", case_key="one"),
        row(case="c", case_key="two"),
    )
    assert [pick.title for pick in found] == [
        "a (normal)",
        "a (uniform)",
        "b",
        "b (train)",
        "c (variant 1)",
        "c (variant 2)",
    ]
    assert [a.title for a in recommended(row(), row(threads=4))][1] == "conv (threads=4)"


@pytest.mark.parametrize(
    ("low", "speedup", "high", "texts"),
    [
        (1.6417, 1.6641, 1.6827, ("1.66x", "1.64-1.69")),
        (5.9733, 6.1228, 6.2649, ("6.1x", "5.9-6.3")),
        (0.09995, 0.10181, 0.10526, ("0.102x", "0.099-0.106")),
        (101.0, 123.4, 140.2, ("123x", "101-141")),
    ],
)
def test_a_speedup_has_the_digits_that_its_interval_justifies(low, speedup, high, texts):
    values = {"speedup_low": low, "speedup": speedup, "speedup_high": high}
    assert (wording.speedup_text(values), wording.interval_text(values)) == texts


def test_a_noisy_latency_loses_a_digit():
    def text(value, noisy):
        return wording.latency_text({"latency_ms": value, "inconclusive": noisy})

    assert [text(0.035446, False), text(0.035446, True)] == ["0.0354", "0.035"]
    assert [text(1234.5, False), text(9.996, False)] == ["1230", "10.0"]
