"""The built-in operators: PaddlePaddle's semantics on torch's native kernels.

Tensors are non-empty 16, 32 or 64-bit floats on one device. Outside autocast they share x's dtype,
but a norm's parameters may be float32 beside a 16-bit x.
"""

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
