"""Every operator against the numbers that PaddlePaddle computed."""

import pytest
import torch

from tests.ops.golden import CASES, each_case, each_dtype
from toolkit import ops


def test_every_golden_op_has_a_test_below():
    assert {case.op for case in CASES} == {
        "conv3d",
        "instance_norm",
        "fc_add_layer_norm",
        "conv_norm_pool",
        "softmax_linear",
        "softmax_linear_list",
    }


@each_dtype
@each_case("conv3d")
def test_conv3d(case, dtype):
    options = {name: case.params[name] for name in ("stride", "padding", "dilation", "groups")}
    case.check(dtype, y=ops.conv3d(*case.inputs(dtype, "x", "weight"), **options))


@each_dtype
@pytest.mark.parametrize("return_stats", [False, True])
@each_case("instance_norm")
def test_instance_norm_with_statistics_and_gradients(case, return_stats, dtype):
    names = ["x", "scale", "bias"] if case.params["affine"] else ["x"]
    inputs = case.inputs(dtype, *names)
    y = ops.instance_norm(*inputs, epsilon=case.params["epsilon"], return_stats=return_stats)
    if return_stats:
        y, mean, inv_std = y
        case.check(dtype, saved_mean=mean, saved_inv_std=inv_std)
    gradients = torch.autograd.grad(y, inputs, case.inputs(dtype, "dy"))
    case.check(dtype, y=y, **{f"d{n}": g for n, g in zip(names, gradients, strict=True)})


@each_dtype
@each_case("instance_norm")
def test_instance_norm_layers(case, dtype):
    (x,) = case.inputs(dtype, "x")
    layer_type = {3: ops.InstanceNorm1d, 4: ops.InstanceNorm2d, 5: ops.InstanceNorm3d}[x.dim()]
    layer = layer_type(x.shape[1], affine=case.params["affine"]).to(dtype)
    parameters = case.inputs(dtype, "scale", "bias") if case.params["affine"] else []
    layer.load_state_dict(dict(zip(["weight", "bias"], parameters, strict=False)))
    case.check(dtype, y=layer.train()(x))
    case.check(dtype, y=layer.eval()(x))


@each_dtype
@each_case("fc_add_layer_norm")
def test_fc_add_layer_norm(case, dtype):
    tensors, options = case.fc_arguments(dtype)
    case.check(dtype, y=ops.fc_add_layer_norm(*tensors, **options))
    y, mean, variance = ops.fc_add_layer_norm(*tensors, **options, return_stats=True)
    case.check(dtype, y=y, mean=mean, variance=variance)


@each_dtype
@each_case("conv_norm_pool")
def test_conv_norm_pool_takes_paddles_sgd_step(case, dtype):
    net = ops.ConvNormPool().to(dtype)
    names = {"conv.weight": "conv_weight", "norm.weight": "scale", "norm.bias": "bias"}
    net.load_state_dict(dict(zip(names, case.inputs(dtype, *names.values()), strict=True)))
    parameters = {names[name]: value for name, value in net.named_parameters()}
    (x,) = case.inputs(dtype, "x")

    out = net(x)
    loss = out.mean()
    loss.backward()
    case.check(dtype, out=out, loss=loss, dx=x.grad)
    case.check(dtype, **{f"d{name}": value.grad for name, value in parameters.items()})

    torch.optim.SGD(net.parameters(), lr=case.params["lr"]).step()
    case.check(dtype, **{f"{name}_after": value for name, value in parameters.items()})
    case.check(dtype, loss_after=net(x).mean())


def softmax_layer(layer_type, case, dtype):
    layer = layer_type(case.params["hidden"]).to(dtype)
    weight, bias = case.inputs(dtype, "weight", "bias")
    layer.load_state_dict({"func.weight": weight.T, "func.bias": bias})
    return layer


@each_dtype
@each_case("softmax_linear")
def test_softmax_linear(case, dtype):
    layer = softmax_layer(ops.SoftmaxLinear, case, dtype)
    seen = []
    layer.func.register_forward_pre_hook(lambda module, args: seen.append(args[0]))
    case.check(dtype, y=layer(*case.inputs(dtype, "x")))
    fifth = torch.tensor(case.arrays["softmax_steps"][-1], dtype=dtype)
    torch.testing.assert_close(seen[0], fifth)


@each_case("softmax_linear")
def test_softmax_linear_casts_to_the_dtype_of_its_linear(case):
    layer = softmax_layer(ops.SoftmaxLinear, case, torch.float32)
    case.check(torch.float32, y_f32=layer(*case.inputs(torch.float64, "x")))
    assert layer.bfloat16()(*case.inputs(torch.float32, "x")).dtype == torch.bfloat16


@each_dtype
@each_case("softmax_linear_list")
def test_softmax_linear_list(case, dtype):
    layer = softmax_layer(ops.SoftmaxLinearList, case, dtype)
    case.check(dtype, y=layer(case.inputs(dtype, "x", "x1"), case.params["bool_value"]))
