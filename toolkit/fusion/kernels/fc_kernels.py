"""fc + add + layer norm. A program owns whole rows, since a norm needs all of a row.

The row strides of x and the addend arrive as counts of ALIGN elements.
"""

# Triton reads annotations as kernel types, so only compile-time constants have one.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from toolkit.fusion.kernels.tiles import inverse_std, merge, moments, multiply_add, within


@triton.jit
def fc_add_layer_norm_kernel(
    x, weight, product, bias, addend, scale, shift, y, mean_out, variance_out,
    m, x_row, x_col, addend_row, addend_col, k_steps,
    N: tl.constexpr, K: tl.constexpr, WEIGHT_ROW: tl.constexpr, WEIGHT_COL: tl.constexpr,
    ALIGN: tl.constexpr, EPSILON: tl.constexpr, RELU: tl.constexpr, TF32: tl.constexpr,
    SUM: tl.constexpr, INDEX: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Walks along its rows in tiles. Given a `product`, it reads that and multiplies nothing.

    The last tile is normalised straight from registers. Earlier ones wait in y, and so in L2.
    They wait centred, or rounding to y's type would drown them in a large mean, and halved, so
    that centring cannot overflow.
    """
    LAST: tl.constexpr = (N - 1) // BLOCK_N * BLOCK_N
    rows = (tl.program_id(0).to(INDEX) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    columns = tl.arange(0, BLOCK_N).to(INDEX)[None, :]
    row_ok = rows < m
    x += rows * x_row * ALIGN
    addend += rows * addend_row * ALIGN
    y += rows * N

    mean = tl.zeros((BLOCK_M, 1), SUM)
    squares = tl.zeros((BLOCK_M, 1), SUM)
    centre = tl.zeros((BLOCK_M, 1), SUM)
    for start in range(0, LAST, BLOCK_N):
        early = _total(
            x, weight, product, bias, addend, rows, row_ok, start + columns, x_col, addend_col,
            k_steps, N, K, WEIGHT_ROW, WEIGHT_COL, RELU, TF32, SUM, BLOCK_M, BLOCK_N, BLOCK_K,
        )  # fmt: skip
        mean, squares = merge(mean, squares, start, early, True, BLOCK_N)
        centre = tl.where(start == 0, mean, centre)
        tl.store(y + start + columns, (early - centre) * 0.5, row_ok)

    cols = LAST + columns
    col_ok = within(cols, N, BLOCK_N)
    tile = _total(
        x, weight, product, bias, addend, rows, row_ok, cols, x_col, addend_col,
        k_steps, N, K, WEIGHT_ROW, WEIGHT_COL, RELU, TF32, SUM, BLOCK_M, BLOCK_N, BLOCK_K,
    )  # fmt: skip
    mean, squares = merge(mean, squares, LAST, tile, col_ok, N - LAST)
    inv_std = _statistics(mean_out, variance_out, mean, squares / N, rows, row_ok, EPSILON)
    _store(y, (tile - mean) * inv_std, scale, shift, row_ok, cols, col_ok)
    if LAST > 0:
        tl.debug_barrier()  # a thread may read what another one wrote
        for start in range(0, LAST, BLOCK_N):
            waiting = tl.load(y + start + columns, row_ok, 0.0).to(SUM)
            tl.debug_barrier()  # and may overwrite what another one reads
            normal = (waiting * 2 + (centre - mean)) * inv_std
            _store(y, normal, scale, shift, row_ok, start + columns, start + columns < N)


@triton.jit
def fc_add_layer_norm_resident_kernel(
    x, weight, bias, addend, scale, shift, y, mean_out, variance_out,
    m, x_row, x_col, addend_row, addend_col,
    N: tl.constexpr, K: tl.constexpr, WEIGHT_ROW: tl.constexpr, WEIGHT_COL: tl.constexpr,
    ALIGN: tl.constexpr, EPSILON: tl.constexpr, RELU: tl.constexpr, TF32: tl.constexpr,
    SUM: tl.constexpr, INDEX: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """For a weight that fits shared memory: a program loads it once, and streams rows past it."""
    cols = tl.arange(0, BLOCK_N).to(INDEX)[None, :]
    ks = tl.arange(0, BLOCK_K).to(INDEX)
    col_ok, k_ok = within(cols, N, BLOCK_N), within(ks, K, BLOCK_K)
    right = tl.load(
        weight + ks[:, None] * WEIGHT_ROW + cols * WEIGHT_COL, k_ok[:, None] & col_ok, 0.0
    )
    x += ks[None, :] * x_col
    addend += cols * addend_col
    ahead = (tl.program_id(0).to(INDEX) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    next_left = tl.load(x + ahead * x_row * ALIGN, (ahead < m) & k_ok[None, :], 0.0)
    next_added = tl.load(addend + ahead * addend_row * ALIGN, (ahead < m) & col_ok, 0.0)
    for index in range(tl.program_id(0), tl.cdiv(m, BLOCK_M), tl.num_programs(0)):
        rows = (tl.cast(index, INDEX) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
        row_ok, left, added = rows < m, next_left, next_added
        # The weight leaves no shared memory for Triton's own pipeline, so the next rows travel
        # into registers while these are worked on.
        later = rows + tl.num_programs(0) * BLOCK_M
        next_left = tl.load(x + later * x_row * ALIGN, (later < m) & k_ok[None, :], 0.0)
        next_added = tl.load(addend + later * addend_row * ALIGN, (later < m) & col_ok, 0.0)
        tile = multiply_add(left, right, tl.zeros((BLOCK_M, BLOCK_N), SUM), TF32)
        tile = _activated(tile, bias, cols, col_ok, RELU) + added.to(SUM)
        mean, squares = moments(tile, col_ok, N)
        inv_std = _statistics(mean_out, variance_out, mean, squares / N, rows, row_ok, EPSILON)
        _store(y + rows * N, (tile - mean) * inv_std, scale, shift, row_ok, cols, col_ok)


@triton.jit
def fc_product_kernel(
    x, weight, product, m, x_row, x_col, k_steps,
    N: tl.constexpr, K: tl.constexpr, WEIGHT_ROW: tl.constexpr, WEIGHT_COL: tl.constexpr,
    ALIGN: tl.constexpr, TF32: tl.constexpr, SUM: tl.constexpr, INDEX: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """`x @ weight` alone, for rows so few or so wide that owning them leaves the GPU idle."""
    ACROSS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    program = tl.program_id(0).to(INDEX)
    rows = (program // ACROSS * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    cols = (program % ACROSS * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    row_ok, col_ok = rows < m, within(cols, N, BLOCK_N)
    tile = _product(
        x + rows * x_row * ALIGN, weight, row_ok, cols, col_ok, x_col, k_steps,
        K, WEIGHT_ROW, WEIGHT_COL, TF32, SUM, BLOCK_M, BLOCK_N, BLOCK_K,
    )  # fmt: skip
    tl.store(product + rows * N + cols, tile, row_ok & col_ok)


@triton.jit
def _total(
    x, weight, product, bias, addend, rows, row_ok, cols, x_col, addend_col, k_steps,
    N: tl.constexpr, K: tl.constexpr, WEIGHT_ROW: tl.constexpr, WEIGHT_COL: tl.constexpr,
    RELU: tl.constexpr, TF32: tl.constexpr, SUM: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """One tile of what the norm reads."""
    col_ok = within(cols, N, BLOCK_N)
    if product is None:
        tile = _product(
            x, weight, row_ok, cols, col_ok, x_col, k_steps,
            K, WEIGHT_ROW, WEIGHT_COL, TF32, SUM, BLOCK_M, BLOCK_N, BLOCK_K,
        )  # fmt: skip
    else:
        tile = tl.load(product + rows * N + cols, row_ok & col_ok, 0.0).to(SUM)
    tile = _activated(tile, bias, cols, col_ok, RELU)
    return tile + tl.load(addend + cols * addend_col, row_ok & col_ok, 0.0).to(SUM)


@triton.jit
def _product(
    x, weight, row_ok, cols, col_ok, x_col, k_steps,
    K: tl.constexpr, WEIGHT_ROW: tl.constexpr, WEIGHT_COL: tl.constexpr,
    TF32: tl.constexpr, SUM: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    tile = tl.zeros((BLOCK_M, BLOCK_N), SUM)
    for step in range(k_steps):  # A constant count would be unrolled, and spill registers.
        ks = tl.cast(step, cols.dtype) * BLOCK_K + tl.arange(0, BLOCK_K)
        k_ok = within(ks, K, BLOCK_K)
        left = tl.load(x + ks[None, :] * x_col, row_ok & k_ok[None, :], 0.0)
        offsets = ks[:, None] * WEIGHT_ROW + cols * WEIGHT_COL
        right = tl.load(weight + offsets, k_ok[:, None] & col_ok, 0.0)
        tile = multiply_add(left, right, tile, TF32)
    return tile


@triton.jit
def _activated(tile, bias, cols, col_ok, RELU: tl.constexpr):
    if bias is not None:
        tile += tl.load(bias + cols, col_ok, 0.0).to(tile.dtype)
    if RELU:
        tile = tl.where(tile < 0, 0.0, tile)  # tl.maximum would hide a NaN
    return tile


@triton.jit
def _statistics(mean_out, variance_out, mean, variance, rows, row_ok, EPSILON: tl.constexpr):
    if mean_out is not None:
        tl.store(mean_out + rows, mean, row_ok)
        tl.store(variance_out + rows, variance, row_ok)
    return inverse_std(variance, EPSILON)


@triton.jit
def _store(y, tile, scale, shift, row_ok, cols, col_ok):
    if scale is not None:
        tile *= tl.load(scale + cols, col_ok, 0.0).to(tile.dtype)
    if shift is not None:
        tile += tl.load(shift + cols, col_ok, 0.0).to(tile.dtype)
    tl.store(y + cols, tile, row_ok & col_ok)
