"""The `opgauge::fused_fc_add_layer_norm` op: its schema and its CPU, CUDA and fake versions.

It computes `layer_norm(relu?(x @ weight + bias) + addend)` on rows: x is read as `[rows, K]` and
the addend as `[rows, n]`, whatever their shapes. weight is `[K, n]`, or `[n, K]` if `transposed`.
The result has the addend's shape and dtype. The `stats` overload adds each row's mean and biased
variance, shaped like the addend's first `stats_rank` axes.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from toolkit.fusion.registration import define, on_gpu

_ARGUMENTS = (
    "Tensor x, Tensor weight, Tensor? bias, Tensor addend, Tensor? scale, Tensor? shift, "
    "float epsilon, bool relu, bool transposed"
)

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


def _fake(x: Tensor, weight: Tensor, bias: Tensor | None, addend: Tensor, *rest: Any) -> Tensor:
    return addend.new_empty(addend.shape)


def _fake_stats(
    x: Tensor, weight: Tensor, bias: Tensor | None, addend: Tensor, *rest: Any
) -> Result:
    rows = addend.shape[: rest[-1]]
    return addend.new_empty(addend.shape), addend.new_empty(rows), addend.new_empty(rows)


_cuda = partial(on_gpu, "fc_plans")
define(f"fused_fc_add_layer_norm({_ARGUMENTS}) -> Tensor", _cpu, _cuda, _fake)
define(
    f"fused_fc_add_layer_norm.stats({_ARGUMENTS}, int stats_rank) -> (Tensor, Tensor, Tensor)",
    _cpu,
    _cuda,
    _fake_stats,
)
FC_ADD_LAYER_NORM = torch.ops.opgauge.fused_fc_add_layer_norm
