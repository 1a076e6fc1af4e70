"""The kernels' own time on a GPU, without launch gaps. Unverified on a GPU."""

import torch
from torch.profiler import ProfilerActivity, profile

from toolkit.measure.timing import Work
from toolkit.store.schema import Record

_CALLS = 7
_LAUNCH_BOUND = 0.5


def device_time(work: Work, device: torch.device, latency_ms: float) -> Record:
    """The median over a few calls of their summed kernel times, each from a cold L2 cache."""
    cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
    eraser = torch.empty(2 * cache_bytes, dtype=torch.uint8, device=device)
    totals = []
    with work.block():
        for _ in range(_CALLS):
            call = work.next_call()
            eraser.zero_()
            torch.cuda.synchronize(device)
            with profile(activities=[ProfilerActivity.CUDA]) as trace:
                call()
                torch.cuda.synchronize(device)
            kernels = [
                event
                for event in trace.events()
                if event.device_type == torch.autograd.DeviceType.CUDA
                and not event.is_user_annotation
            ]
            totals.append(sum(event.time_range.elapsed_us() for event in kernels) / 1e3)
    median = sorted(totals)[_CALLS // 2]
    if not median:  # The profiler cannot see this GPU.
        return {}
    return {"device_ms": median, "launch_bound": median < _LAUNCH_BOUND * latency_ms}
