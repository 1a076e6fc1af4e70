"""`inductor:aot=true`, and which backends can be bundled."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import toolkit as tk
from toolkit.backends.contract import Program
from toolkit.backends.registry import find_backend
from toolkit.base.precisions import FP32

AOT = "inductor:aot=true"


@pytest.mark.parametrize(
    ("spec", "bundles"),
    [
        *[(spec, True) for spec in (AOT, "onnxruntime", "openvino", "tensorrt")],
        *[(spec, False) for spec in ("eager", "fused", "inductor:freezing=true")],
        *[(f"{name}:partial=true", False) for name in ("onnxruntime", "openvino", "tensorrt")],
    ],
)
def test_only_a_whole_saved_graph_can_be_bundled(spec, bundles):
    assert find_backend(spec).can_bundle is bundles


def test_it_has_no_gradients_and_no_cuda_graphs(trial):
    row = trial(tk.Case(nn.Linear(6, 2), torch.randn(2, 6)), AOT, mode="backward").row
    assert row["status"] == "unsupported"
    assert row["message"].endswith("leave out aot.")
    with pytest.raises(tk.UsageError, match="no CUDA graphs"):
        find_backend(f"{AOT}:cuda_graphs=true")


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU())

    def forward(self, x):
        return nn.functional.adaptive_avg_pool2d(self.net(x), 2)


@pytest.mark.slow
def test_a_cached_library_is_frozen_and_covers_what_the_first_build_did():
    model, x = Pooled().eval(), torch.randn(4, 3, 10, 10)
    span = tk.ShapeRange((2, 3, 8, 10), x.shape, (40, 3, 13, 10))
    program = Program(model, (x,), {}, FP32, x.device, (span,))
    with torch.no_grad():
        first, again = (find_backend(AOT).compile(program) for _ in range(2))
        shapes = [(batch, 3, height, 10) for batch in (2, 40) for height in range(8, 14)]
        covered = [shape for shape in shapes if again.covers([shape])]
        assert covered == [shape for shape in shapes if first.covers([shape])]
        assert (40, 3, 10, 10) in covered
        for shape in covered:
            x = torch.randn(shape).to(memory_format=torch.channels_last)
            assert_close(again.run(x), model(x))
    built, reused = (compiled.inspect(lambda: None) for compiled in (first, again))
    assert reused.cache_hit
    assert reused.compile_s > built.compile_s / 2
    assert not any("batch_norm" in name for name in reused.kernels)
    if torch.backends.mkldnn.is_available():
        assert "mkldnn._convolution_pointwise" in reused.kernels
