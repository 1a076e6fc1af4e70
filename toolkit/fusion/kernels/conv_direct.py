"""conv3d for filters that see few channels, depthwise above all, where tensor cores are no use.

Loading each tap by itself costs 27 loads for an output of a 3x3x3 filter. Here a thread owns V
outputs side by side and walks down the depth. It loads a row as one vector and its halo, shifts
it by naming other registers, and adds it to all the ROLL output planes that it belongs to.
That leaves about one load for an output. Padding is a mask on those loads.

x is contiguous, and widths arrive as counts of V elements. Tuples of [LANES] tensors stand for
a thread's registers, since Triton cannot slice a tensor.
"""

# Triton reads annotations as kernel types, so only compile-time constants have one.
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment, misc"
# ruff: noqa: RUF005 (Triton's tuples cannot be unpacked with a star)

import triton
import triton.language as tl


@triton.jit
def conv3d_direct_kernel(
    x, weight, bias, y,
    batch, depth, height, vectors, out_depth, out_height, out_vectors, pad_depth, pad_height, run,
    FILTERS: tl.constexpr, GROUPS: tl.constexpr, CHANNELS: tl.constexpr,
    KD: tl.constexpr, KH: tl.constexpr, KW: tl.constexpr,
    SD: tl.constexpr, SH: tl.constexpr, SW: tl.constexpr,
    DD: tl.constexpr, DH: tl.constexpr, DW: tl.constexpr, PAD_WIDTH: tl.constexpr,
    SUM: tl.constexpr, INDEX: tl.constexpr,
    LANES: tl.constexpr, V: tl.constexpr, ROLL: tl.constexpr, HOLD: tl.constexpr,
):  # fmt: skip
    """A program has one filter, of CHANNELS channels, and each lane `run` planes of V outputs.

    ROLL is KD where neighbouring output planes read neighbouring input planes, else 1.
    With HOLD, all the filter's taps stay in registers.
    """
    PLANES: tl.constexpr = KD // ROLL
    program = tl.program_id(0).to(INDEX)
    kernel = program % FILTERS
    lanes = program // FILTERS * LANES + tl.arange(0, LANES)
    vector, row = lanes % out_vectors, lanes // out_vectors % out_height
    column, runs = lanes // out_vectors // out_height, tl.cdiv(out_depth, run)
    sample, first = column // runs, column % runs * run
    alive, top = sample < batch, row * SH - pad_height
    channel = (sample * GROUPS + kernel // (FILTERS // GROUPS)) * CHANNELS
    weight += kernel * (CHANNELS * KD * KH * KW)

    start = tl.zeros((LANES,), SUM)
    if bias is not None:
        start += tl.load(bias + kernel).to(SUM)
    sums = ()
    for _ in tl.static_range(ROLL * V):
        sums = sums + (start,)
    if HOLD:
        held = ()
        for kh in tl.static_range(KH):
            held = held + (_taps(weight + kh * KW, KH, KW, ROLL, SUM),)

    for step in range(run + ROLL - 1):
        front = (first + step) * SD - pad_depth
        if HOLD:
            for kh in tl.static_range(KH):
                cells = _window(
                    x, channel, front, top + kh * DH, vector, alive, depth, height, vectors,
                    KW, SW, DW, PAD_WIDTH, V, SUM,
                )  # fmt: skip
                sums = _accumulate(sums, cells, held[kh], KW, SW, DW, V, ROLL)
        else:
            for line in range(CHANNELS * PLANES * KH):
                c, kd, down = line // (PLANES * KH), line // KH % PLANES, line % KH
                cells = _window(
                    x, channel + c, front + kd * DD, top + down * DH, vector, alive,
                    depth, height, vectors, KW, SW, DW, PAD_WIDTH, V, SUM,
                )  # fmt: skip
                taps = _taps(weight + ((c * KD + kd) * KH + down) * KW, KH, KW, ROLL, SUM)
                sums = _accumulate(sums, cells, taps, KW, SW, DW, V, ROLL)

        plane = first + step - (ROLL - 1)
        place = ((sample * FILTERS + kernel) * out_depth + plane) * out_height + row
        offsets = ((place * out_vectors + vector) * V)[:, None] + tl.arange(0, V)[None, :]
        done = alive & (plane >= first) & (plane < out_depth)
        tl.store(y + offsets, _joined(sums, 0, 1, V), done[:, None])
        rolled = ()
        for i in tl.static_range(V, ROLL * V):
            rolled = rolled + (sums[i],)
        for _ in tl.static_range(V):
            rolled = rolled + (start,)
        sums = rolled


@triton.jit
def _taps(weight, KH: tl.constexpr, KW: tl.constexpr, ROLL: tl.constexpr, SUM: tl.constexpr):
    """One row of each of ROLL planes of a filter."""
    taps = ()
    for i in tl.static_range(ROLL * KW):
        taps = taps + (tl.load(weight + (i // KW * KH * KW + i % KW)).to(SUM),)
    return taps


@triton.jit
def _window(
    x, channel, plane, row, vector, alive, depth, height, vectors,
    KW: tl.constexpr, SW: tl.constexpr, DW: tl.constexpr, PAD: tl.constexpr,
    V: tl.constexpr, SUM: tl.constexpr,
):  # fmt: skip
    """The cells of an input row under a lane's outputs. The compiler drops those not used."""
    ok = alive & (plane >= 0) & (plane < depth) & (row >= 0) & (row < height)
    left = vector * SW
    x += (((channel * depth + plane) * height + row) * vectors + left) * V
    middle = ()
    for i in tl.static_range(SW):
        inside = (ok & (left + i < vectors))[:, None]
        tile = tl.load(x[:, None] + (i * V + tl.arange(0, V))[None, :], inside, 0.0)
        middle = middle + _columns(tile, V)
    cells = ()
    for i in tl.static_range(-PAD, (V - 1) * SW + (KW - 1) * DW + 1 - PAD):
        if i >= 0 and i < V * SW:
            cells = cells + (middle[i].to(SUM),)
        else:
            in_row = (left * V + i >= 0) & (left * V + i < vectors * V)
            cells = cells + (tl.load(x + i, ok & in_row, 0.0).to(SUM),)
    return cells


@triton.jit
def _accumulate(
    sums, cells, taps,
    KW: tl.constexpr, SW: tl.constexpr, DW: tl.constexpr, V: tl.constexpr, ROLL: tl.constexpr,
):  # fmt: skip
    """The oldest output plane comes first in `sums`, and takes the filter's last plane."""
    updated = ()
    for i in tl.static_range(ROLL * V):
        total = sums[i]
        for kw in tl.static_range(KW):
            total += taps[(ROLL - 1 - i // V) * KW + kw] * cells[i % V * SW + kw * DW]
        updated = updated + (total,)
    return updated


@triton.jit
def _columns(tile, COUNT: tl.constexpr):
    if COUNT == 1:
        columns = (tl.reshape(tile, (tile.shape[0],)),)
    else:
        even, odd = tl.split(tl.reshape(tile, (tile.shape[0], COUNT // 2, 2)))
        evens, odds = _columns(even, COUNT // 2), _columns(odd, COUNT // 2)
        columns = ()
        for i in tl.static_range(COUNT // 2):
            columns = columns + (evens[i], odds[i])
    return columns


@triton.jit
def _joined(columns, FIRST: tl.constexpr, STEP: tl.constexpr, COUNT: tl.constexpr):
    if COUNT == 1:
        tile = columns[FIRST][:, None]
    else:
        even = _joined(columns, FIRST, 2 * STEP, COUNT // 2)
        odd = _joined(columns, FIRST + STEP, 2 * STEP, COUNT // 2)
        tile = tl.reshape(tl.join(even, odd), (even.shape[0], COUNT))
    return tile
