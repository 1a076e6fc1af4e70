import json
import math

import pandas as pd
import pytest

import toolkit as tk
from tests.analysis.rows import frame, refused, row, write_store

HOSTILE = "<a href='x'>$x$</a>"
MEASURED = {"flops": 2e6, "bytes": 1e5, "peak_gflops": 100.0, "peak_gbps": 10.0}
MEASURED |= {"compile_s": 2.0, "baseline_ms": 10.0, "excess": 0.5}


def drawn(figure, name):
    return [t for t in figure.data if t.name == name and t.x[0] is not None]


def words(figure):
    return " ".join(note.text.replace("<br>", " ") for note in figure.layout.annotations)


def sized(size, *arguments, **changes):
    params = json.dumps({"hidden": size})
    return row(*arguments, **{"case": f"n{size}", "family": "net", "params": params} | changes)


def cells(figure):
    """Each cell's text and colour, by its case and precision."""
    found = {}
    for heat, _, texts in zip(
        *[iter(t for t in figure.data if t.showlegend is False)] * 3, strict=True
    ):
        across, down = (
            figure.layout[f"{a[0]}axis{a[1:]}"].ticktext for a in (heat.xaxis, heat.yaxis)
        )
        for x, y, text in zip(texts.x, texts.y, texts.text, strict=True):
            share = heat.z[y][x] / heat.zmax
            found[down[y], across[x]] = text, next(c for end, c in heat.colorscale if end > share)
    return found


def test_the_budget_moves_the_named_choice():
    df = frame(row(), row("a", "fp16", 3, 1e-3), row("b", "fp16", 9, 1e-4, emulated=True))
    assert "fastest: a fp16, 3.0x" in words(tk.plots.tradeoff(df))
    assert "fastest: eager fp32" in words(tk.plots.tradeoff(df, budget=1e-4))
    assert "no ok choice within the budget" in words(tk.plots.tradeoff(df, budget=0))
    with pytest.raises(tk.UsageError, match="budget"):
        tk.plots.tradeoff(df, budget=-1)


@pytest.mark.parametrize("other", [{"machine": "M2"}, {"threads": 8}, {"mode": "backward"}])
def test_rows_of_other_conditions_get_a_frontier_of_their_own(other):
    figure = tk.plots.tradeoff(frame(row(), row("a", speedup=9, error=1e-9, **other)))
    frontiers = [t for t in figure.data if t.mode == "lines+markers" and t.x[0] is not None]
    assert [(t.xaxis, t.x) for t in frontiers] == [("x", (1,)), ("x2", (9,))]


def test_the_matrix_colours_a_loss_as_deeply_as_a_win_and_hides_a_wrong_answers_speed():
    df = frame(
        row(),
        row(precision="fp16", speedup=4),
        row(precision="bf16", speedup=0.25, emulated=True),
        row(case="norm", speedup=9, status="inaccurate"),
        refused("eager", "bf16", case="norm"),
    )
    found = cells(tk.plots.matrix(df, "speedup"))
    assert {place: text for place, (text, _) in found.items()} == {
        ("conv", "fp32"): "1.00x",
        ("conv", "fp16"): "4.0x",
        ("conv", "bf16"): "0.25x*",
        ("norm", "fp32"): "wrong",
        ("norm", "bf16"): "unsupp.",
    }
    win, loss = (found["conv", name][1].rsplit(",", 1) for name in ("fp16", "bf16"))
    assert win[0] != loss[0] and win[1] == loss[1]
    assert len({colour for _, colour in found.values()}) == 5


def test_a_wide_matrix_wraps_and_keeps_every_cell():
    rows = [row(f"b{n}", name) for n in range(9) for name in ("fp32", "fp16", "bf16")]
    texts = [t for t in tk.plots.matrix(frame(*rows)).data if t.customdata]
    assert len(texts) == 2
    assert sorted(key for t in texts for _, key in t.customdata) == sorted(
        r["trial_key"] for r in rows
    )


def test_scaling_joins_one_choice_across_the_parameter_in_each_mode():
    df = frame(
        sized(64, "a", speedup=3),
        sized(8, "a", speedup=0.5),
        *(sized(n, "a", speedup=7, mode="backward") for n in (8, 64)),
    )
    lines = drawn(tk.plots.scaling(df, "hidden", "speedup"), "a fp32")
    assert [(line.x, line.y) for line in lines] == [((8, 64), (0.5, 3)), ((8, 64), (7, 7))]
    with pytest.raises(tk.UsageError, match="hidden"):
        tk.plots.scaling(df, "hiden")


def test_dynamic_shapes_are_placed_by_size_and_runs_stay_apart(tmp_path):
    def shapes(*latencies):
        pairs = zip(("32x8", "4x8"), latencies, strict=False)
        return {"shapes": [{"shape": s, "status": "ok", "latency_ms": ms} for s, ms in pairs]}

    rows = (row(details=shapes(8, 1)), row(minute=1, machine="M2", details=shapes(80, 10)))
    store = write_store(tmp_path / "s.db", *rows, row(case="static", details=shapes(5)))
    lines = drawn(tk.plots.scaling(tk.load(store, "shapes"), y="latency_ms"), "eager fp32")
    assert [(line.x, line.y) for line in lines] == [((32, 256), (1, 8)), ((32, 256), (10, 80))]


