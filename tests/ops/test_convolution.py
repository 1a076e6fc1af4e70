import math

import numpy as np
import pytest
import torch
from torch.export import Dim

from toolkit import ops


def draw(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def numpy_conv3d(x, weight, bias, stride, pads, dilation, groups):
    x, weight = np.pad(x.numpy(), [(0, 0), (0, 0), *pads]), weight.numpy()
    spans = [d * (k - 1) + 1 for d, k in zip(dilation, weight.shape[2:], strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(x, spans, axis=(2, 3, 4))
    windows = windows[(..., *(slice(None, None, step) for step in (*stride, *dilation)))]
    parts = zip(np.split(windows, groups, axis=1), np.split(weight, groups), strict=True)
    y = np.concatenate([np.einsum("ncdhwijk,ocijk->nodhw", *part) for part in parts], axis=1)
    return y + bias.numpy()[:, None, None, None]


@pytest.mark.parametrize(
    ("stride", "padding", "dilation", "pads"),
    [
        ((1, 1, 1), 1, (1, 1, 1), [(1, 1)] * 3),
        ((1, 2, 3), "valid", (2, 1, 2), [(0, 0)] * 3),
        ((2, 1, 1), (0, 1, 2), (1, 3, 1), [(0, 0), (1, 1), (2, 2)]),
        ((1, 1, 2), [0, 1, 2, 3, 4, 5], (1, 1, 1), [(0, 1), (2, 3), (4, 5)]),
        # x is 7x8x9 and the kernel 2x3x4, so these dilations span 4x5x7 cells.
        ((1, 1, 1), "Same", (3, 2, 2), [(1, 2), (2, 2), (3, 3)]),
        ((2, 2, 3), "same", (3, 2, 2), [(1, 2), (1, 2), (2, 2)]),
        # A stride longer than the kernel needs no padding, and must not crop.
        ((7, 4, 9), "SAME", (1, 1, 1), [(0, 0)] * 3),
    ],
)
def test_matches_a_numpy_formula(stride, padding, dilation, pads):
    x, weight, bias = draw(2, 4, 7, 8, 9), draw(6, 2, 2, 3, 4), draw(6)
    y = ops.conv3d(x, weight, bias, stride=stride, padding=padding, dilation=dilation, groups=2)
    expected = numpy_conv3d(x, weight, bias, stride, pads, dilation, 2)
    np.testing.assert_allclose(y.numpy(), expected, atol=1e-12, strict=True)


@pytest.mark.parametrize("stride", [1, 2, 3, 5])
@pytest.mark.parametrize("kernel", [1, 2, 3, 6])
def test_same_gives_the_size_over_the_stride_rounded_up(kernel, stride):
    weight = draw(1, 1, kernel, kernel, kernel)
    y = ops.conv3d(draw(1, 1, 1, 6, 7), weight, stride=stride, padding="SAME")
    assert list(y.shape[2:]) == [math.ceil(size / stride) for size in (1, 6, 7)]


def test_gradients():
    inputs = [t.requires_grad_() for t in (draw(1, 2, 3, 4, 3), draw(2, 1, 2, 3, 2), draw(2))]
    assert torch.autograd.gradcheck(
        lambda *args: ops.conv3d(*args, stride=2, padding="SAME", groups=2), inputs
    )


def test_autocast_reconciles_dtypes():
    x, weight = draw(1, 2, 4, 4, 4).bfloat16(), draw(2, 2, 3, 3, 3).float()
    with torch.autocast("cpu", torch.bfloat16):
        y = ops.conv3d(x, weight)
    assert torch.equal(y, ops.conv3d(x, weight.bfloat16()))


class Conv(torch.nn.Module):
    def __init__(self, kernel, **options):
        super().__init__()
        self.weight = torch.nn.Parameter(draw(2, 1, *kernel).float(), requires_grad=False)
        self.options = options

    def forward(self, x):
        return ops.conv3d(x, self.weight, groups=2, **self.options)


@pytest.mark.parametrize(
    ("kernel", "stride", "padding", "copies"),
    [
        (3, 1, "SAME", False),
        (6, 2, "SAME", False),
        (3, 1, (1, 1, 2, 2, 0, 0), False),
        (6, 1, "SAME", True),
    ],
)
def test_only_uneven_padding_copies_the_input(kernel, stride, padding, copies):
    model = Conv((kernel,) * 3, stride=stride, padding=padding)
    graph = torch.export.export(model, (torch.rand(1, 2, 8, 8, 8),)).graph
    assert any(node.target is torch.ops.aten.pad.default for node in graph.nodes) == copies


SIZES = [(2, 2, 16, 16, 8), (3, 2, 9, 12, 11), (4, 2, 8, 13, 10), (2, 2, 31, 15, 9)]
DYNAMIC = [
    Conv((6, 6, 6), stride=2, padding="SAME"),
    Conv((1, 2, 3), stride=(2, 4, 1), dilation=(1, 2, 2), padding="SAME"),
    Conv((3, 3, 3), stride=1, padding=(0, 1, 1, 0, 2, 2)),
]


def export_with_ranges(model):
    axes = {0: Dim("n", min=1, max=32), **{i: Dim(f"s{i}", min=8, max=32) for i in (2, 3, 4)}}
    return torch.export.export(model, (torch.rand(SIZES[0]),), dynamic_shapes=[axes])


@pytest.mark.parametrize("model", DYNAMIC)
def test_one_exported_graph_serves_odd_and_even_sizes(model):
    exported = export_with_ranges(model).module()
    for shape in [*SIZES, (1, 2, 8, 8, 8)]:
        x = draw(*shape).float()
        torch.testing.assert_close(exported(x), model(x))


@pytest.mark.parametrize("model", DYNAMIC)
def test_one_compiled_graph_serves_odd_and_even_sizes(model):
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(
        model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph.forward
    )
    for shape in SIZES:
        x = draw(*shape).float()
        torch._dynamo.mark_dynamic(x, [0, 2, 3, 4])
        torch.testing.assert_close(compiled(x), model(x))
    assert len(graphs) == 1


@pytest.mark.parametrize("model", DYNAMIC[:2])
def test_one_onnx_graph_serves_odd_and_even_sizes(model, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    proto = torch.onnx.export(export_with_ranges(model.eval()), verbose=False).model_proto
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    for shape in SIZES:
        x = draw(*shape).float()
        (y,) = session.run(None, {"x": x.numpy()})
        torch.testing.assert_close(torch.from_numpy(y), model(x), rtol=1e-5, atol=2e-5)
