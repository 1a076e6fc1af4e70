"""Released bundles open, and a damaged or hostile one is refused before anything runs."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import onnx
import pytest
import torch
from torch.testing import assert_close

import toolkit as tk
from tests.deploy.bundle.make_fixtures import Classifier, wave
from tests.deploy.bundle.saving import both_runtimes, mlp, reseal, saved
from toolkit.backends.saved.inductor import built_for
from toolkit.deploy.bundle.verification import verify

ROOT = Path(__file__).parents[3]


@both_runtimes
def test_a_bundle_of_format_1_opens_and_verifies(released, runtime):
    folder, x = released(runtime), wave((3, 8))
    tolerance = 0.03 if runtime == "onnxruntime" else 1e-6
    assert_close(tk.load_bundle(folder)(x, scaled=True), Classifier()(x), rtol=0, atol=tolerance)
    found = verify(folder, timing_budget=0)
    assert (found.problems, len(found.samples)) == ([], 2)
    assert bool(found.layers) == (runtime == "onnxruntime")


@both_runtimes
def test_loading_needs_no_torch_and_unpickles_nothing(released, runtime):
    folder = released(runtime)
    (folder / "run.py").write_text("raise SystemExit('It ran.')")
    code = """
import sys, numpy as np
sys.modules["torch"] = None
def watch(event, details):
    assert event != "pickle.find_class", details
sys.addaudithook(watch)
import toolkit as tk
print(tk.load_bundle(sys.argv[1])(np.ones((3, 8), "float32"))["logits"].shape)
"""
    done = subprocess.run([sys.executable, "-c", code, folder], cwd=ROOT, capture_output=True)
    assert done.stdout.strip() == b"(3, 3)", done.stderr.decode()


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: flip_a_byte(f / "model.onnx"), "model.onnx is damaged"),
        (lambda f: (f / "model.onnx").unlink(), "model.onnx is missing"),
        (lambda f: (f / "manifest.json").unlink(), "Cannot read .*manifest.json"),
        (lambda f: (f / "manifest.json").write_text("{"), "not valid JSON"),
        (lambda f: (f / "manifest.json").write_text("[]"), "another program's"),
        (lambda f: replace_text(f / "manifest.json", "[4, 8]", "[9, 8]"), "was changed"),
        (lambda f: replace_text(f / "manifest.json", '"format": 1', '"format": 99'), "upgrade"),
        (lambda f: reseal(f, lambda m: m.pop("inputs")), "is malformed"),
        (lambda f: reseal(f, lambda m: m["artifacts"][0].update(runtime="os")), "upgrade"),
        (lambda f: ((f / "model.onnx").write_bytes(b"junk"), reseal(f)), "does not load"),
    ],
)
def test_a_damaged_bundle_says_what_is_wrong(released, damage, message):
    damage(folder := released())
    with pytest.raises(tk.UsageError, match=message):
        tk.load_bundle(folder)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_a_manifest_cannot_name_a_file_outside_the_folder(released, tmp_path, way):
    folder = released()
    outside = shutil.move(folder / "model.onnx", tmp_path / "model.onnx")
    name = {"relative": "../model.onnx", "absolute": str(outside), "link": "model.onnx"}[way]
    (folder / "model.onnx").symlink_to(outside)
    reseal(folder, lambda content: content["artifacts"][0].update(file=name))
    with pytest.raises(tk.UsageError, match="leads out of the folder"):
        tk.load_bundle(folder)


@both_runtimes
def test_a_graph_cannot_read_weights_from_outside_the_folder(released, tmp_path, runtime):
    folder = released(runtime)
    model = onnx.load(folder / "model.onnx")
    weight = max(model.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    (tmp_path / "outside").write_bytes(weight.raw_data)
    onnx.external_data_helper.set_external_data(weight, "../outside")
    weight.ClearField("raw_data")
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    reseal(folder)
    with pytest.raises(tk.UsageError, match="no file of the bundle"):
        tk.load_bundle(folder)


def test_a_manifest_cannot_give_openvino_other_settings(released, tmp_path):
    pytest.importorskip("openvino")
    folder = released("openvino")
    reseal(folder, lambda m: m["artifacts"][0]["settings"].update(CACHE_DIR=str(tmp_path)))
    with pytest.raises(tk.UsageError, match="may not set OpenVINO's CACHE_DIR"):
        tk.load_bundle(folder)


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_a_missing_runtime_is_named(released, monkeypatch, runtime):
    monkeypatch.setitem(sys.modules, runtime, None)
    with pytest.raises(tk.UsageError, match=f"pip install {runtime}"):
        tk.load_bundle(released(runtime))


@pytest.mark.parametrize(
    ("runtime", "settings", "message"),
    [
        ("tensorrt", {}, "built for an NVIDIA GPU"),
        ("onnxruntime", {"gpu": 0}, "built for an NVIDIA GPU"),
        ("inductor", {"gpu": [9, 0]}, "built for an NVIDIA GPU"),
        ("inductor", {"instructions": ["avx1024"]}, "with avx1024, which this one lacks"),
        ("inductor", {"torch": "1.0"}, "compiled for torch 1.0"),
    ],
)
def test_a_bundle_for_other_hardware_is_refused(released, monkeypatch, runtime, settings, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    folder, settings = released(), built_for(torch.device("cpu")) | settings
    reseal(folder, lambda m: m["artifacts"][0].update(runtime=runtime, settings=settings))
    with pytest.raises(tk.UsageError, match=message):
        tk.load_bundle(folder)


def environment_with(packages, prefix):
    """A new environment that sees these installed packages, and no others."""
    venv.create(prefix, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": prefix}))
    for package in map(metadata.distribution, packages):
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            (site / top).symlink_to(package.locate_file(top))
    return prefix / "bin/python"


@pytest.mark.slow
@both_runtimes
def test_its_script_runs_with_only_the_runtime_and_numpy(tmp_path, runtime):
    x = torch.randn(16, 32)
    fast = saved(tk.Case(mlp(), x), tmp_path / "bundle", runtime, "int8")
    python = environment_with([runtime, "numpy"], tmp_path / "venv")
    code = """
import importlib.util, json, runpy, sys
assert not any(map(importlib.util.find_spec, ["torch", "onnx", "toolkit"]))
script = runpy.run_path(sys.argv[1], run_name="__main__")
print(json.dumps(script["run"](script["inputs"])[0].tolist()))
"""
    command = [python, "-I", "-c", code, fast.path / "run.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    printed, values = done.stdout.splitlines()
    assert printed == "output float32 (16, 8)"
    assert json.loads(values) == fast(x).tolist()
