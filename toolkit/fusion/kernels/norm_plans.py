"""List the plans worth trying for a call of `fused_instance_norm`."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from toolkit.fusion.kernels import norm_kernels
from toolkit.fusion.kernels.plan import (
    Call,
    Gpu,
    Launch,
    Plan,
    block,
    blocks,
    sum_dtype,
    types,
    vector_width,
)


class Problem(NamedTuple):
    instances: int
    channels: int
    """The length of scale and bias, which repeat along the instances."""
    size: int
    dtype: torch.dtype
    epsilon: float


class Tiling(NamedTuple):
    """How a program divides a chunk into tiles."""

    block: int
    steps: int
    warps: int
    stages: int

    def __str__(self) -> str:
        return f"{self.steps}x{self.block} w{self.warps} s{self.stages}"


_LARGEST_TILE = 16384
# Every program of the second pass merges all its instance's partials, so they must be few.
_MOST_CHUNKS = 512


def prepare(
    x: Tensor, scale: Tensor | None, bias: Tensor | None, epsilon: float, stats: bool = False
) -> Call:
    x = x.contiguous()
    shape, y = x.shape, torch.empty_like(x, memory_format=torch.contiguous_format)
    instances, parameter = shape[0] * shape[1], bias if scale is None else scale
    tensors = {
        "x": x,
        "scale": None if scale is None else scale.contiguous(),
        "bias": None if bias is None else bias.contiguous(),
        "y": y,
    }
    result: Any = y
    if stats:
        mean, inv_std = (x.new_empty(instances, dtype=sum_dtype(x.dtype)) for _ in range(2))
        tensors |= {"mean_out": mean, "inv_std_out": inv_std}
        result = y, mean, inv_std
    channels = 1 if parameter is None else parameter.numel()
    problem = Problem(instances, channels, math.prod(shape[2:]), x.dtype, epsilon)
    return Call(plans, problem, tensors, result)


def plans(problem: Problem, gpu: Gpu) -> list[Plan]:
    # Registers run out sooner for float64, and for scalar loads, which each need an address.
    has_spare_registers = (
        problem.dtype.itemsize < 8 and vector_width(problem.dtype, problem.size) > 1
    )
    if problem.size <= _LARGEST_TILE // (1 if has_spare_registers else 2):
        return list({p.name: p for p in (_whole(problem, each) for each in (16, 32))}.values())
    tile = min(4096, 16384 // problem.dtype.itemsize) // (1 if has_spare_registers else 2)
    found = [
        _two_launches(problem, Tiling(tile, 8, 4, 3)),
        _two_launches(problem, Tiling(tile, 2, 4, 1)),
    ]
    for tiling, each in ((Tiling(tile, 4, 4, 3), 3), (Tiling(tile, 2, 4, 1), 6)):
        found.append(_trailing(problem, tiling, each * gpu.processors))
    if problem.instances >= gpu.processors:
        wide = [
            _rereading(problem, Tiling(n * tile, 0, 4 * n, stages))
            for n, stages in ((4, 3), (2, 4))
        ]
        found = [*wide, *found] if problem.size <= 2**17 else [*found, wide[0]]
    return list({plan.name: plan for plan in found}.values())


def _whole(problem: Problem, per_thread: int) -> Plan:
    width = block(problem.size, 1, _LARGEST_TILE)
    rows = block(problem.instances, 1, max(1, 64 * per_thread // width))
    warps = block(rows * width // (32 * per_thread), 1, 16)
    values = _values(problem) | {"ROWS": rows, "BLOCK": width}
    programs = blocks(problem.instances, rows)
    launch = Launch(norm_kernels.instance_norm_kernel, programs, values, warps)
    return Plan(f"whole {rows}x{width} w{warps}", (launch,))


def _rereading(problem: Problem, tiling: Tiling) -> Plan:
    tiling = tiling._replace(steps=blocks(problem.size, tiling.block))
    kernel, values = norm_kernels.instance_norm_rereading_kernel, _tiled_values(problem, tiling)
    return Plan(f"rereading {tiling}", (Launch(kernel, problem.instances, values, tiling.warps),))


def _two_launches(problem: Problem, tiling: Tiling) -> Plan:
    tiling = _with_few_chunks(problem, tiling)
    values = _tiled_values(problem, tiling)
    programs = problem.instances * values["chunks"]
    kernels = norm_kernels.instance_norm_statistics_kernel, norm_kernels.instance_norm_apply_kernel
    launches = tuple(Launch(kernel, programs, values, tiling.warps) for kernel in kernels)
    return Plan(f"two launches {tiling}", launches, _partials(problem, programs))


def _trailing(problem: Problem, tiling: Tiling, slack: int) -> Plan:
    """With `slack` near the number of programs that run at once, hardly any of them waits."""
    tiling = _with_few_chunks(problem, tiling)
    values = _tiled_values(problem, tiling)
    total = problem.instances * values["chunks"]
    lag = min(values["chunks"] + slack, total)
    kernel = norm_kernels.instance_norm_trailing_kernel
    launch = Launch(kernel, total + lag, values | {"lag": lag}, tiling.warps)
    name = f"trailing {tiling} lag {lag}"
    return Plan(name, (launch,), _partials(problem, total), counters=1 + problem.instances)


def _with_few_chunks(problem: Problem, tiling: Tiling) -> Tiling:
    return tiling._replace(
        steps=max(tiling.steps, blocks(problem.size, tiling.block * _MOST_CHUNKS))
    )


def _partials(problem: Problem, chunks: int) -> dict[str, tuple[int, torch.dtype]]:
    return {"partials": (2 * chunks, sum_dtype(problem.dtype))}


def _tiled_values(problem: Problem, tiling: Tiling) -> dict[str, Any]:
    chunks = blocks(problem.size, tiling.block * tiling.steps)
    return _values(problem) | {
        "chunks": chunks,
        "steps": tiling.steps,
        "BLOCK": tiling.block,
        "STAGES": tiling.stages,
        "CHUNKS": block(chunks, 32, _MOST_CHUNKS),
    }


def _values(problem: Problem) -> dict[str, Any]:
    align = vector_width(problem.dtype, problem.size)
    return types(problem.dtype, problem.instances * problem.size) | {
        "instances": problem.instances,
        "channels": problem.channels,
        "vectors": problem.size // align,
        "ALIGN": align,
        "EPSILON": problem.epsilon,
    }
