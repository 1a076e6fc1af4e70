"""The Triton kernel. One program owns BLOCK_M rows, since a norm needs a whole row.

It walks along them in tiles of BLOCK_N columns, merging each tile into the rows' mean and
variance. The last tile is normalised straight from registers. Earlier ones wait in `spill`, so a
row of at most BLOCK_N columns never touches memory between the product and the result.
"""

# Triton reads annotations as kernel types, so only compile-time constants have one.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl


@triton.jit
def fc_add_layer_norm_kernel(
    x, weight, bias, addend, scale, shift, y, mean_out, variance_out, spill,
    m, n, k, x_row, x_col, weight_row, weight_col, addend_row, addend_col,
    EPSILON: tl.constexpr, RELU: tl.constexpr, PRECISION: tl.constexpr, SUM: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    # Every index is 64-bit before it meets a stride: a tensor may have 2**31 elements or more.
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tl.arange(0, BLOCK_N).to(tl.int64)
    row_ok = (rows < m)[:, None]
    x += rows[:, None] * x_row
    addend += rows[:, None] * addend_row
    row_start = rows[:, None] * n
    last = (n - 1) // BLOCK_N * BLOCK_N

    mean = tl.zeros((BLOCK_M,), SUM)
    squares = tl.zeros((BLOCK_M,), SUM)
    tile = tl.zeros((BLOCK_M, BLOCK_N), SUM)
    for start in range(0, n, BLOCK_N):
        cols = (start + columns)[None, :]
        tile = _product(
            x, weight, row_ok, cols, n, k, x_col, weight_row, weight_col,
            PRECISION, SUM, BLOCK_M, BLOCK_N, BLOCK_K,
        )  # fmt: skip
        if bias is not None:
            tile += tl.load(bias + cols, cols < n, 0.0).to(SUM)
        if RELU:
            tile = tl.where(tile < 0, 0.0, tile)  # tl.maximum would hide a NaN
        tile += tl.load(addend + cols * addend_col, row_ok & (cols < n), 0.0).to(SUM)
        mean, squares = _merge(mean, squares, start, tile, cols < n, SUM)
        if spill is not None:
            tl.store(spill + row_start + cols, tile, row_ok & (cols < last))

    variance = squares / n
    inv_std = 1 / tl.sqrt(variance + tl.full((BLOCK_M,), EPSILON, SUM))
    if mean_out is not None:
        tl.store(mean_out + rows, mean, rows < m)
        tl.store(variance_out + rows, variance, rows < m)
    _finish(y + row_start, tile, mean, inv_std, scale, shift, row_ok, (last + columns)[None, :], n)
    if spill is not None:
        tl.debug_barrier()  # a thread may read what another one spilled
        for start in range(0, last, BLOCK_N):
            cols = (start + columns)[None, :]
            tile = tl.load(spill + row_start + cols, row_ok, 0.0)
            _finish(y + row_start, tile, mean, inv_std, scale, shift, row_ok, cols, n)


@triton.jit
def _product(
    x, weight, row_ok, cols, n, k, x_col, weight_row, weight_col,
    PRECISION: tl.constexpr, SUM: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    tile = tl.zeros((BLOCK_M, BLOCK_N), SUM)
    for start in range(0, k, BLOCK_K):
        ks = start + tl.arange(0, BLOCK_K).to(tl.int64)
        left = tl.load(x + ks[None, :] * x_col, row_ok & (ks < k)[None, :], 0.0)
        offsets = ks[:, None] * weight_row + cols * weight_col
        right = tl.load(weight + offsets, (ks < k)[:, None] & (cols < n), 0.0)
        tile = tl.dot(left, right, tile, input_precision=PRECISION, out_dtype=SUM)
    return tile


@triton.jit
def _merge(mean, squares, seen, tile, col_ok, SUM: tl.constexpr):
    """Chan's update of a mean and a sum of squared deviations; a large mean cancels nothing."""
    count = tl.sum(col_ok.to(SUM))
    tile_mean = tl.sum(tl.where(col_ok, tile, 0.0), 1) / count
    centred = tl.where(col_ok, tile - tile_mean[:, None], 0.0)
    step = tile_mean - mean
    share = count / (count + seen)
    return mean + step * share, squares + tl.sum(centred * centred, 1) + step * share * seen * step


@triton.jit
def _finish(y, tile, mean, inv_std, scale, shift, row_ok, cols, n):
    tile = (tile - mean[:, None]) * inv_std[:, None]
    if scale is not None:
        tile *= tl.load(scale + cols, cols < n, 0.0).to(tile.dtype)
    if shift is not None:
        tile += tl.load(shift + cols, cols < n, 0.0).to(tile.dtype)
    tl.store(y + cols, tile, row_ok & (cols < n))
