"""conv3d as an implicit matrix product: positions by channels, times channels by filters."""

# Triton reads annotations as kernel types, so only compile-time constants have one.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from toolkit.fusion.kernels.tiles import multiply_add, within


@triton.jit
def conv3d_reorder_kernel(
    weight, by_tap,
    FILTERS: tl.constexpr, CHANNELS: tl.constexpr,
    KD: tl.constexpr, KH: tl.constexpr, KW: tl.constexpr, INDEX: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """[filter, channel, tap] to [tap, filter, channel], where a tap's tile loads as vectors."""
    TAPS: tl.constexpr = KD * KH * KW
    PAIRS: tl.constexpr = FILTERS * CHANNELS
    index = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    ok = index < TAPS * PAIRS
    tl.store(by_tap + index, tl.load(weight + index % PAIRS * TAPS + index // PAIRS, ok), ok)


@triton.jit
def conv3d_gemm_kernel(
    x, by_tap, bias, y,
    batch, depth, height, width, out_depth, out_height, out_width,
    pad_depth, pad_height, pad_width, x_sample, x_channel, x_plane, x_row, x_cell,
    FILTERS: tl.constexpr, GROUPS: tl.constexpr, CHANNELS: tl.constexpr,
    KD: tl.constexpr, KH: tl.constexpr, KW: tl.constexpr,
    SD: tl.constexpr, SH: tl.constexpr, SW: tl.constexpr,
    DD: tl.constexpr, DH: tl.constexpr, DW: tl.constexpr,
    TF32: tl.constexpr, SUM: tl.constexpr, INDEX: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_F: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """A program has BLOCK_P output positions and BLOCK_F filters of a group of CHANNELS."""
    PER_GROUP: tl.constexpr = FILTERS // GROUPS
    ACROSS: tl.constexpr = (PER_GROUP + BLOCK_F - 1) // BLOCK_F
    PARTS: tl.constexpr = (CHANNELS + BLOCK_C - 1) // BLOCK_C
    program = tl.program_id(0).to(INDEX)
    group = program // ACROSS % GROUPS
    members = (program % ACROSS * BLOCK_F + tl.arange(0, BLOCK_F))[None, :]
    kernels, kernel_ok = group * PER_GROUP + members, within(members, PER_GROUP, BLOCK_F)
    positions = (program // (ACROSS * GROUPS) * BLOCK_P + tl.arange(0, BLOCK_P))[:, None]
    volume = tl.cast(out_depth, INDEX) * out_height * out_width
    sample, place = positions // volume, positions % volume
    front = place // out_width // out_height * SD - pad_depth
    top = place // out_width % out_height * SH - pad_height
    left = place % out_width * SW - pad_width
    x += sample * x_sample + group * CHANNELS * x_channel

    tile = tl.zeros((BLOCK_P, BLOCK_F), SUM)
    for step in range(KD * KH * KW * PARTS):
        tap = tl.cast(step // PARTS, INDEX)
        channels = step % PARTS * BLOCK_C + tl.arange(0, BLOCK_C).to(INDEX)
        channel_ok = within(channels, CHANNELS, BLOCK_C)
        plane, row, cell = (
            front + tap // (KH * KW) * DD,
            top + tap // KW % KH * DH,
            left + tap % KW * DW,
        )
        ok = (sample < batch) & (plane >= 0) & (plane < depth) & (row >= 0) & (row < height)
        ok = ok & (cell >= 0) & (cell < width)
        offsets = plane * x_plane + row * x_row + cell * x_cell + channels[None, :] * x_channel
        cells = tl.load(x + offsets, ok & channel_ok[None, :], 0.0)
        pairs = (tap * FILTERS + kernels) * CHANNELS + channels[:, None]
        taps = tl.load(by_tap + pairs, kernel_ok & channel_ok[:, None], 0.0)
        tile = multiply_add(cells, taps, tile, TF32)
    if bias is not None:
        tile += tl.load(bias + kernels, kernel_ok, 0.0).to(SUM)
    tl.store(y + (sample * FILTERS + kernels) * volume + place, tile, (sample < batch) & kernel_ok)
