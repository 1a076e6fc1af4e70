import numpy as np
import pytest
import torch
from torch.export import Dim

from toolkit import ops

both_paths = pytest.mark.parametrize("return_stats", [False, True])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def draw(*shape):
    return torch.randn(shape, dtype=torch.float64)


def formula(x, scale, bias):
    axes, per_channel = tuple(range(2, x.dim())), [-1] + [1] * (x.dim() - 2)
    centred = x - x.mean(axes, keepdim=True)
    y = centred / (centred.square().mean(axes, keepdim=True) + 1e-5).sqrt()
    y = y if scale is None else y * scale.view(per_channel)
    return y if bias is None else y + bias.view(per_channel)


def output(*args, return_stats, **options):
    result = ops.instance_norm(*args, return_stats=return_stats, **options)
    return result[0] if return_stats else result


def with_gradients(function, inputs, upstream):
    inputs = [None if t is None else t.detach().requires_grad_() for t in inputs]
    y = function(*inputs)
    return [y, *torch.autograd.grad(y, [t for t in inputs if t is not None], upstream)]


def test_statistics_match_numpy_at_another_epsilon():
    x = draw(2, 3, 5, 4)
    y, mean, inv_std = ops.instance_norm(x, epsilon=0.5, return_stats=True)
    rows = x.numpy().reshape(6, -1)
    np.testing.assert_allclose(mean, rows.mean(1))
    np.testing.assert_allclose(inv_std, 1 / np.sqrt(rows.var(1) + 0.5))
    np.testing.assert_allclose(y, ops.instance_norm(x, epsilon=0.5))


@both_paths
@pytest.mark.parametrize("has_scale", [False, True])
@pytest.mark.parametrize("has_bias", [False, True])
def test_gradcheck_with_either_parameter(has_scale, has_bias, return_stats):
    inputs = [draw(2, 3, 4), draw(3) if has_scale else None, draw(3) if has_bias else None]
    inputs = [t if t is None else t.requires_grad_() for t in inputs]
    torch.testing.assert_close(output(*inputs, return_stats=return_stats), formula(*inputs))
    assert torch.autograd.gradcheck(lambda *a: output(*a, return_stats=return_stats), inputs)


LAYOUTS = {
    "contiguous": lambda t: t,
    "channels_last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "transposed": lambda t: t.mT.contiguous().mT,
    "strided": lambda t: t.repeat_interleave(2, -1)[..., ::2],
}


@both_paths
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_of_input_and_upstream_gradient_does_not_matter(layout, batch, return_stats):
    x, upstream = (LAYOUTS[layout](draw(batch, 3, 4, 5)) for _ in range(2))
    inputs = [x, draw(3), draw(3)]
    results = with_gradients(lambda *a: output(*a, return_stats=return_stats), inputs, upstream)
    torch.testing.assert_close(results, with_gradients(formula, inputs, upstream))


@both_paths
@pytest.mark.parametrize(
    ("dtype", "atol", "gradient_error"),
    [(torch.float16, 0.03125, 0.008), (torch.bfloat16, 0.1, 0.04)],
)
@pytest.mark.parametrize("parameters", ["float32", "16-bit", "mixed", "scale", "bias"])
def test_16_bit_input(parameters, dtype, atol, gradient_error, return_stats):
    x, upstream = draw(4, 10, 4, 4).to(dtype), draw(4, 10, 4, 4).to(dtype)
    scale, bias = draw(10).float(), draw(10).float()
    inputs = {
        "float32": [x, scale, bias],
        "16-bit": [x, scale.to(dtype), bias.to(dtype)],
        "mixed": [x, scale.to(dtype), bias],
        "scale": [x, scale, None],
        "bias": [x, None, bias],
    }[parameters]
    y, *gradients = with_gradients(
        lambda *a: output(*a, return_stats=return_stats), inputs, upstream
    )
    exact = [t if t is None else t.double() for t in inputs]
    y64, *gradients64 = with_gradients(formula, exact, upstream.double())
    assert y.dtype == dtype
    assert (y - y64).abs().max() < atol
    for gradient, reference in zip(gradients, gradients64, strict=True):
        assert (gradient - reference).norm() < gradient_error * reference.norm()


@both_paths
@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 1), (1, 3, 1, 1, 1)])
def test_one_spatial_element_gives_exactly_the_bias(shape, return_stats):
    inputs, upstream = (
        [100 * torch.randn(shape), torch.randn(3), torch.randn(3)],
        torch.randn(shape),
    )
    y, dx, dscale, dbias = with_gradients(
        lambda *a: output(*a, return_stats=return_stats), inputs, upstream
    )
    assert y.shape == shape
    assert torch.equal(y.view(-1, 3), inputs[2].expand(shape[0], 3))
    assert not dx.any()
    assert not dscale.any()
    torch.testing.assert_close(dbias, upstream.view(-1, 3).sum(0))


def test_statistics_of_one_spatial_element():
    x = draw(2, 3)
    _, mean, inv_std = ops.instance_norm(x, epsilon=0.25, return_stats=True)
    torch.testing.assert_close(mean, x.flatten())
    assert inv_std.tolist() == [2.0] * 6


def test_rank_2_is_a_batch_of_channels_for_the_1d_layer():
    layer = ops.InstanceNorm1d(3)
    torch.nn.init.normal_(layer.bias)
    assert torch.equal(layer(torch.randn(3, 3)), layer.bias.expand(3, 3))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_net_trains_under_autocast(dtype):
    net, x = ops.ConvNormPool(), torch.randn(4, 2, 6, 6)
    with torch.autocast("cpu", dtype):
        out = net(x)
    assert out.dtype == dtype
    torch.testing.assert_close(out.float(), net(x), rtol=0, atol=8 * torch.finfo(dtype).eps)
    (dbias,) = torch.autograd.grad(out.mean(), net.norm.bias)
    torch.testing.assert_close(dbias, torch.full((4,), 0.25))


class Norm(torch.nn.Module):
    def __init__(self, return_stats):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.randn(3))
        self.return_stats, self.epsilon = return_stats, 1e-3

    def forward(self, x):
        return ops.instance_norm(
            x, self.scale, epsilon=self.epsilon, return_stats=self.return_stats
        )


@both_paths
def test_one_trace_of_the_native_op_serves_every_size(return_stats):
    model, graphs = Norm(return_stats), []
    axes = {axis: Dim(f"s{axis}", min=2, max=64) for axis in (0, 2, 3)}
    program = torch.export.export(model, (torch.randn(2, 3, 4, 5),), dynamic_shapes=[axes])
    native = "native_batch_norm" if return_stats else "aten.instance_norm"
    assert native in program.graph_module.code

    torch.compiler.reset()
    compiled = torch.compile(
        model,
        fullgraph=True,
        dynamic=True,
        backend=lambda graph, _: graphs.append(graph) or graph.forward,
    )
    for shape in [(2, 3, 4, 5), (7, 3, 9, 6)]:
        x = torch.randn(shape)
        torch.testing.assert_close(program.module()(x), model(x))
        torch.testing.assert_close(compiled(x), model(x))
    assert len(graphs) == 1
