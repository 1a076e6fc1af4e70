import math

import pytest

import toolkit as tk
from tests.analysis.rows import frame, row
from toolkit.plots.comparison_figure import MOST_LINES, comparison


def test_regressions_come_first_with_their_ratio_and_names_stay_text():
    old = frame(row("a", speedup=2.0), row("b", speedup=2.0, case="<i>x"), row("gone"))
    new = frame(row("a", speedup=2.0), row("b", speedup=1.0, case="<i>x"))
    figure = comparison(tk.compare(old, new))
    (slower,) = [t for t in figure.data if t.name == "worse or slower" and t.hovertext]
    assert (slower.x, slower.y) == (pytest.approx((0.5,)), (0,))
    assert "&lt;i&gt;x, b fp32" in figure.layout.yaxis.ticktext[0]
    assert "1 of 3 trials not drawn" in figure.layout.annotations[0].text


def test_zero_and_infinite_errors_get_places_of_their_own():
    broken = row("a", status="nonfinite", error=math.inf)
    figure = comparison(tk.compare(frame(row("a", error=0.0)), frame(broken)))
    ticks = dict(zip(figure.layout.xaxis2.tickvals, figure.layout.xaxis2.ticktext, strict=True))
    (tail,) = [trace for trace in figure.data if trace.mode == "lines"]
    assert [ticks[x] for x in tail.x[:2]] == ["0", "inf"]


def test_too_many_trials_none_and_the_wrong_frame():
    many = frame(*(row(case=str(number)) for number in range(MOST_LINES + 5)))
    assert len(comparison(tk.compare(many, many)).layout.yaxis.ticktext) == MOST_LINES
    apart = comparison(tk.compare(frame(row("a")), frame(row("b"))))
    assert "2 not compared" in apart.layout.annotations[0].text
    with pytest.raises(tk.UsageError, match="compare"):
        comparison(many)
