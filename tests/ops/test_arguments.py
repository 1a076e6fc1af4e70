"""Every illegal argument is a ValueError that starts with its name, on real and meta tensors."""

import re

import numpy as np
import pytest
import torch

from toolkit import ops


class T:
    """A tensor, made once the device is known."""

    def __init__(self, *shape, dtype=torch.float32):
        self.shape, self.dtype = shape, dtype

    def __repr__(self):
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


LEGAL = {
    "conv3d": {"x": T(1, 4, 5, 5, 5), "weight": T(6, 2, 3, 3, 3), "bias": T(6), "groups": 2},
    "instance_norm": {"x": T(2, 3, 4), "scale": T(3), "bias": T(3)},
    "fc_add_layer_norm": {
        "x": T(2, 3, 4),
        "weight": T(12, 5),
        "bias": T(5),
        "addend": T(2, 5),
        "scale": T(5),
        "shift": T(5),
    },
}
BAD_EPSILONS = [0, -1e-5, float("nan"), float("inf"), True, "1e-5", None]
ILLEGAL = {
    "conv3d": {
        "x": [
            [1.0],
            np.ones((1, 4, 5, 5, 5)),
            T(4, 5, 5, 5),
            T(0, 4, 5, 5, 5),
            T(1, 4, 5, 2, 5),
            T(1, 4, 5, 5, 5, dtype=torch.int64),
        ],
        "weight": [
            None,
            T(6, 2, 3, 3),
            T(6, 4, 3, 3, 3),
            T(6, 2, 0, 3, 3),
            T(6, 2, 3, 3, 3, dtype=torch.float16),
        ],
        "bias": [1.0, T(5), T(1, 6), T(6, dtype=torch.float64)],
        "stride": [0, -1, 1.0, True, None, "111", (1, 1), (1, 0, 1), (1, True, 1)],
        "dilation": [0, 1.5, True, (1, 1, 1, 1)],
        "padding": [-1, 1.0, False, None, "FULL", "", (1, 1), (1,) * 5, (0, 0, 0, 0, 0, -1)],
        "groups": [0, -2, 3, 4, 2.0, True, None],
    },
    "instance_norm": {
        "x": [None, T(3), T(2, 3, 0), T(0, 3, 4), T(2, 3, 4, dtype=torch.int32)],
        "scale": [1.0, T(4), T(1, 3), T(3, dtype=torch.float16), T(3, dtype=torch.float64)],
        "bias": [False, T(), T(3, dtype=torch.int64)],
        "epsilon": BAD_EPSILONS,
        "return_stats": [1, "yes", None],
    },
    "fc_add_layer_norm": {
        "x": [3, T(12), T(0, 3, 4), T(2, 3, 4, dtype=torch.bool)],
        "weight": [None, T(12), T(5, 12), T(12, 0), T(12, 5, dtype=torch.float64)],
        "bias": [0.0, T(), T(4), T(2, 5), T(5, 1), T(1, 1, 5), T(5, dtype=torch.float16)],
        "addend": [None, 1.0, T(2), T(3, 5), T(1, 2, 5), T(2, 5, dtype=torch.float64)],
        "scale": [1, T(10), T(1, 5), T(5, dtype=torch.bfloat16)],
        "shift": ["0", T(4)],
        "in_num_col_dims": [0, 3, -1, 1.0, True],
        "activation": ["gelu", "RELU", None, torch.relu],
        "axis": [1, -2, 0.0, False, None],
        "begin_norm_axis": [2, -3, 1.0, True],
        "epsilon": BAD_EPSILONS,
        "return_stats": [0],
    },
}

each_device = pytest.mark.parametrize("device", ["cpu", "meta"])


def call(op, device, **changes):
    arguments = {
        name: torch.ones(v.shape, dtype=v.dtype, device=device) if isinstance(v, T) else v
        for name, v in (LEGAL[op] | changes).items()
    }
    return getattr(ops, op)(**arguments)


