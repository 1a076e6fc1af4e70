"""A plan is one way to compute a call: some kernel launches, and the scratch that they share."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

Tensors = dict[str, Tensor | None]

# Half of what int32 holds, which leaves room for the masked lanes past a tensor's end.
_LARGEST_32_BIT_OFFSET = 2**30
VECTOR_BYTES = 16


class Gpu(NamedTuple):
    processors: int
    shared_bytes: int
    """The most shared memory that one program may have."""


@dataclass(frozen=True)
class Launch:
    kernel: Any
    programs: int
    """Every grid has one axis: the other two end at 65535."""
    values: dict[str, Any]
    """The kernel's parameters after its tensors, by name. Those that it lacks are ignored."""
    warps: int
    stages: int = 1


@dataclass(frozen=True)
class Plan:
    name: str
    launches: tuple[Launch, ...]
    scratch: dict[str, tuple[int, torch.dtype]] = field(default_factory=dict)
    counters: int = 0
    """How many zeroed int32 the kernels find in the tensor `counters`."""


class Call(NamedTuple):
    """An op's arguments, ready for any of its plans."""

    planner: Callable[[Any, Gpu], list[Plan]]
    """Gives the plans for `problem`, the likeliest first."""
    problem: Hashable
    """Everything that the plans depend on."""
    tensors: Tensors
    """The keys are the kernels' parameter names. `y` is the main result."""
    result: Any


class CompiledPlan:
    """A plan compiled for tensors of these dtypes and alignments, to call with any like them.

    It skips Triton's own dispatch, which would inspect some thirty arguments on every call.
    """

    def __init__(self, plan: Plan, tensors: Tensors) -> None:
        self.plan, self.binaries, self._steps = plan, [], []
        tensors = self._with_scratch(tensors)
        for launch in plan.launches:
            kernel, grid = launch.kernel, (launch.programs, 1, 1)
            names = [name for name in kernel.arg_names if name not in launch.values]
            values = [launch.values[name] for name in kernel.arg_names[len(names) :]]
            arguments = *map(tensors.get, names), *values
            binary = kernel.warmup(
                *arguments, grid=grid, num_warps=launch.warps, num_stages=launch.stages
            )
            self.binaries.append(binary)
            # Triton's interpreter has no binary. Indexing one loads it, or raises OutOfResources.
            self._steps.append(((kernel if binary is None else binary)[grid], names, values))

    def __call__(self, tensors: Tensors) -> None:
        tensors = self._with_scratch(tensors)
        for run, names, values in self._steps:
            run(*map(tensors.get, names), *values)

    def _with_scratch(self, tensors: Tensors) -> Tensors:
        """Allocate new scratch for each call, so that streams and CUDA graphs never share it."""
        plan, y = self.plan, tensors["y"]
        assert y is not None
        for name, (size, dtype) in plan.scratch.items():
            tensors = tensors | {name: y.new_empty(size, dtype=dtype)}
        if plan.counters:
            tensors = tensors | {"counters": y.new_zeros(plan.counters, dtype=torch.int32)}
        return tensors


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def types(dtype: torch.dtype, *extents: int) -> dict[str, Any]:
    """Choose the SUM and INDEX types. Only big tensors get 64-bit offsets, which cost registers."""
    return {
        "SUM": tl.float64 if dtype == torch.float64 else tl.float32,
        "INDEX": tl.int64 if max(extents) > _LARGEST_32_BIT_OFFSET else tl.int32,
    }


def extent(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """A bound on a tensor's indices and offsets."""
    return sum(size * max(stride, 1) for size, stride in zip(shape, strides, strict=True))


def vector_width(dtype: torch.dtype, *sizes: int) -> int:
    """How many elements one load can take from rows of these sizes.

    Triton only notices multiples of 16, so kernels take a size as a count of such vectors.
    """
    return math.gcd(VECTOR_BYTES // dtype.itemsize, *sizes)


def block(size: int, least: int, most: int) -> int:
    """The power of two that holds `size`, within bounds."""
    return min(max(1 << (max(size, 1) - 1).bit_length(), least), most)


def blocks(size: int, each: int) -> int:
    return -(-size // each)
