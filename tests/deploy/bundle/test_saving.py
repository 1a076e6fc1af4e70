"""`tk.save_bundle` saves the row that was measured, or nothing."""

import sys
from dataclasses import replace

import pandas as pd
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import toolkit as tk
from tests.backends.fake_cuda import FakeCuda
from tests.deploy.bundle.saving import mlp, row_of, saved
from toolkit.backends import Probe, tensorrt
from toolkit.backends.registry import find_backend
from toolkit.backends.saved import onnx_file
from toolkit.base.precisions import PRECISIONS
from toolkit.base.settings import Settings
from toolkit.deploy.bundle import require_writable, write_bundle
from toolkit.deploy.bundle.verification import verify
from toolkit.runner.plan import plan_cases, plan_trials
from toolkit.trial.stages import CaseRunner

X = torch.linspace(-2, 2, 16 * 32).view(16, 32).sin()
CASE_FILE = """import torch
Model = lambda: torch.nn.Linear(8, 4)
get_inputs = lambda: [torch.randn(2, 8)]
"""


@pytest.fixture(scope="module")
def swept():
    """A case and its row, as a sweep makes them but without its processes."""
    case, settings = tk.Case(mlp(), X, data=[X, X.flip(1)]), Settings(threads=2, timing_budget=0.01)
    (planned,) = plan_cases([lambda: case], settings, describe_file=None)
    (trial,) = plan_trials([planned], [find_backend("onnxruntime")], [PRECISIONS["int8"]])
    runner = CaseRunner(planned.freeze(), torch.device("cpu"))
    row = runner.run(trial.backend, trial.precision).row | trial.identity
    return case, pd.DataFrame([row | {"device": "cpu", "machine": "m", "versions": '{"a": "1"}'}])


def test_it_saves_the_rows_own_artifact_and_options(swept, tmp_path):
    case, df = swept
    row = df.iloc[0]
    assert tk.save_bundle(case, df, tmp_path / "a" / "b") == tmp_path / "a" / "b"
    fast = tk.load_bundle(tmp_path / "a" / "b")
    exact = mlp().double()(X.double())
    assert ((fast(X) - exact).norm() / exact.norm()).item() == pytest.approx(row["error"], rel=1e-6)
    manifest, settings = fast.manifest, fast.manifest["artifacts"][0]["settings"]
    assert (settings["threads"], torch.get_num_threads()) == (2, 1)
    assert settings["disabled_passes"] == ["MatMulAddFusion", "SkipLayerNormFusion"]
    assert manifest["figures"]["speedup"] == row["speedup"]
    assert (manifest["machine"], manifest["versions"]) == ("m", {"a": "1"})
    assert (fast.path / "report.html").read_text() == "1 rows"
    assert manifest["notes"] == []


def test_it_warns_if_the_build_does_not_have_the_rows_error(swept, tmp_path):
    case, df = swept
    with pytest.warns(UserWarning, match="the machine or the weights have changed"):
        tk.save_bundle(case, df.assign(error=df["error"] * 1.01), tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda row: row | {"status": "inaccurate"}, "is inaccurate: save one that is ok"),
        (lambda row: row | {"status": "built"}, "never ran"),
        (lambda row: row | {"mode": "train"}, "save a forward row"),
        (lambda row: row | {"backend": "inductor"}, "tk.inference, or .* inductor:aot=true"),
        (lambda row: row | {"options": '{"partial": true}'}, "needs the model's source"),
        (lambda row: row | {"device": "cuda:99"}, "on cuda:99 again, which fails here"),
        (lambda row: row | {"quantisation": "int9 weights"}, "machine that measured it"),
        (lambda row: row | {"options": "{"}, "no valid options"),
        (lambda row: row | {"case_key": None}, "no valid case_key"),
        (lambda row: {"backend": "onnxruntime"}, "no valid status"),
        (lambda row: pd.DataFrame([row, row]), "this frame has 2"),
        (lambda row: 0, "pass a sweep's"),
    ],
)
def test_a_row_that_a_bundle_cannot_stand_for_is_refused(swept, tmp_path, change, message):
    case, df = swept
    with pytest.raises(tk.UsageError, match=message):
        tk.save_bundle(case, change(df.iloc[0].to_dict()), tmp_path / "bundle")
    assert not list(tmp_path.iterdir())


