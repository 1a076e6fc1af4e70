"""Small models, and ways to save a bundle and to tamper with one."""

import json
from importlib.util import find_spec

import pytest
import torch
from torch import nn

import toolkit as tk
from toolkit.deploy.bundle import manifest, write_bundle

OPENVINO = pytest.param(
    "openvino", marks=pytest.mark.skipif(not find_spec("openvino"), reason="needs openvino")
)
both_runtimes = pytest.mark.parametrize("runtime", ["onnxruntime", OPENVINO])


def row_of(backend="onnxruntime", precision="fp32", **columns):
    """A row that claims to be ok. Saving judges it again, so no test needs the trial."""
    row = {"backend": backend, "options": "{}", "precision": precision, "status": "ok"}
    return row | {"mode": "forward", "threads": 1, "device": "cpu"} | columns


def saved(case, folder, backend="onnxruntime", precision="fp32", **columns):
    return tk.load_bundle(write_bundle(case, row_of(backend, precision, **columns), folder))


def mlp(width=32):
    torch.manual_seed(0)
    layers = nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(width, 8)).eval()


def reseal(folder, change=lambda content: None):
    """Give a changed bundle valid checksums, as if it had been saved so."""
    content = json.loads((folder / manifest.FILE).read_text())
    change(content)
    manifest.write(folder, content)
