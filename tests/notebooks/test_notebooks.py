"""Each notebook is run, and what its prose claims is checked on its own variables."""

import json
import math
import pickle
import re
from types import SimpleNamespace

import numpy as np
import pytest

from tests.analysis.rows import ROOT

FOLDER = ROOT / "notebooks"
NAMES = ["quickstart", "conv3d", "instance_norm", "fusion", "your_own_model", "unet"]
_PLOTLY = "application/vnd.plotly.v1+json"


@pytest.mark.parametrize("name", NAMES)
def test_a_notebook_stores_no_outputs_and_its_links_lead_somewhere(name):
    text = (FOLDER / f"{name}.ipynb").read_text()
    cells = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
    assert cells
    assert not any(cell["outputs"] or cell["execution_count"] for cell in cells)
    assert all((FOLDER / link).exists() for link in re.findall(r"\]\(([\w./]+)\)", text))


def test_every_notebook_is_tested():
    assert {path.stem for path in FOLDER.glob("*.ipynb")} == set(NAMES)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Execute a notebook. Gives the values of some names or expressions, and its `figures`."""
    nbclient = pytest.importorskip("nbclient", reason="needs nbclient")
    nbformat = pytest.importorskip("nbformat", reason="needs nbformat")
    monkeypatch.setenv("OPGAUGE_HOME", str(tmp_path))

    def execute(name, *names, **expressions):
        notebook = nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)
        plots = sum(cell.source.count("tk.plots.") for cell in notebook.cells)
        pairs = ", ".join(f"{k}={v}" for k, v in ({n: n for n in names} | expressions).items())
        keep = f"import pickle\nwith open('kept', 'wb') as file: pickle.dump(dict({pairs}), file)"
        notebook.cells.append(nbformat.v4.new_code_cell(keep))
        nbclient.execute(notebook, cwd=str(tmp_path), timeout=1800, startup_timeout=300)
        shown = [out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", [])]
        figures = [data[_PLOTLY] for data in shown if _PLOTLY in data]
        assert len(figures) == plots
        assert all(figure["data"] for figure in figures), "a figure had nothing to draw"
        return SimpleNamespace(figures=figures, **pickle.loads((tmp_path / "kept").read_bytes()))

    return execute


@pytest.mark.slow
def test_quickstart_deploys_the_fastest_choice_within_its_budget(run):
    seen = run("quickstart", "df", "choice", "deployed_error", built="tk.inference.compiles(model)")
    df = seen.df
    assert list(df.loc[df["precision"] == "fp32", "status"]) == ["ok", "ok"]
    points = sum(len(trace["x"]) for trace in seen.figures[0]["data"] if "error_x" in trace)
    assert points == df["speedup"].notna().sum()
    allowed = df[(df["status"] == "ok") & (df["error"] <= 1e-3)].query("not emulated")
    assert seen.choice["speedup"] == allowed["speedup"].max()
    assert seen.built == 1
    assert seen.deployed_error == pytest.approx(seen.choice["error"], rel=0.2, abs=1e-6)


@pytest.mark.slow
def test_conv3d_is_right_in_every_variant_and_across_its_range(run):
    seen = run("conv3d", "outputs", "variants", "dynamic", "shapes", "inside", "refusal")
    same = [(1, 4, *(math.ceil(size / stride) for size in (7, 13, 13))) for stride in (1, 2)]
    assert seen.outputs[2:4] == same
    assert list(seen.variants["status"]) == ["ok"] * 12

    rows = seen.dynamic.set_index("backend")
    assert tuple(rows.loc["onnxruntime", ["status", "compiles"]]) == ("ok", 1)
    engine = rows.loc["tensorrt"]
    assert engine["status"] in ("ok", "built", "unavailable")
    assert math.isnan(engine["error"]) == (engine["status"] != "ok")
    points = seen.shapes.query("backend == 'onnxruntime' and status == 'ok'")
    assert {"1x4x6x8x8", "2x4x6x16x16", "4x4x6x32x32"} < set(points["shape"])
    assert any(int(shape[-1]) % 2 for shape in points["shape"])
    assert tuple(seen.inside) == (3, 4, 3, 5, 11)
    assert "outside its range" in seen.refusal


@pytest.mark.slow
def test_instance_norm_is_as_right_as_each_precision_allows(run):
    seen = run("instance_norm", "forward", "inputs", "backward", "tensors", "train", "steps")
    for rows in (seen.forward, seen.inputs, seen.backward, seen.train):
        assert set(rows["status"]) == {"ok"}
    assert seen.forward["error"].is_monotonic_increasing and seen.forward["error"].is_unique

    inputs = seen.inputs.pivot(index="precision", columns="distribution", values=["error", "floor"])
    for column in ("error", "floor"):
        assert (inputs[column, "large-mean"] > 4 * inputs[column, "normal"]).all()
    admitted = (inputs["error"] <= 1e-3).sum()
    assert admitted["large-mean"] < admitted["normal"]

    judged = " ".join(seen.tensors.dropna(subset="floor")["tensor"])
    assert all(
        re.search(rf"\b{name}\b", judged) for name in ("mean", "inv_std", "x", "scale", "bias")
    )

    worst = seen.steps.groupby("precision").max(numeric_only=True)
    assert list(seen.steps.groupby("precision")["update_error"].count()) == [5] * 4
    for column in ("loss_error", "grad_error", "update_error"):
        assert (worst[column].drop("fp32") > 10 * worst.loc["fp32", column]).all()
    assert set(worst.index[worst["loss_scale"] > 1]) == {"amp-fp16", "o2-fp16"}


@pytest.mark.slow
def test_fusion_makes_one_op_and_the_decorator_is_never_stale(run):
    seen = run(
        *("fusion", "df", "compiles", "x_list", "result", "before", "after", "plain"),
        ops="list(fusion.ops)",
        declined="(declined.count, declined.reason)",
    )
    assert len(seen.ops) == 1 and "fused_fc_add_layer_norm" in seen.ops[0]
    assert seen.declined[0] == 0 and "read" in seen.declined[1]
    rows = seen.df.set_index("backend")
    assert list(rows["status"]) == ["ok"] * 3
    assert ["fused_fc_add" in kernels for kernels in rows["kernels"]] == [False, True, False]

    assert seen.compiles == [1, 1, 2, 3, 3]
    first, second = seen.x_list
    assert seen.result.allclose(2 * (first.softmax(-1) + second), atol=1e-5)
    assert seen.after.allclose(seen.plain, atol=1e-5)
    assert not seen.before.allclose(seen.plain, atol=0.1)


@pytest.mark.slow
def test_your_own_model_goes_from_a_failing_row_to_a_repaired_compiled_one(run):
    seen = run(
        *("your_own_model", "df", "failing", "blame", "both", "result", "fresh"),
        fixed="(fixed.keep_fp32, fixed.met, fixed.confirmed, fixed.error)",
        weights="{k: v.numpy() for k, v in model.state_dict().items()}",
        built="tk.inference.compiles(fast)",
    )
    assert list(seen.df["status"]) == ["ok", "inaccurate", "ok"]
    assert (seen.failing["precision"], seen.failing["nonfinite_count"]) == ("fp16", 0)

    blame = seen.blame.set_index("module")
    assert (blame.index[0], blame.loc["norm", "event"]) == ("norm", "overflow")
    assert "x.pow(2)" in blame.loc["norm", "source"]
    assert blame.loc["head", "cause"] < 1e-2 < blame.loc["head", "accumulated"]

    assert seen.fixed[:3] == (["norm"], True, True) and seen.fixed[3] <= 1e-2
    assert list(seen.both["status"]) == ["inaccurate", "ok"]

    assert seen.built == 1 and {str(w.dtype) for w in seen.weights.values()} == {"float32"}
    w = seen.weights
    hidden = seen.fresh.double().numpy() @ w["embed.weight"].T + w["embed.bias"]
    normed = hidden / np.sqrt((hidden**2).mean(-1, keepdims=True) + 1e-6)
    expected = normed @ w["head.weight"].T + w["head.bias"]
    error = np.linalg.norm(seen.result.double().numpy() - expected) / np.linalg.norm(expected)
    assert 1e-5 < error <= 1e-2  # Above fp32's error, so the rest really is in 16 bits.


@pytest.mark.slow
def test_the_unet_is_chosen_by_dice_and_keeps_it_on_other_patches(run):
    pytest.importorskip("nilearn")
    seen = run("unet", "blame", "before", "after", df="tuned.rows", best="tuned.row")
    int8 = seen.df.query("precision == 'int8' and backend == 'onnxruntime'")
    assert set(int8["status"]) == {"ok"}  # OpenVINO's depends on the CPU, through its norm.
    assert seen.best["examples"] == 10 and seen.df["backend"].nunique() == 4
    assert int8["kernels"].str.startswith("10 of 10 layers in int8").all()
    assert int8["error"].between(0.003, 0.03).all()
    assert seen.best["score_drop"] <= 0.01 and seen.best["speedup"] > 1
    assert len(seen.blame) == 10
    assert seen.before > 0.7 and abs(seen.before - seen.after) < 0.02
