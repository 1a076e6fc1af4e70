import pytest
import torch
from torch import nn

from toolkit.backends.contract import Program, Unsupported
from toolkit.backends.registry import find_backend
from toolkit.base.errors import UsageError
from toolkit.base.precisions import FP32, PRECISIONS
from toolkit.model.shapes import ShapeRange
from toolkit.precision.recipes import recipe_for

CPU = torch.device("cpu")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.fc, self.norm, self.last = nn.Linear(4, 4), nn.LayerNorm(4), nn.LayerNorm(4)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, *, residual=True):
        self.calls += 1
        h = self.fc(x)
        return {"y": self.last(self.norm(h + x if residual else h).tanh()), "label": "kept"}


def build(model, x, kwargs=None, **fields):
    return find_backend("fused").compile(Program(model, (x,), kwargs or {}, FP32, CPU, **fields))


@torch.no_grad()
def test_runs_like_the_module_and_lists_the_ops_after_the_pass():
    model, x = Model(), torch.randn(3, 4)
    compiled = build(model, x)
    assert model.calls == 0
    result = compiled.run(x)
    assert (model.calls, result["label"]) == (1, "kept")
    torch.testing.assert_close(result["y"], model(x)["y"])

    evidence = compiled.inspect(lambda: compiled.run(x))
    assert evidence.kernels == {
        "aten.add_": 1,
        "opgauge.fused_fc_add_layer_norm": 1,
        "aten.tanh": 1,
        "aten.layer_norm": 1,
    }
    assert evidence.note == (
        "Fused 1 of 2 layer norms (last: its input is aten.tanh, not an add). "
        "Triton needs a GPU, so the fused ops ran torch's own CPU kernels."
    )


@torch.no_grad()
def test_one_graph_serves_a_range_and_nothing_outside_it():
    model = Model()
    span = ShapeRange(min=(1, 4), opt=(3, 4), max=(9, 4))
    compiled = build(model, torch.randn(3, 4), ranges=(span,))
    for rows in (1, 2, 9):
        x = torch.randn(rows, 4)
        torch.testing.assert_close(compiled.run(x)["y"], model(x)["y"])
    with pytest.raises(UsageError):
        compiled.run(torch.randn(10, 4))


@torch.no_grad()
def test_under_autocast_the_product_stays_in_16_bits():
    precision, x = PRECISIONS["amp-bf16"], torch.randn(3, 4)
    model = recipe_for(precision).wrap(Model(), CPU)
    compiled = find_backend("fused").compile(Program(model, (x,), {}, precision, CPU))
    y = compiled.run(x)["y"]
    torch.testing.assert_close(y, model(x)["y"])
    assert not torch.allclose(y, Model()(x)["y"], rtol=0, atol=1e-4)
    assert "(last: " in compiled.inspect(lambda: None).note


def test_a_static_graph_refuses_another_shape():
    with pytest.raises(UsageError):
        build(Model(), torch.randn(3, 4)).run(torch.randn(2, 4))


def test_nothing_to_fuse_is_unsupported_with_the_reason():
    with pytest.raises(Unsupported, match=r"norm: its input is aten\.linear, not an add"):
        build(Model(), torch.randn(3, 4), {"residual": False})
    with pytest.raises(Unsupported, match="no layer norm"):
        build(nn.Linear(4, 4), torch.randn(3, 4))


def test_gradients_are_unsupported():
    assert not find_backend("fused").differentiable
    with pytest.raises(Unsupported, match="no backward"):
        build(Model(), torch.randn(3, 4), needs_grad=True)


def test_probe_and_warm_up():
    backend = find_backend("fused")
    backend.warm_up(CPU)
    assert not backend.probe(CPU).problem
    assert "no mps kernel" in backend.probe(torch.device("mps")).problem


def test_cuda_graphs_need_a_gpu():
    assert "need an NVIDIA GPU" in find_backend("fused:cuda_graphs=true").probe(CPU).problem


@pytest.mark.parametrize(
    ("target", "precision"),
    [
        ("instance_norm/statistics", "o2-fp16"),
        ("instance_norm:shape=2x3x1x1", "o2-fp16"),
        ("conv_norm_pool", "amp-bf16"),
        pytest.param("conv3d/dynamic", "fp32", marks=pytest.mark.slow),
    ],
)
def test_a_row_on_the_cpu_is_ok_and_claims_no_triton_kernel(target, precision, trial):
    row = trial(target, "fused", precision).row
    assert row["status"] == "ok", row["message"]
    assert "opgauge.fused_" in row["kernels"]
    assert "triton" not in row["kernels"]
    assert "torch's own CPU kernels" in row["message"]