def test_a_row_of_other_weights_or_data_is_refused(swept, tmp_path):
    case, df = swept
    nn.init.zeros_((other := mlp())[0].bias)
    for wrong in (replace(case, model=other), replace(case, data=[X])):
        with pytest.raises(tk.UsageError, match="other weights, inputs or data"):
            tk.save_bundle(wrong, df.iloc[0], tmp_path)
    with pytest.raises(tk.UsageError, match="holds one case"):
        tk.save_bundle([case, case], df, tmp_path)


@pytest.mark.slow
def test_a_case_file_is_loaded_with_the_rows_seed_and_is_not_needed_later(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "toolkit.plots.report")
    (file := tmp_path / "model.py").write_text(CASE_FILE)
    df = tk.sweep(file, "onnxruntime", "fp32", seed=3, timing_budget=0.01, store=tmp_path / "a.db")
    folder, case = tk.save_bundle(file, df, tmp_path / "bundle"), tk.load_case(file, seed=3)
    file.unlink()
    assert_close(tk.load_bundle(folder)(*case.args), case.model(*case.args))
    assert "1 trial" in (folder / "report.html").read_text()
    assert tk.load_bundle(folder).manifest["notes"] == []
    assert not any(bytes(tmp_path) in path.read_bytes() for path in folder.iterdir())


def test_it_replaces_a_bundle_only_with_one_that_passes(released, tmp_path, monkeypatch):
    folder, write = released(), onnx_file.write

    def write_wrongly(source, target, *more):
        write(source, target, *more)
        target.write_bytes(target.read_bytes().replace(b"Relu", b"Tanh"))

    with monkeypatch.context() as patch, pytest.raises(tk.UsageError, match="was not saved"):
        patch.setattr(onnx_file, "write", write_wrongly)
        saved(tk.Case(mlp(), X), folder)
    assert not verify(folder, timing_budget=0).problems
    assert_close(saved(tk.Case(mlp(), X), folder)(X), mlp()(X))
    assert list(tmp_path.iterdir()) == [folder]
    assert not (folder / "steps.npz").exists()


def test_it_never_replaces_anything_else(released, tmp_path, monkeypatch):
    folder = released()
    (folder / "notes.txt").write_text("mine")
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "manifest.json").write_text('{"name": "a web app"}')
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    for path, message in [
        (folder, "would delete notes.txt"),
        (tmp_path, "is no bundle"),
        (tmp_path / "site", "is no bundle"),
        (folder / "notes.txt", "is a file"),
        (folder / "notes.txt" / "below", "is a file"),
        (".", "in use"),
        ("", "that of a folder"),
    ]:
        with pytest.raises(tk.UsageError, match=message):
            require_writable(path)


def test_without_plotly_it_says_that_there_is_no_report(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "toolkit.plots.report", None)
    tuning = {"met": True, "drop": float("nan")}
    with pytest.warns(UserWarning, match="no report.html"):
        write_bundle(tk.Case(mlp(), X), row_of(), tmp_path, tuning=tuning)
    manifest = tk.load_bundle(tmp_path).manifest
    assert "pip install plotly" in manifest["notes"][0]
    assert manifest["tuning"] == {"met": True, "drop": None}


def test_an_engine_is_saved_and_loaded_on_the_stand_in(tmp_path, monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    from tests.backends import fake_tensorrt
    from toolkit.backends.saved import tensorrt as loader

    world = fake_tensorrt.World(FakeCuda().install(monkeypatch), "tensorrt", "11.0.0")
    monkeypatch.setenv("OPGAUGE_HOME", str(tmp_path))
    monkeypatch.setattr(tensorrt, "find_library", lambda device: (world.module, Probe()))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "stand-in")
    monkeypatch.setitem(sys.modules, "tensorrt", world.module)
    monkeypatch.setattr(loader, "current_gpu", lambda: torch.device("cpu"))
    fast = saved(tk.Case(mlp(), X), tmp_path / "bundle", "tensorrt", "fp16")
    assert_close(fast(X), mlp()(X), rtol=0, atol=5e-3)
    assert not world.violations


@pytest.mark.slow
def test_an_inductor_library_takes_a_range_in_any_layout(tmp_path):
    model = mlp()
    case = tk.Case(model, X, dynamic={"input": tk.ShapeRange((1, 32), X.shape, (40, 32))})
    fast = saved(case, tmp_path, "inductor", "bf16", options='{"aot": true}')
    for x in (X[:1], torch.randn(32, 40).T):
        assert_close(fast(x), model(x), rtol=0, atol=2e-2)
        assert_close(fast(x.numpy()), fast(x).numpy())
    assert not verify(tmp_path, timing_budget=0.01).problems
