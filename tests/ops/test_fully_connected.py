import numpy as np
import pytest
import torch
from torch.export import Dim

from toolkit import ops


def draw(*shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, dtype=dtype, generator=generator) for shape in shapes]


@pytest.mark.parametrize("begin", [0, 1, -2, -1])
@pytest.mark.parametrize(
    ("addend_shape", "axis", "aligned"),
    [
        ((2, 3, 5), -1, (2, 3, 5)),
        ((3, 5), -1, (1, 3, 5)),
        ((2, 1, 5), -1, (2, 1, 5)),
        ((2,), 0, (2, 1, 1)),
        ((), 0, (1, 1, 1)),
    ],
)
def test_relu_and_broadcasts_match_a_numpy_formula(addend_shape, axis, aligned, begin):
    width = int(np.prod((2, 3, 5)[begin:]))
    tensors = draw((2, 3, 2, 2), (4, 5), (1, 5), addend_shape, width, width)
    results = ops.fc_add_layer_norm(
        *tensors,
        in_num_col_dims=2,
        activation="relu",
        axis=axis,
        begin_norm_axis=begin,
        epsilon=0.1,
        return_stats=True,
    )
    x, weight, bias, addend, scale, shift = (t.numpy() for t in tensors)
    total = np.maximum(x.reshape(2, 3, 4) @ weight + bias, 0) + addend.reshape(aligned)
    rows = total.reshape(*total.shape[:begin], width)
    mean, variance = rows.mean(-1), rows.var(-1)
    y = (rows - mean[..., None]) / np.sqrt(variance[..., None] + 0.1) * scale + shift
    for result, expected in zip(results, [y.reshape(2, 3, 5), mean, variance], strict=True):
        np.testing.assert_allclose(result.numpy(), expected, atol=1e-12, strict=True)


def test_bias_scale_and_shift_are_optional():
    x, weight, addend = draw((3, 4), (4, 5), (3, 5))
    zeros = torch.zeros(5, dtype=torch.float64)
    torch.testing.assert_close(
        ops.fc_add_layer_norm(x, weight, None, addend, None, None),
        ops.fc_add_layer_norm(x, weight, zeros, addend, zeros + 1, zeros),
    )


def test_gradients_of_the_output_and_the_statistics():
    inputs = [t.requires_grad_() for t in draw((2, 2, 3), (3, 4), 4, (2, 2, 4), 8, 8)]
    options = {"in_num_col_dims": 2, "begin_norm_axis": 1, "return_stats": True}
    assert torch.autograd.gradcheck(lambda *a: ops.fc_add_layer_norm(*a, **options), inputs)


def test_float32_norm_parameters_and_autocast_beside_16_bits():
    tensors = draw((3, 4), (4, 8), 8, (3, 8), 8, 8, dtype=torch.float32)
    exact = ops.fc_add_layer_norm(*tensors)
    mixed = ops.fc_add_layer_norm(*(t.half() for t in tensors[:4]), *tensors[4:])
    with torch.autocast("cpu", torch.float16):
        autocast = ops.fc_add_layer_norm(tensors[0].half(), *tensors[1:])
    assert mixed.dtype == torch.float16
    for y in (mixed, autocast):
        assert 0 < (y - exact).abs().max() < 1e-2


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.ParameterList(draw((4, 5), 5, 5, 5))

    def forward(self, x, addend):
        weight, bias, scale, shift = self.weights
        return ops.fc_add_layer_norm(
            x, weight, bias, addend, scale, shift, in_num_col_dims=2, axis=0, return_stats=True
        )


@pytest.mark.parametrize("addend_rank", [2, 3])
def test_one_trace_serves_every_size(addend_rank):
    def inputs(*rows):
        return tuple(draw((*rows, 4), (*rows, 5)[:addend_rank]))

    model, graphs = Layer(), []
    axes = {0: Dim("batch"), 1: Dim("length")}
    exported = torch.export.export(model, inputs(2, 3), dynamic_shapes=[axes, axes]).module()
    torch.compiler.reset()
    compiled = torch.compile(
        model,
        fullgraph=True,
        dynamic=True,
        backend=lambda graph, _: graphs.append(graph) or graph.forward,
    )
    for args in (inputs(2, 3), inputs(7, 6)):
        torch.testing.assert_close(exported(*args), model(*args))
        torch.testing.assert_close(compiled(*args), model(*args))
    assert len(graphs) == 1
