"""The `opgauge::fused_fc_add_layer_norm` op: its schema and its CPU, CUDA and fake versions.

It computes `layer_norm(relu?(x @ weight + bias) + addend)` on rows: x is read as `[rows, K]` and
the addend as `[rows, n]`, whatever their shapes. weight is `[K, n]`, or `[n, K]` if `transposed`.
The result has the addend's shape and dtype. The `stats` overload adds each row's mean and biased
variance, shaped like the addend's first `stats_rank` axes.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

_ARGUMENTS = (
    "Tensor x, Tensor weight, Tensor? bias, Tensor addend, Tensor? scale, Tensor? shift, "
    "float epsilon, bool relu, bool transposed"
)

# The plain Library API, because `torch.library.custom_op` adds its own checks to every timed call.
_LIBRARY = torch.library.Library("opgauge", "FRAGMENT")
_LIBRARY.define(f"fused_fc_add_layer_norm({_ARGUMENTS}) -> Tensor")
_LIBRARY.define(
    f"fused_fc_add_layer_norm.stats({_ARGUMENTS}, int stats_rank) -> (Tensor, Tensor, Tensor)"
)
FUSED = torch.ops.opgauge.fused_fc_add_layer_norm

Result = Tensor | tuple[Tensor, Tensor, Tensor]


def _cpu(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    addend: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    epsilon: float,
    relu: bool,
    transposed: bool,
    stats_rank: int | None = None,
) -> Result:
    """Native kernels on one buffer: the activation and the add allocate nothing."""
    if not transposed:
        weight = weight.t()
    n, k = weight.shape
    if x.shape[-1:] != (k,):
        x = x.reshape(-1, k)
    total = F.linear(x, weight, _flat(bias))
    if relu:
        total.relu_()
    if total.dtype != addend.dtype:
        total = total.to(addend.dtype)
    shape = addend.shape
    if total.shape != shape:
        total = total.view(shape)
    total.add_(addend)
    if shape[-1] == n:
        y = torch.layer_norm(total, (n,), _flat(scale), _flat(shift), epsilon)
    else:
        y = torch.layer_norm(total.view(-1, n), (n,), _flat(scale), _flat(shift), epsilon).view(
            shape
        )
    if stats_rank is None:
        return y
    variance, mean = torch.var_mean(total.view(*shape[:stats_rank], n), -1, correction=0)
    return y, mean, variance


def _flat(row: Tensor | None) -> Tensor | None:
    return row if row is None or row.dim() == 1 else row.reshape(-1)


def _cuda(x: Tensor, *arguments: Any) -> Result:
    try:
        from toolkit.fusion.launch import launch
    except ModuleNotFoundError as error:
        if error.name != "triton":
            raise
        raise RuntimeError("the fused op needs Triton on CUDA: pip install triton") from error
    with torch.cuda.device(x.device):
        return launch(x, *arguments)


def _fake(x: Tensor, weight: Tensor, bias: Tensor | None, addend: Tensor, *rest: Any) -> Tensor:
    return addend.new_empty(addend.shape)


def _fake_stats(
    x: Tensor, weight: Tensor, bias: Tensor | None, addend: Tensor, *rest: Any
) -> Result:
    rows = addend.shape[: rest[-1]]
    return addend.new_empty(addend.shape), addend.new_empty(rows), addend.new_empty(rows)


class _NoBackward(torch.autograd.Function):
    """Torch's own answer to an op with no derivative is a warning and missing gradients."""

    @staticmethod
    def forward(context: Any, kernel: Callable[..., Result], *arguments: Any) -> Any:
        # Detached, since autograd forbids later in-place ops on a view that was made in here.
        result = kernel(*arguments)
        return result.detach() if isinstance(result, Tensor) else tuple(t.detach() for t in result)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError("fused_fc_add_layer_norm is for inference: train the unfused model")


def _run(kernel: Callable[..., Result], *arguments: Any) -> Result:
    # `register_autograd` would double the cost of a small call, with gradients on or off.
    return _NoBackward.apply(kernel, *arguments) if torch.is_grad_enabled() else kernel(*arguments)


for _overload, _fake_version in ((FUSED.default, _fake), (FUSED.stats, _fake_stats)):
    _LIBRARY.impl(_overload, partial(_run, _cpu), "CPU")
    _LIBRARY.impl(_overload, partial(_run, _cuda), "CUDA")
    _LIBRARY.impl(_overload, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(_overload, _fake_version, lib=_LIBRARY)
