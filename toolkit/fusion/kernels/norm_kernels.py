"""Instance norm of contiguous instances, each of `vectors * ALIGN` elements.

The memory floor is one read and one write. An instance that fits a tile meets it. A longer one
is read twice, and the kernels differ in how soon: the sooner, the likelier it is still in L2.
A chunk is `steps` tiles of an instance; `partials` holds each one's mean and squared deviations.
"""

# Triton reads annotations as kernel types, so only compile-time constants have one.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from toolkit.fusion.kernels.tiles import inverse_std, merge, moments


@triton.jit
def instance_norm_kernel(
    x, scale, bias, y, mean_out, inv_std_out, instances, channels, vectors,
    ALIGN: tl.constexpr, EPSILON: tl.constexpr, SUM: tl.constexpr, INDEX: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """ROWS whole instances in registers."""
    size = tl.cast(vectors, INDEX) * ALIGN
    rows = (tl.program_id(0).to(INDEX) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    row_ok, col_ok = rows < instances, columns < size
    tile = tl.load(x + rows * size + columns, row_ok & col_ok, 0.0).to(SUM)
    mean, squares = moments(tile, col_ok, size)
    factor, offset = _affine(
        scale, bias, mean_out, inv_std_out, mean, squares / size, rows, row_ok, channels, EPSILON
    )
    tl.store(y + rows * size + columns, (tile - mean) * factor + offset, row_ok & col_ok)


@triton.jit
def instance_norm_rereading_kernel(
    x, scale, bias, y, mean_out, inv_std_out, channels, vectors, steps,
    ALIGN: tl.constexpr, EPSILON: tl.constexpr, SUM: tl.constexpr, INDEX: tl.constexpr,
    BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """One program goes over one instance, there and back."""
    size = tl.cast(vectors, INDEX) * ALIGN
    instance = tl.program_id(0).to(INDEX)
    mean, squares = _scan(x + instance * size, 0, size, steps, SUM, BLOCK, STAGES)
    factor, offset = _affine(
        scale, bias, mean_out, inv_std_out, mean, squares / size, instance, None, channels, EPSILON
    )
    start = instance * size
    _normalise(x + start, y + start, 0, size, steps, mean, factor, offset, BLOCK, STAGES)


@triton.jit
def instance_norm_statistics_kernel(
    x, partials, vectors, chunks, steps,
    ALIGN: tl.constexpr, SUM: tl.constexpr, INDEX: tl.constexpr,
    BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    chunk = tl.program_id(0).to(INDEX)
    _publish(x, partials, chunk, tl.cast(vectors, INDEX) * ALIGN, chunks, steps, SUM, BLOCK, STAGES)


@triton.jit
def instance_norm_apply_kernel(
    x, partials, scale, bias, y, mean_out, inv_std_out, channels, vectors, chunks, steps,
    ALIGN: tl.constexpr, EPSILON: tl.constexpr, INDEX: tl.constexpr,
    BLOCK: tl.constexpr, STAGES: tl.constexpr, CHUNKS: tl.constexpr,
):  # fmt: skip
    """Goes backwards, to start with what the statistics kernel left in L2."""
    chunk = (tl.num_programs(0) - 1 - tl.program_id(0)).to(INDEX)
    _apply(
        x, partials, scale, bias, y, mean_out, inv_std_out, chunk, channels,
        tl.cast(vectors, INDEX) * ALIGN, chunks, steps, EPSILON, BLOCK, STAGES, CHUNKS,
    )  # fmt: skip


@triton.jit
def instance_norm_trailing_kernel(
    x, partials, counters, scale, bias, y, mean_out, inv_std_out,
    instances, channels, vectors, chunks, steps, lag,
    ALIGN: tl.constexpr, EPSILON: tl.constexpr, SUM: tl.constexpr, INDEX: tl.constexpr,
    BLOCK: tl.constexpr, STAGES: tl.constexpr, CHUNKS: tl.constexpr,
):  # fmt: skip
    """Both passes in one launch: a program measures one chunk, and normalises the one `lag` back.

    The wait cannot deadlock. Chunks are handed out in the order that programs start, and `lag`
    is at least `chunks - 1`, so every chunk that is waited for has a running program, which
    publishes it before it waits for anything itself.
    """
    size = tl.cast(vectors, INDEX) * ALIGN
    published = counters + 1
    chunk = tl.atomic_add(counters, 1, sem="relaxed").to(INDEX)
    if chunk // chunks < instances:
        _publish(x, partials, chunk, size, chunks, steps, SUM, BLOCK, STAGES)
        tl.debug_barrier()
        tl.atomic_add(published + chunk // chunks, 1, sem="release")
    if chunk >= lag:
        while tl.atomic_add(published + (chunk - lag) // chunks, 0, sem="acquire") < chunks:
            pass
        _apply(
            x, partials, scale, bias, y, mean_out, inv_std_out, chunk - lag, channels,
            size, chunks, steps, EPSILON, BLOCK, STAGES, CHUNKS,
        )  # fmt: skip


@triton.jit
def _publish(
    x, partials, chunk, size, chunks, steps,
    SUM: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    first = chunk % chunks * steps
    mean, squares = _scan(x + chunk // chunks * size, first, size, steps, SUM, BLOCK, STAGES)
    place = partials + 2 * chunk
    tl.store(place, mean)
    tl.store(place + 1, squares)


@triton.jit
def _apply(
    x, partials, scale, bias, y, mean_out, inv_std_out, chunk, channels, size, chunks, steps,
    EPSILON: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr, CHUNKS: tl.constexpr,
):  # fmt: skip
    instance, first = chunk // chunks, chunk % chunks * steps
    parts = tl.arange(0, CHUNKS).to(size.dtype)
    places = partials + 2 * (instance * chunks + parts)
    # From L2: this processor's L1 may hold a line from before another one wrote to it.
    means = tl.load(places, parts < chunks, 0.0, cache_modifier=".cg")
    squares = tl.load(places + 1, parts < chunks, 0.0, cache_modifier=".cg")
    counts = tl.minimum(size - parts * steps * BLOCK, tl.cast(steps, size.dtype) * BLOCK)
    shares = tl.where(parts < chunks, counts, 0).to(means.dtype) / size
    # The rounded shares do not add up to 1, which a second round makes up for.
    mean = tl.sum(means * shares, 0)
    mean += tl.sum((means - mean) * shares, 0)
    variance = tl.sum(squares / size + shares * (means - mean) * (means - mean), 0)
    factor, offset = _affine(
        scale, bias, mean_out, inv_std_out, mean, variance, instance, first == 0, channels, EPSILON
    )
    start = instance * size
    _normalise(x + start, y + start, first, size, steps, mean, factor, offset, BLOCK, STAGES)


@triton.jit
def _scan(x, first, size, steps, SUM: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr):
    """The moments of up to `steps` tiles of an instance, from tile number `first`."""
    mean = tl.zeros((), SUM)
    squares = tl.zeros((), SUM)
    for step in tl.range(tl.minimum(tl.cdiv(size, BLOCK) - first, steps), num_stages=STAGES):
        start = (first + tl.cast(step, size.dtype)) * BLOCK
        columns = start + tl.arange(0, BLOCK)
        tile = tl.load(x + columns, columns < size, 0.0).to(SUM)
        count = tl.minimum(size - start, BLOCK)
        mean, squares = merge(mean, squares, start - first * BLOCK, tile, columns < size, count)
    return mean, squares


@triton.jit
def _normalise(
    x, y, first, size, steps, mean, factor, offset, BLOCK: tl.constexpr, STAGES: tl.constexpr
):
    """The same tiles, last first. Neither they nor the result should push other tiles out of L2."""
    count = tl.minimum(tl.cdiv(size, BLOCK) - first, steps)
    for step in tl.range(count, num_stages=STAGES):
        columns = (first + count - 1 - step) * BLOCK + tl.arange(0, BLOCK)
        tile = tl.load(x + columns, columns < size, 0.0, eviction_policy="evict_first")
        result = (tile.to(mean.dtype) - mean) * factor + offset
        tl.store(y + columns, result, columns < size, eviction_policy="evict_first")


@triton.jit
def _affine(
    scale, bias, mean_out, inv_std_out, mean, variance, rows, reports, channels,
    EPSILON: tl.constexpr,
):  # fmt: skip
    """What to multiply the centred rows by and to add to them. Stores the statistics, too."""
    factor = inverse_std(variance, EPSILON)
    if mean_out is not None:
        tl.store(mean_out + rows, mean, reports)
        tl.store(inv_std_out + rows, factor, reports)
    if scale is not None:
        factor *= tl.load(scale + rows % channels).to(factor.dtype)
    offset = tl.zeros_like(factor)
    if bias is not None:
        offset = tl.load(bias + rows % channels).to(factor.dtype)
    return factor, offset
