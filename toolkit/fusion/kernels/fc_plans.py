"""List the plans worth trying for a call of `fused_fc_add_layer_norm`.

The `rows` plans with 256-column tiles can spill 800 bytes a thread. They stay because they move the
fewest bytes.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from toolkit.fusion.kernels import fc_kernels
from toolkit.fusion.kernels.plan import (
    Call,
    Gpu,
    Launch,
    Plan,
    Tensors,
    block,
    blocks,
    extent,
    types,
    vector_width,
)


class Problem(NamedTuple):
    m: int
    k: int
    n: int
    x_strides: tuple[int, ...]
    weight_strides: tuple[int, ...]
    addend_strides: tuple[int, ...]
    dtype: torch.dtype
    epsilon: float
    relu: bool
    tf32: bool


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k} w{self.warps} s{self.stages}"


# The keys are an operand's bytes. 16-bit tiles of 64 rows or more run on Hopper's wgmma. The last
# of each group fits the 99 KiB of shared memory of the smallest GPUs since Ampere.
_TILES = {
    2: (
        Tile(128, 256, 64, 8, 3),
        Tile(64, 256, 32, 4, 4),
        Tile(128, 128, 64, 8, 3),
    ),
    4: (Tile(64, 128, 32, 8, 3), Tile(32, 256, 16, 8, 3)),
    8: (Tile(32, 64, 16, 4, 2),),
}
_FEW_ROWS = 16
_WIDEST_ROW_TILE = 4096


def prepare(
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
) -> Call:
    if transposed:
        weight = weight.t()
    k, n = weight.shape
    shape, m = addend.shape, addend.numel() // n
    # These reshapes copy only what two strides cannot describe, and refuse a wrong size, which
    # the kernel would read past.
    x, addend = x.reshape(m, k), addend.reshape(m, n)
    if addend.dtype == torch.float64:
        x, weight = x.double(), weight.double()  # tl.dot sums only float64 operands in float64
    y = addend.new_empty(shape)
    tensors: Tensors = {"x": x, "weight": weight, "addend": addend, "y": y}
    tensors |= {"bias": _row(bias, n), "scale": _row(scale, n), "shift": _row(shift, n)}
    result: Any = y
    if stats_rank is not None:
        mean, variance = (y.new_empty(shape[:stats_rank]) for _ in range(2))
        tensors |= {"mean_out": mean, "variance_out": variance}
        result = y, mean, variance
    tf32 = x.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    strides = x.stride(), weight.stride(), addend.stride()
    return Call(plans, Problem(m, k, n, *strides, x.dtype, epsilon, relu, tf32), tensors, result)


def _row(tensor: Tensor | None, n: int) -> Tensor | None:
    if tensor is None:
        return None
    return (tensor if tensor.shape == (n,) else tensor.reshape(n)).contiguous()


def plans(problem: Problem, gpu: Gpu) -> list[Plan]:
    tiles = list(dict.fromkeys(_shrink(tile, problem) for tile in _TILES[problem.dtype.itemsize]))
    whole_rows = [_whole_rows(problem, tile) for tile in tiles]
    small = _shrink(Tile(_FEW_ROWS, 256, 32, 4, 2), problem)
    if problem.dtype.itemsize == 8:
        small = small._replace(n=min(small.n, 64))
    if blocks(problem.m, 64) >= gpu.processors:
        splits = [_split(problem, tile) for tile in tiles if tile.m == tiles[0].m]
        if problem.n > max(tile.n for tile in tiles):
            return [*splits, *whole_rows]
        return [*_resident(problem, gpu), *whole_rows, splits[0]]
    # Too few rows to give each processor a large tile.
    narrow = _shrink(Tile(64, 64, 128 // problem.dtype.itemsize, 4, 3), problem)
    few = [_whole_rows(problem, small), _split(problem, narrow)]
    return [*(few if problem.n <= small.n else few[::-1]), whole_rows[-1]]


def _shrink(tile: Tile, problem: Problem) -> Tile:
    """Shrink the tile to the problem, but not below the 16 that `tl.dot` needs."""
    m, n = block(problem.m, 16, tile.m), block(problem.n, 16, tile.n)
    warps = tile.warps if m * n >= 8192 else 4
    return Tile(m, n, block(problem.k, 16, tile.k), warps, tile.stages)


def _whole_rows(problem: Problem, tile: Tile) -> Plan:
    launch = _launch(fc_kernels.fc_add_layer_norm_kernel, blocks(problem.m, tile.m), problem, tile)
    return Plan(f"rows {tile}", (launch,))


def _resident(problem: Problem, gpu: Gpu) -> list[Plan]:
    n, k, size = block(problem.n, 16, 2**31), block(problem.k, 16, 2**31), problem.dtype.itemsize
    tile = Tile(64, n, k, 8 if max(n, k) > 128 else 4, 1)
    # The weight, a tile of x, and one of the result on its way out.
    shared = size * (k * n + tile.m * k + tile.m * n)
    # Without any depth, the kernel would take its one tile for a full one, and mask nothing.
    if size != 2 or not problem.k or max(n, k) > 256 or shared > gpu.shared_bytes:
        return []
    programs = min(blocks(problem.m, tile.m), gpu.processors * min(gpu.shared_bytes // shared, 4))
    launch = _launch(fc_kernels.fc_add_layer_norm_resident_kernel, programs, problem, tile)
    return [Plan(f"resident {tile}", (launch,))]


def _split(problem: Problem, tile: Tile) -> Plan:
    m, n = problem.m, problem.n
    width = block(n, 16, _WIDEST_ROW_TILE)
    rows = Tile(max(1, 2048 // width), width, 16, 8 if width > 2048 else 4, 1)
    launches = (
        _launch(fc_kernels.fc_product_kernel, blocks(m, tile.m) * blocks(n, tile.n), problem, tile),
        _launch(fc_kernels.fc_add_layer_norm_kernel, blocks(m, rows.m), problem, rows),
    )
    # The product is rounded where eager rounds it. In float32 it would cost as much as the rest.
    return Plan(f"split {tile}", launches, {"product": (m * n, problem.dtype)})


def _launch(kernel: Any, programs: int, problem: Problem, tile: Tile) -> Launch:
    m, k, n = problem.m, problem.k, problem.n
    (x_row, x_col), (addend_row, addend_col) = problem.x_strides, problem.addend_strides
    align = vector_width(problem.dtype, x_row, addend_row)
    extents = (
        extent((m, k), problem.x_strides),
        extent((k, n), problem.weight_strides),
        extent((m, n), problem.addend_strides),
    )
    values = types(problem.dtype, m * n, *extents) | {
        "m": m,
        "x_row": x_row // align,
        "x_col": x_col,
        "addend_row": addend_row // align,
        "addend_col": addend_col,
        "k_steps": blocks(k, tile.k),
        "N": n,
        "K": k,
        "WEIGHT_ROW": problem.weight_strides[0],
        "WEIGHT_COL": problem.weight_strides[1],
        "ALIGN": align,
        "EPSILON": problem.epsilon,
        "RELU": problem.relu,
        "TF32": problem.tf32,
        "BLOCK_M": tile.m,
        "BLOCK_N": tile.n,
        "BLOCK_K": tile.k,
    }
    return Launch(kernel, programs, values, tile.warps, tile.stages)
