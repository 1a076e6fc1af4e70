"""Save the bundles of a new format. Never run this for a format that was released.

python -m tests.deploy.bundle.make_fixtures
"""

import sys
import warnings
from pathlib import Path

import torch
from torch import nn

import toolkit as tk
from toolkit.deploy.bundle.manifest import FORMAT


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(8, 8), nn.Linear(8, 3)
        with torch.no_grad():  # Seeded draws may change with torch.
            for weight in self.parameters():
                weight.copy_(wave(weight.shape) / 3)

    def forward(self, x, *, scaled=True):
        hidden = self.hidden(x).relu()
        return {"logits": self.head(hidden) * (2 if scaled else 1), "hidden": (hidden, None)}


def wave(shape):
    return torch.arange(torch.Size(shape).numel()).double().square().sin().view(shape).float()


if __name__ == "__main__":
    sys.modules["plotly"] = None  # The report would be most of a fixture.
    warnings.filterwarnings("ignore", "The bundle has no")
    data = [wave((batch, 8)) for batch in (4, 2)]
    case = tk.Case(Classifier().eval(), data[0], {"scaled": True}, data=data, calibration=data)
    # Weights of 7 bits, from a CPU without VNNI, run rightly on every CPU.
    for runtime, precision in [("onnxruntime", "int8"), ("openvino", "fp32")]:
        rows = tk.sweep(case, runtime, precision)
        assert precision == "fp32" or "int7 weights" in rows["quantisation"].iloc[0]
        tk.save_bundle(case, rows, Path(__file__).parent / f"format-{FORMAT}" / runtime)
