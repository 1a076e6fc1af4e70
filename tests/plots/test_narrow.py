import itertools

import plotly.graph_objects as go
import pytest

import toolkit as tk
from tests.analysis.rows import frame, row
from toolkit.plots.narrow import stacked

NAME = "a&b<c>" * 12
ROWS = frame(
    *(
        row(backend, speedup=n + 1, case=NAME + str(n), compile_s=1.0, baseline_ms=1.0)
        for backend in ("eager", "inductor")
        for n in range(3)
    )
)
FIGURES = {
    "tradeoff": lambda: tk.plots.tradeoff(ROWS),
    "matrix": lambda: tk.plots.matrix(ROWS),
    "payback": lambda: tk.plots.payback(ROWS),
    "comparison": lambda: tk.plots.comparison(tk.compare(ROWS, ROWS)),
}


@pytest.mark.parametrize("name", FIGURES)
def test_each_panel_gets_the_whole_width_and_keeps_its_data(name):
    wide = FIGURES[name]()
    narrow = go.Figure(stacked(wide.to_plotly_json(), 340))
    assert {axis.domain for axis in narrow.select_xaxes()} == {(0, 1)}
    spans = sorted(axis.domain for axis in narrow.select_yaxes())
    assert len(spans) == len(list(wide.select_xaxes()))
    assert all(below[1] < above[0] for below, above in itertools.pairwise(spans))
    assert [(t.x, t.y) for t in narrow.data] == [(t.x, t.y) for t in wide.data]
    assert all((t.xaxis or "x")[1:] == (t.yaxis or "y")[1:] for t in narrow.data)


def test_a_wrapped_name_stays_text():
    wide = tk.plots.matrix(ROWS)
    names = stacked(wide.to_plotly_json(), 340)["layout"]["yaxis"]["ticktext"]
    assert [name.replace("<br>", "") for name in names] == list(wide.layout.yaxis.ticktext)
    lines = [line for name in names for line in name.split("<br>")]
    assert len(lines) > len(names) and all(line.count("&") == line.count(";") for line in lines)
