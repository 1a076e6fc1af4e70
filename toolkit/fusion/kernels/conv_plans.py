"""List the plans worth trying for a call of `fused_conv3d`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from toolkit.fusion.conv3d_op import output_shape
from toolkit.fusion.kernels import conv_direct, conv_gemm
from toolkit.fusion.kernels.plan import (
    Call,
    Gpu,
    Launch,
    Plan,
    block,
    blocks,
    extent,
    types,
    vector_width,
)


class Problem(NamedTuple):
    x: tuple[int, ...]
    x_strides: tuple[int, ...]
    weight: tuple[int, ...]
    y: tuple[int, ...]
    stride: tuple[int, ...]
    before: tuple[int, ...]
    """The padding before each axis. The output's size implies the padding after it."""
    dilation: tuple[int, ...]
    dtype: torch.dtype
    tf32: bool


# `tl.dot` takes 16 channels at a time, so with fewer it multiplies zeros.
_DOT_CHANNELS = 16
# The direct kernel unrolls a row. These bound its registers and the time it takes to compile.
_MOST_CELLS, _MOST_SUMS, _MOST_PRODUCTS, _MOST_HELD_TAPS = 64, 32, 256, 32
_REORDER_BLOCK = 512


def prepare(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Call:
    shape = output_shape(x, weight, bias, stride, padding, dilation, groups)
    if weight.shape[1] < _DOT_CHANNELS:
        x = x.contiguous()
    y = x.new_empty(shape)
    bias = None if bias is None else bias.contiguous()
    tf32 = x.dtype == torch.float32 and torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    geometry = tuple(stride), tuple(padding[::2]), tuple(dilation)
    problem = Problem(x.shape, x.stride(), weight.shape, shape, *geometry, x.dtype, tf32)
    return Call(plans, problem, {"x": x, "weight": weight.contiguous(), "bias": bias, "y": y}, y)


def plans(problem: Problem, gpu: Gpu) -> list[Plan]:
    filters, channels, *kernel = problem.weight
    span = (kernel[2] - 1) * problem.dilation[2] + problem.stride[2]
    if channels >= _DOT_CHANNELS or span > _MOST_CELLS:
        return _gemm_plans(problem)
    direct = _direct_plans(problem, gpu)
    per_group = filters * channels // problem.x[1]
    if per_group < 8:
        return direct
    products = _gemm_plans(problem)
    return [*products, direct[0]] if channels >= 4 else [*direct, products[0]]


def _direct_plans(problem: Problem, gpu: Gpu) -> list[Plan]:
    (depth, _, width), stride = problem.weight[2:], problem.stride
    rolls = stride[0] == problem.dilation[0] == 1 and depth * width <= _MOST_PRODUCTS
    roll = depth if rolls and depth <= _MOST_SUMS else 1
    vector = vector_width(problem.dtype, problem.x[4], problem.y[4])
    while vector > 1 and (
        roll * vector > _MOST_SUMS
        or roll * vector * width > _MOST_PRODUCTS
        or vector * stride[2] > _MOST_CELLS
    ):
        vector //= 2
    # Cut the depth into runs for several waves of threads. Each run repeats `roll - 1` planes of
    # its neighbour, so make them shorter than twice that only to occupy the GPU at all.
    planes = problem.y[2]
    threads = math.prod(problem.y) // (planes * vector)
    waves, least = (blocks(each * gpu.processors, threads) for each in (4096, 256))
    runs = min(max(min(waves, planes // max(1, 2 * (roll - 1))), least), planes)
    choices = [(vector, runs, 4), (vector, blocks(runs, 3), 2), (max(1, vector // 2), runs, 4)]
    found = (_direct_plan(problem, roll, *choice) for choice in choices)
    return list({plan.name: plan for plan in found}.values())


def _direct_plan(problem: Problem, roll: int, vector: int, runs: int, warps: int) -> Plan:
    batch, filters, depth, height, width = problem.y
    run = blocks(depth, runs)
    lanes = batch * blocks(depth, run) * height * (width // vector)
    taps = math.prod(problem.weight[2:])
    values = _values(problem) | {
        "vectors": problem.x[4] // vector,
        "out_vectors": width // vector,
        "run": run,
        "PAD_WIDTH": problem.before[2],
        "LANES": 32 * warps,
        "V": vector,
        "ROLL": roll,
        "HOLD": problem.weight[1:3] == (1, roll) and taps <= _MOST_HELD_TAPS,
    }
    programs = filters * blocks(lanes, 32 * warps)
    launch = Launch(conv_direct.conv3d_direct_kernel, programs, values, warps)
    return Plan(f"direct {run}x{vector} w{warps}", (launch,))


def _gemm_plans(problem: Problem) -> list[Plan]:
    if problem.dtype.itemsize == 2:
        tiles = [(128, 64, 32, 4), (128, 128, 32, 8), (64, 64, 64, 4)]
    else:
        tiles = [(64, 64, 16, 4), (128, 64, 16, 8)]
    return list({plan.name: plan for plan in (_gemm_plan(problem, *t) for t in tiles)}.values())


def _gemm_plan(problem: Problem, positions: int, filters: int, channels: int, warps: int) -> Plan:
    values = _values(problem)
    per_group, weights = values["FILTERS"] // values["GROUPS"], math.prod(problem.weight)
    filters, channels = block(per_group, 16, filters), block(values["CHANNELS"], 16, channels)
    values |= dict(
        zip(("x_sample", "x_channel", "x_plane", "x_row", "x_cell"), problem.x_strides, strict=True)
    )
    values |= {"BLOCK_P": positions, "BLOCK_F": filters, "BLOCK_C": channels, "TF32": problem.tf32}
    programs = blocks(math.prod(problem.y) // values["FILTERS"], positions)
    programs *= values["GROUPS"] * blocks(per_group, filters)
    reorder = _values(problem) | {"BLOCK": _REORDER_BLOCK}
    launches = (
        Launch(conv_gemm.conv3d_reorder_kernel, blocks(weights, _REORDER_BLOCK), reorder, 4),
        Launch(conv_gemm.conv3d_gemm_kernel, programs, values, warps, 3),
    )
    name = f"gemm {positions}x{filters}x{channels} w{warps}"
    return Plan(name, launches, {"by_tap": (weights, problem.dtype)})


def _values(problem: Problem) -> dict[str, Any]:
    # How far a window reaches counts too: a masked index must not wrap into the tensor.
    axes = zip(problem.y[2:], problem.stride, problem.weight[2:], problem.dilation, strict=True)
    reach = max(out * stride + kernel * dilation for out, stride, kernel, dilation in axes)
    sizes = extent(problem.x, problem.x_strides), math.prod(problem.y), math.prod(problem.weight)
    named = {
        "depth height width": problem.x[2:],
        "out_depth out_height out_width": problem.y[2:],
        "pad_depth pad_height pad_width": problem.before,
        "FILTERS CHANNELS KD KH KW": problem.weight,
        "SD SH SW": problem.stride,
        "DD DH DW": problem.dilation,
        "batch GROUPS": (problem.x[0], problem.x[1] // problem.weight[1]),
    }
    values = types(problem.dtype, reach, *sizes)
    for names, numbers in named.items():
        values |= dict(zip(names.split(), numbers, strict=True))
    return values
