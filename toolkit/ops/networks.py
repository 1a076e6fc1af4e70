"""The small networks that exercise training and the inference decorator."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.ops.arguments import check_flag, check_input, check_int, check_tensor
from toolkit.ops.normalization import InstanceNorm2d

SOFTMAX_REPEATS = 5


class ConvNormPool(nn.Module):
    """`Conv2d(2, 4, 3)` with no bias, `InstanceNorm2d(4)`, then a 2x2 max pool."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(2, 4, 3, bias=False)
        self.norm = InstanceNorm2d(4)

    def forward(self, x: Tensor) -> Tensor:
        check_input("x", x)
        if x.dim() != 4 or x.shape[1] != 2 or x.shape[2] < 4 or x.shape[3] < 4:
            raise ValueError(
                f"x must have shape [N, 2, H, W] with H and W at least 4, got {list(x.shape)}"
            )
        return F.max_pool2d(self.norm(self.conv(x)), 2, 2)


class _SoftmaxChain(nn.Module):
    def __init__(self, hidden: int) -> None:
        check_int("hidden", hidden, 1)
        super().__init__()
        self.hidden = hidden
        self.func = nn.Linear(hidden, hidden)

    def _chain(self, name: str, x: Tensor) -> Tensor:
        check_input(name, x)
        if x.dim() == 0 or x.shape[-1] != self.hidden:
            raise ValueError(f"{name} must have shape [..., {self.hidden}], got {list(x.shape)}")
        for _ in range(SOFTMAX_REPEATS):
            x = torch.softmax(x, -1)
        return self.func(x.to(self.func.weight.dtype))


class SoftmaxLinear(_SoftmaxChain):
    """Five softmaxes over the last axis, a cast to the linear's dtype, then `func`, a Linear."""

    def forward(self, x: Tensor) -> Tensor:
        return self._chain("x", x)


class SoftmaxLinearList(_SoftmaxChain):
    """`SoftmaxLinear` of `x_list[0]`, plus `x_list[1]`, times 3 if `bool_value`, else 2."""

    def forward(self, x_list: Sequence[Tensor], bool_value: bool) -> Tensor:
        if not isinstance(x_list, (list, tuple)) or len(x_list) != 2:
            raise ValueError("x_list must be a list or tuple of two tensors")
        check_tensor("x_list[1]", x_list[1])
        check_flag("bool_value", bool_value)
        y = self._chain("x_list[0]", x_list[0])
        if x_list[1].shape != y.shape:
            raise ValueError(
                f"x_list[1] must have the shape of x_list[0], {list(y.shape)}, "
                f"got {list(x_list[1].shape)}"
            )
        return (y + x_list[1]) * (3 if bool_value else 2)
