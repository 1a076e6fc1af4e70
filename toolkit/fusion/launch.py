"""From the op's arguments to a launch of the Triton kernel. Importing this imports Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from toolkit.fusion.kernel import fc_add_layer_norm_kernel

# The smallest tile that tl.dot takes; few rows per program keep many programs in flight.
BLOCK_M = 16
BLOCK_K = 32
# A weight tile of 32 KiB, so that two in flight fit the shared memory of any GPU since Ampere.
TILE_ROW_BYTES = 1024
STAGES = 2


def launch(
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
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    if transposed:
        weight = weight.t()
    k, n = weight.shape
    shape, m = addend.shape, addend.numel() // n
    # These reshapes copy only what two strides cannot describe, and refuse a wrong size, which
    # the kernel would read past.
    x, addend = x.reshape(m, k), addend.reshape(m, n)
    bias, scale, shift = (
        t if t is None else t.reshape(n).contiguous() for t in (bias, scale, shift)
    )
    y = addend.new_empty(shape)
    stats = None if stats_rank is None else [y.new_empty(shape[:stats_rank]) for _ in range(2)]

    wide = torch.float64 in (x.dtype, addend.dtype)
    if wide and x.dtype != torch.float64:
        x, weight = x.double(), weight.double()  # tl.dot sums only float64 operands in float64
    block_n = min(max(triton.next_power_of_2(n), 16), TILE_ROW_BYTES // x.element_size())
    spill = None
    if n > block_n:
        spill = y.new_empty((m, n), dtype=torch.float64 if wide else torch.float32)
    tf32 = x.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    if m:
        fc_add_layer_norm_kernel[(triton.cdiv(m, BLOCK_M),)](
            *(x, weight, bias, addend, scale, shift, y, *(stats or (None, None)), spill),
            *(m, n, k, *x.stride(), *weight.stride(), *addend.stride()),
            EPSILON=epsilon,
            RELU=relu,
            PRECISION="tf32" if tf32 else "ieee",
            SUM=tl.float64 if wide else tl.float32,
            BLOCK_M=BLOCK_M,
            BLOCK_N=block_n,
            BLOCK_K=BLOCK_K,
            num_warps=8 if block_n >= 256 else 4,
            num_stages=STAGES,
        )
    return y if stats is None else (y, stats[0], stats[1])
