"""Arithmetic on tiles that several kernels share."""

# Triton reads annotations as kernel types, so only compile-time constants have one.
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code=annotation-unchecked

import triton
import triton.language as tl


@triton.jit
def within(index, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """`index < SIZE`, as a constant where the blocks divide the size, so that no mask is left."""
    return tl.full(index.shape, True, tl.int1) if SIZE % BLOCK == 0 else index < SIZE


@triton.jit
def multiply_add(left, right, total, TF32: tl.constexpr):
    if TF32:
        total = tl.dot(_nearest_tf32(left), _nearest_tf32(right), total, input_precision="tf32")
    else:
        total = tl.dot(left, right, total, input_precision="ieee", out_dtype=total.dtype)
    return total


@triton.jit
def _nearest_tf32(tile):
    """Tensor cores cut 13 bits off, which would shrink every product. cuBLAS rounds, too."""
    bits = (tile.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(tile == tile, bits.to(tl.float32, bitcast=True), tile)


@triton.jit
def moments(tile, ok, count):
    """Each row's mean and sum of squared deviations, over the `count` columns that are `ok`.

    The other columns must hold 0. Centring before squaring is what survives a large mean.
    A flat tile gives scalars, which unlike tiles of one cell force no layout on their readers.
    """
    AXIS: tl.constexpr = len(tile.shape) - 1
    mean = tl.sum(tile, AXIS, keep_dims=AXIS > 0) / count
    centred = tl.where(ok, tile - mean, 0.0)
    return mean, tl.sum(centred * centred, AXIS, keep_dims=AXIS > 0)


@triton.jit
def merge(mean, squares, seen, tile, ok, count):
    """Chan's update of the `moments` of `seen` columns by those of one more tile."""
    tile_mean, tile_squares = moments(tile, ok, count)
    step = tile_mean - mean
    share = tl.cast(count, tile.dtype) / (count + seen)
    return mean + step * share, squares + tile_squares + step * share * seen * step


@triton.jit
def inverse_std(variance, EPSILON: tl.constexpr):
    return 1 / tl.sqrt(variance + tl.full((), EPSILON, variance.dtype))