def refused(name):
    return pytest.raises(ValueError, match=rf"^{re.escape(name)} ")


@each_device
@pytest.mark.parametrize(
    ("op", "shape"),
    [("conv3d", (1, 6, 3, 3, 3)), ("instance_norm", (2, 3, 4)), ("fc_add_layer_norm", (2, 5))],
)
def test_the_starting_point_is_legal(op, shape, device):
    assert call(op, device).shape == shape


@each_device
@pytest.mark.parametrize(("op", "name"), [(op, name) for op in ILLEGAL for name in ILLEGAL[op]])
def test_an_illegal_argument_is_named(op, name, device):
    for value in ILLEGAL[op][name]:
        with refused(name):
            call(op, device, **{name: value})
            pytest.fail(f"{name}={value!r} was accepted")


@pytest.mark.parametrize("op", LEGAL)
def test_a_tensor_on_another_device_is_named(op):
    with refused("bias"):
        call(op, "cpu", bias=torch.ones(LEGAL[op]["bias"].shape, device="meta"))


def test_dilation_can_empty_the_output():
    with pytest.raises(ValueError, match=r"output would be empty.*dilation"):
        call("conv3d", "cpu", dilation=3)


def test_the_addend_is_checked_against_the_axes_that_it_faces():
    assert call("fc_add_layer_norm", "cpu", addend=T(2), axis=0).shape == (2, 5)
    with refused("addend"):
        call("fc_add_layer_norm", "cpu", addend=T(5), axis=0)


def test_numpy_scalars_are_numbers_too():
    assert call("conv3d", "cpu", stride=np.int64(2), groups=np.int32(2)).shape == (1, 6, 2, 2, 2)
    assert call("instance_norm", "cpu", epsilon=np.float32(1e-3)).shape == (2, 3, 4)


@pytest.mark.parametrize(
    ("layer", "ranks"),
    [(ops.InstanceNorm1d, (2, 3)), (ops.InstanceNorm2d, (4,)), (ops.InstanceNorm3d, (5,))],
)
def test_layers_accept_only_their_ranks_and_channels(layer, ranks):
    for rank in range(7):
        x = torch.ones((2,) * rank)
        if rank in ranks:
            assert layer(2)(x).shape == x.shape
            with refused("x"):
                layer(3, affine=False)(x)
        else:
            with refused("x"):
                layer(2)(x)


@pytest.mark.parametrize(
    ("name", "mistake"),
    [
        ("channels", lambda: ops.InstanceNorm2d(0)),
        ("channels", lambda: ops.InstanceNorm1d(True)),
        ("affine", lambda: ops.InstanceNorm3d(2, 1e-5)),
        ("x", lambda: ops.InstanceNorm1d(2)([[1.0, 2.0]])),
        ("x", lambda: ops.ConvNormPool()(torch.ones(2, 6, 6))),
        ("x", lambda: ops.ConvNormPool()(torch.ones(1, 3, 6, 6))),
        ("x", lambda: ops.ConvNormPool()(torch.ones(1, 2, 6, 3))),
        ("hidden", lambda: ops.SoftmaxLinear(-4)),
        ("hidden", lambda: ops.SoftmaxLinearList(4.0)),
        ("x", lambda: ops.SoftmaxLinear(4)(torch.ones(2, 5))),
        ("x_list", lambda: ops.SoftmaxLinearList(4)(torch.ones(2, 4), True)),
        ("x_list", lambda: ops.SoftmaxLinearList(4)([torch.ones(2, 4)], True)),
        ("x_list[0]", lambda: ops.SoftmaxLinearList(4)([None, torch.ones(2, 4)], True)),
        ("x_list[1]", lambda: ops.SoftmaxLinearList(4)([torch.ones(2, 4), torch.ones(3)], True)),
        ("bool_value", lambda: ops.SoftmaxLinearList(4)([torch.ones(2, 4)] * 2, "false")),
    ],
)
def test_modules_name_an_illegal_argument(name, mistake):
    with refused(name):
        mistake()
