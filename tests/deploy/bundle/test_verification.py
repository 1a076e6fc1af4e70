"""`opgauge verify` catches planted faults, and passes a healthy run on other kernels."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import toolkit as tk
from tests.deploy.bundle.saving import both_runtimes, mlp, reseal, saved
from toolkit.backends import onnxruntime
from toolkit.backends.cpu import exact_weight_bits
from toolkit.cli import main
from toolkit.deploy.bundle.verification import verify


def convolutions():
    torch.manual_seed(0)
    layers = [[nn.Conv2d(size, 16, 3), nn.ReLU()] for size in (3, 16, 16)]
    net = nn.Sequential(*sum(layers, []), nn.Flatten(), nn.Linear(16 * 6 * 6, 16))  # noqa: RUF017
    return tk.Case(net.eval(), torch.randn(4, 3, 12, 12))


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return tmp_path_factory.mktemp("originals")


@pytest.fixture
def quantised(originals, tmp_path):
    def copy(runtime="onnxruntime"):
        if not (originals / runtime).exists():
            saved(convolutions(), originals / runtime, runtime, "int8")
        return shutil.copytree(originals / runtime, tmp_path / runtime)

    return copy


def scale(folder, pick, factor):
    """Multiply the weight that `pick` names in the graph, as a wrong kernel would in effect."""
    model = onnx.load(folder / "model.onnx")
    name = pick(model.graph)
    (weight,) = [tensor for tensor in model.graph.initializer if tensor.name == name]
    values = onnx.numpy_helper.to_array(weight) * np.float32(factor)
    weight.CopyFrom(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, folder / "model.onnx")
    reseal(folder)


def weight_scales(graph):
    sizes = {tensor.name: len(tensor.dims) for tensor in graph.initializer}
    nodes = (node for node in graph.node if node.op_type == "DequantizeLinear")
    return [node.input[1] for node in nodes if sizes.get(node.input[0], 0) > 1]


def set_level(folder, level):
    reseal(folder, lambda content: content["artifacts"][0]["settings"].update(level=level))


@both_runtimes
@pytest.mark.parametrize("layer", [0, 2, 3])
def test_a_scale_that_is_1_percent_off_fails_though_the_samples_pass(quantised, runtime, layer):
    scale(folder := quantised(runtime), lambda graph: weight_scales(graph)[layer], 1.01)
    found = verify(folder)
    assert all(sample.share_of_allowed <= 1 for sample in found.samples.values())
    assert len(found.problems) == len(found.layers.wrong) == 1
    assert not found.latencies


def test_other_kernels_and_their_rounding_pass(quantised):
    set_level(folder := quantised(), "ORT_DISABLE_ALL")  # Its layers then run in float32.
    scale(folder, lambda graph: weight_scales(graph)[0], 1 + 2e-5)  # This flips roundings.
    found = verify(folder, timing_budget=0)
    assert not found.problems
    assert max(found.layers.errors.values()) < found.layers.limit / 10


@pytest.mark.skipif(exact_weight_bits() == 8, reason="needs an x86 CPU without VNNI")
def test_8_bit_weights_saturate_on_this_cpu(tmp_path, monkeypatch):
    """Without its integer kernels, ONNX Runtime gives the sums that a CPU with VNNI would."""
    monkeypatch.setattr(onnxruntime, "exact_weight_bits", lambda: 8)
    saved(convolutions(), tmp_path, precision="int8", options={"optimize": "none"})
    assert not verify(tmp_path, timing_budget=0).problems
    set_level(tmp_path, "ORT_ENABLE_ALL")
    found = verify(tmp_path)
    assert found.layers.wrong
    assert "VNNI" in found.problems[-1]


@pytest.mark.slow
def test_openvino_passes_on_older_instructions_unless_they_saturate(quantised):
    pytest.importorskip("openvino")
    done = subprocess.run(
        [sys.executable, "-m", "toolkit", "verify", quantised("openvino")],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"ONEDNN_MAX_CPU_ISA": "SSE41"},
        capture_output=True,
        text=True,
    )
    is_safe = exact_weight_bits() == 7
    assert done.returncode == 0 or (not is_safe and "VNNI" in done.stdout), done.stdout


def test_a_float_weight_that_is_slightly_off_fails(tmp_path):
    saved(tk.Case(mlp(), torch.randn(4, 32)), tmp_path)
    scale(tmp_path, lambda graph: graph.node[0].input[1], 1.001)
    (problem,) = verify(tmp_path).problems
    assert problem.startswith("At 4x32, output has error")


def test_the_command_reports_and_sets_its_exit_code(released, tmp_path, capsys, monkeypatch):
    folder = released()
    assert main(["verify", str(folder)]) == 0
    report = capsys.readouterr().out
    for part in ("Classifier: onnxruntime int8", "2x8: error", "ms a call here", "passes"):
        assert part in report
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "onnxruntime", None)
        assert main(["verify", str(folder)]) == 1
    assert "pip install onnxruntime" in " ".join(capsys.readouterr().out.split())
    for name in ("sample-1.npz", "manifest.json"):
        (folder / name).write_bytes(b"junk")
        assert main(["verify", str(folder)]) == 1
        assert name in "".join(capsys.readouterr().out.split())
    assert main(["verify", str(tmp_path / "nowhere")]) == 2
