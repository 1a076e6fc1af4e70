import math

import pandas as pd
import pytest

import toolkit as tk
from tests.analysis.rows import frame, refused, row
from toolkit.base.precisions import PRECISIONS
from toolkit.plots.points import MOST_PANELS


def drawn(figure, name):
    """The traces of that name that hold data, unlike legend entries."""
    return [t for t in figure.data if t.name == name and t.x[0] is not None]


def frontiers(figure):
    return [list(t.x) for t in figure.data if t.mode == "lines+markers" and t.x[0] is not None]


def words(figure):
    return " ".join(note.text.replace("<br>", " ") for note in figure.layout.annotations)


def test_a_row_is_drawn_at_its_speedup_and_error_with_its_interval():
    figure = tk.plots.tradeoff(frame(row("a", "fp16", 2, 1e-3, speedup_low=1.9, speedup_high=2.05)))
    (trace,) = drawn(figure, "a")
    assert (trace.x, trace.y) == ((2,), (1e-3,))
    assert trace.error_x.arrayminus + trace.error_x.array == pytest.approx((0.1, 0.05))
    assert figure.layout.xaxis.type == figure.layout.yaxis.type == "log"
    baseline, slower = figure.layout.shapes
    assert (slower.x0, slower.x1) == pytest.approx((10 ** figure.layout.xaxis.range[0], 1))
    assert baseline.x0 == baseline.x1 == 1
    assert figure.layout.xaxis.range[0] < 0 < math.log10(2.05) < figure.layout.xaxis.range[1]


def test_an_error_of_zero_sits_on_a_tick_of_its_own():
    figure = tk.plots.tradeoff(frame(row("exact", error=0), row("close", error=1e-7)))
    (place,) = drawn(figure, "exact")[0].y
    axis = figure.layout.yaxis
    assert dict(zip(axis.tickvals, axis.ticktext, strict=True))[place] == "0"
    assert 10 ** axis.range[0] < place < 1e-7


@pytest.mark.parametrize("doubt", ["emulated", "weak_check", "inconclusive"])
def test_a_doubtful_row_is_hollow_and_off_the_frontier(doubt):
    figure = tk.plots.tradeoff(frame(row(), row("a", speedup=5, error=1e-9, **{doubt: True})))
    assert drawn(figure, "a")[0].marker.symbol == ("circle-open",)
    assert drawn(figure, "eager")[0].marker.symbol == ("circle",)
    assert frontiers(figure) == [[1]]


def test_a_failed_row_is_a_cross_and_off_the_frontier():
    figure = tk.plots.tradeoff(frame(row(), row("a", speedup=5, status="inaccurate")))
    (cross,) = drawn(figure, "not ok")
    assert cross.marker.symbol == "x-thin"
    assert "inaccurate" in cross.hovertext[0]
    assert not drawn(figure, "a")
    assert frontiers(figure) == [[1]]


def test_each_case_has_its_own_panel_and_frontier():
    df = frame(
        row(),
        row("a", "fp16", 3, 1e-3),
        row("b", "fp16", 2, 1e-2),
        row("a", speedup=9, error=1e-9, case="norm"),
    )
    figure = tk.plots.tradeoff(df)
    assert frontiers(figure) == [[3, 1], [9]]
    assert [trace.xaxis for trace in drawn(figure, "a")] == ["x", "x2"]


def test_rows_that_cannot_be_drawn_are_counted():
    df = frame(
        row(speedup=7),
        row(minute=1),
        refused("a"),
        refused("b"),
        row("c", error=math.inf, status="nonfinite"),
    )
    figure = tk.plots.tradeoff(df)
    assert "4 of 5 rows not drawn: 2 unsupported, 1 nonfinite, 1 superseded" in words(figure)
    assert drawn(figure, "eager")[0].x == (1,)


def test_cases_beyond_the_last_panel_are_counted():
    figure = tk.plots.tradeoff(frame(*(row(case=f"c{n}") for n in range(MOST_PANELS + 2))))
    assert len(drawn(figure, "eager")) == MOST_PANELS
    assert f"2 of {MOST_PANELS + 2} rows not drawn" in words(figure)


def test_backends_differ_in_colour_and_precisions_in_shape():
    rows = [row(backend, name) for backend in ("eager", "inductor", "mine") for name in PRECISIONS]
    figure = tk.plots.tradeoff(frame(*rows, row("inductor", options={"mode": "max-autotune"})))
    names = ("eager", "inductor", "mine", "inductor:mode=max-autotune")
    assert len({drawn(figure, name)[0].marker.color for name in names}) == 4
    assert len(set(drawn(figure, "eager")[0].marker.symbol)) == len(PRECISIONS)
    assert {*names, *PRECISIONS} <= {t.name for t in figure.data if t.showlegend is not False}


def test_a_backend_keeps_its_colour_when_others_are_filtered_out():
    both = tk.plots.tradeoff(frame(row(), row("inductor")))
    alone = tk.plots.tradeoff(frame(row("inductor")))
    assert drawn(both, "inductor")[0].marker.color == drawn(alone, "inductor")[0].marker.color


def test_names_and_messages_stay_text():
    figure = tk.plots.tradeoff(frame(row(case="<i>$x$</i>\x1b", message="<a href='x'>y</a>")))
    assert r"&lt;i&gt;&#36;x&#36;&lt;/i&gt;\x1b" in words(figure)
    assert "&lt;a href" in drawn(figure, "eager")[0].hovertext[0]


def test_a_frame_of_only_the_plotted_columns_works():
    df = pd.DataFrame({"backend": ["a"], "status": ["ok"], "error": [1e-3], "speedup": [2.0]})
    assert drawn(tk.plots.tradeoff(df), "a")[0].x == (2,)


def test_nothing_to_draw_is_said():
    assert words(tk.plots.tradeoff(pd.DataFrame())) == "Nothing to draw."
    assert "1 built" in words(tk.plots.tradeoff(frame(refused("tensorrt", status="built"))))


@pytest.mark.parametrize("other", [{"distribution": "uniform"}, {"machine": "M2"}, {"seed": 1}])
def test_a_case_is_drawn_when_its_namesake_has_nothing_to_draw(other):
    lost = refused("a", status="crash", case_key="another", **other)
    figure = tk.plots.tradeoff(frame(lost, row(), row("a", speedup=2)))
    assert "fastest: a fp32, 2.00x" in words(figure)
