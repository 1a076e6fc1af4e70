"""Measures the machine's peak arithmetic rate and bandwidth, and how near a trial comes."""

import functools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from toolkit.base.precisions import FP32, Precision
from toolkit.precision.cast import dtype_of
from toolkit.precision.tf32 import tf32_flags

_LONG_ENOUGH_S = 0.01
# A smaller copy would measure call overhead. The largest already fits in no cache.
_SMALLEST_COPY, _LARGEST_COPY = 2**18, 2**29


@dataclass(frozen=True)
class Roofline:
    """Each field is the column of the same name."""

    peak_gflops: float
    peak_gbps: float
    bound: str
    roofline_share: float


def roofline(
    flops: float, moved: float, latency_ms: float, precision: Precision, device: torch.device
) -> Roofline:
    threads = torch.get_num_threads()
    rate = _arithmetic_rate(precision, device, threads)
    if precision.bits < FP32.bits:  # A narrow type can always be computed in float32.
        rate = max(rate, _arithmetic_rate(FP32, device, threads))
    size = min(_LARGEST_COPY, max(_SMALLEST_COPY, 2 ** int(math.log2(max(1, moved)))))
    bandwidth = _bandwidth(_LARGEST_COPY if device.type == "cuda" else size, device, threads)
    compute_s, memory_s = flops / rate, moved / bandwidth
    return Roofline(
        peak_gflops=rate / 1e9,
        peak_gbps=bandwidth / 1e9,
        bound="compute" if compute_s > memory_s else "memory",
        roofline_share=1e3 * max(compute_s, memory_s) / latency_ms,
    )


@functools.cache
def _arithmetic_rate(precision: Precision, device: torch.device, threads: int) -> float:
    """FLOP/s of the faster of a matmul and a convolution, which use different libraries."""
    dtype = dtype_of(precision.compute)

    def matmul(size: int) -> tuple[Callable[[], object], int]:
        matrix = torch.rand(size, size, device=device).to(dtype)
        return lambda: matrix @ matrix, 2 * size**3

    def convolution(size: int) -> tuple[Callable[[], object], int]:
        image = torch.rand(size // 64, 64, 32, 32, device=device).to(dtype)
        image = image.contiguous(memory_format=torch.channels_last)
        weight = torch.rand(64, 64, 3, 3, device=device).to(dtype)
        return lambda: F.conv2d(image, weight), 2 * len(image) * 30 * 30 * weight.numel()

    best = 0.0
    with tf32_flags(precision):
        for make in (matmul, convolution):
            for size in (64 * 2**doublings for doublings in range(8)):
                call, flops = make(size)
                seconds = _fastest(call, device)
                best = max(best, flops / seconds)
                if seconds > _LONG_ENOUGH_S:
                    break
    return best


@functools.cache
def _bandwidth(size: int, device: torch.device, threads: int) -> float:
    """Bytes/s of a copy or a sum over `size` bytes, in whichever cache holds that much."""
    data = torch.ones(size // 4, dtype=torch.float32, device=device)
    source, target = data.chunk(2)
    return size / min(_fastest(lambda: target.copy_(source), device), _fastest(data.sum, device))


def _fastest(call: Callable[[], object], device: torch.device) -> float:
    times: list[float] = []
    repeats = 8 if device.type == "cuda" else 1  # Repeats spread the cost of waiting for the GPU.
    while len(times) < 3 or (repeats * sum(times) < _LONG_ENOUGH_S and len(times) < 200):
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append((time.perf_counter() - start) / repeats)
    return min(times)
