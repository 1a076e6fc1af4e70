"""The built-in operators: PaddlePaddle's semantics on torch's native kernels."""

from toolkit.ops.convolution import conv3d
from toolkit.ops.fully_connected import fc_add_layer_norm
from toolkit.ops.networks import ConvNormPool, SoftmaxLinear, SoftmaxLinearList
from toolkit.ops.normalization import InstanceNorm1d, InstanceNorm2d, InstanceNorm3d, instance_norm

__all__ = [
    "ConvNormPool",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "SoftmaxLinear",
    "SoftmaxLinearList",
    "conv3d",
    "fc_add_layer_norm",
    "instance_norm",
]