def test_the_roofline_has_each_machines_own_roof():
    faster = MEASURED | {"peak_gflops": 900.0, "machine": "M2"}
    figure = tk.plots.roofline(frame(row(speedup=2, **MEASURED), row(**faster)))
    first, second = drawn(figure, "eager")
    assert (first.x, first.y, second.xaxis) == ((20,), (4,), "x2")
    assert "4% of its compute ceiling" in first.hovertext[0]
    roofs = {t.xaxis: t for t in figure.data if t.mode == "lines" and t.xaxis}
    assert (10, 100) in zip(roofs["x"].x, roofs["x"].y, strict=True)
    assert (90, 900) in zip(roofs["x2"].x, roofs["x2"].y, strict=True)


def test_a_trial_that_never_pays_is_drawn_too():
    df = frame(row("a", speedup=2, **MEASURED), row("b", speedup=0.5, **MEASURED), refused("c"))
    figure = tk.plots.payback(df)
    (never,) = drawn(figure, "b")
    assert drawn(figure, "a")[0].x == (400,)
    assert figure.layout.xaxis2.ticktext[round(never.x[0])] == "never: slower"
    assert "1 of 3 compiled rows not drawn: 1 unsupported" in words(figure)


def test_eager_with_cuda_graphs_has_a_time_to_pay_back_and_plain_eager_has_none():
    graphed = row(speedup=2, options={"cuda_graphs": True}, **MEASURED)
    figure = tk.plots.payback(frame(graphed, row(compile_s=0.0), refused("eager", "bf16")))
    assert drawn(figure, "eager:cuda_graphs=true")[0].x == (400,)
    assert "not drawn" not in words(figure)


def test_samples_show_each_pairs_ratio_and_their_median():
    df = pd.DataFrame({"pair": [0, 1, 2], "baseline_ms": [2, 6, 9], "latency_ms": [1, 2, 1]})
    figure = tk.plots.samples(df)
    assert drawn(figure, "ratio")[0].y == (2, 3, 9)
    assert figure.layout.shapes[-1].y0 == 3


def test_outputs_keep_the_failed_tensor_among_hundreds():
    df = pd.DataFrame({"tensor": [f"t{n}" for n in range(300)], "status": "ok", "error": 1e-7})
    df.loc[299, ["status", "error"]] = ["nonfinite", math.inf]
    figure = tk.plots.outputs(df)
    assert figure.layout.yaxis.ticktext[drawn(figure, "nonfinite")[0].y[0]] == "t299"
    assert "40 of 300" in words(figure)


def test_residuals_show_where_a_planted_error_lies():
    record = {
        "tensor": "output",
        "dims": [2, 3],
        "worst_index": [1, 2],
        "histogram": {"exact": 3, "nonfinite": 1, "log10_edges": [-7, -6, 0], "counts": [1, 1]},
        "profiles": [[None, 0.5], [None, 1e-7, 0.5]],
        "plane": {"axes": [0, 1], "values": [[None, 1e-7, 0], [0, 0, 0.5]]},
    }
    texts = {
        name: value if name == "tensor" else json.dumps(value) for name, value in record.items()
    }
    figure = tk.plots.residuals(pd.DataFrame([texts]))
    assert "3 of 6 entries exact, 1 NaN or Inf, worst at [1, 2]" in words(figure)
    *_, plane, crosses = figure.data
    assert plane.hovertext[1][2] == "axis 0, index 1; axis 1, index 2: 5.0e-01"
    assert (crosses.x, crosses.y) == ((0,), (0,))


@pytest.mark.parametrize("name", ["outputs", "samples", "residuals"])
def test_a_figure_of_one_trial_refuses_anything_else(name, tmp_path):
    details = {name: [{"shape": "4"}]}
    store = write_store(tmp_path / "s.db", row(details=details), row("a", details=details))
    with pytest.raises(tk.UsageError, match="2 trials"):
        getattr(tk.plots, name)(tk.load(store, name))
    with pytest.raises(tk.UsageError, match=f'load\\(store, "{name}"\\)'):
        getattr(tk.plots, name)(tk.load(store))


@pytest.mark.parametrize("name", ["matrix", "scaling", "roofline", "payback"])
def test_names_stay_text_and_nothing_to_draw_is_said(name):
    draw = getattr(tk.plots, name)
    named = {"family": HOSTILE, "message": HOSTILE, **MEASURED}
    rows = [
        sized(n, HOSTILE, HOSTILE, 2, case=f"{HOSTILE}{n}", trial_key=f"{n}", **named)
        for n in (1, 2)
    ]
    figure = draw(frame(*rows))
    for trace in figure.data:
        trace.legendgroup = None  # It is never shown.
    shown = json.dumps(figure.to_dict()["data"]) + str(figure.layout)
    assert "&lt;a href" in shown and "<a href" not in shown and "$" not in shown
    assert words(draw(pd.DataFrame())).startswith("Nothing to draw.")


def test_a_plug_in_keeps_its_colour_when_others_are_filtered_out():
    both = tk.plots.tradeoff(frame(row("iree"), row("tvm")))
    alone = tk.plots.tradeoff(frame(row("tvm")))
    assert drawn(both, "tvm")[0].marker.color == drawn(alone, "tvm")[0].marker.color
