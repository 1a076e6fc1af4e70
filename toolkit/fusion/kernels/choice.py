"""Choose a plan for each call. Plans are timed only inside `tuning()`, never in a timed call.

Plans race at a case's given and `opt` shapes. Other shapes, and `fuse` alone, take the first plan
that fits.
"""

import contextlib
import functools
import statistics
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from triton.runtime import driver
from triton.runtime.errors import OutOfResources

from toolkit.fusion.kernels.plan import Call, CompiledPlan, Gpu

# A smaller call takes about as long as its launch, whatever the plan.
_WORTH_TUNING_BYTES = 2**21
_TUNING_ROUNDS = 15
# About half a millisecond, during which the GPU sleeps and the CPU queues a call.
_HEAD_START_CYCLES = 10**6

Race = dict[str, float]
"""Microseconds by plan name."""

_chosen: dict[Hashable, CompiledPlan] = {}
_raced: dict[Hashable, Race] = {}
_races: ContextVar[list[Race] | None] = ContextVar("races", default=None)
_used: ContextVar[Counter[CompiledPlan] | None] = ContextVar("used", default=None)


def run(call: Call) -> Any:
    """Compute the call on the current device and stream."""
    tensors = call.tensors
    y = tensors["y"]
    assert y is not None
    if not y.numel():
        return call.result
    # Triton compiles for each pointer's type, and for whether it is aligned.
    pointers = [t if t is None else (t.dtype, t.data_ptr() % 16 == 0) for t in tensors.values()]
    key = call.planner, call.problem, y.device, *pointers
    races = _races.get()
    if races is not None and _is_worth_tuning(call):
        if key not in _raced:
            _chosen[key], _raced[key] = _race(call)
        races.append(_raced[key])
    if (compiled := _chosen.get(key)) is None:
        compiled = _chosen[key] = next(usable(call))
    compiled(tensors)
    if (used := _used.get()) is not None:
        used[compiled] += 1
    return call.result


@contextlib.contextmanager
def tuning() -> Iterator[list[Race]]:
    """Make calls in this block time all their plans, and keep the fastest from then on."""
    races: list[Race] = []
    token = _races.set(races)
    try:
        yield races
    finally:
        _races.reset(token)


@contextlib.contextmanager
def watching() -> Iterator[Counter[CompiledPlan]]:
    """Count how often each plan runs in this block."""
    used: Counter[CompiledPlan] = Counter()
    token = _used.set(used)
    try:
        yield used
    finally:
        _used.reset(token)


def usable(call: Call) -> Iterator[CompiledPlan]:
    """Compile and yield, one at a time, the plans that this GPU has the resources for."""
    plans, refused = call.planner(call.problem, _gpu(driver.active.get_current_device())), []
    for plan in plans:
        try:
            yield CompiledPlan(plan, call.tensors)
        except OutOfResources as error:
            refused.append(f"{plan.name} needs {error.required} of {error.name}")
    if len(refused) == len(plans):
        raise RuntimeError(f"no kernel fits this GPU ({'; '.join(refused)}): use inductor")


def cold_times(calls: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """Time the calls in turn with L2 flushed, and return each one's median in microseconds.

    The GPU is kept busy while the CPU queues a call, so the time has no launch cost in it.
    """
    device = torch.cuda.current_device()
    cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
    flush_buffer = torch.empty(4 * cache_bytes, dtype=torch.uint8, device=device)
    marks: list[list[Any]] = [[] for _ in calls]
    for _ in range(1 + rounds):
        for call, pairs in zip(calls, marks, strict=True):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda._sleep(_HEAD_START_CYCLES)
            flush_buffer.zero_()
            start.record()
            call()
            end.record()
            pairs.append((start, end))
    torch.cuda.synchronize()
    return [1e3 * statistics.median(a.elapsed_time(b) for a, b in pairs[1:]) for pairs in marks]


@functools.cache
def _gpu(device: int) -> Gpu:
    facts = driver.active.utils.get_device_properties(device)
    return Gpu(facts["multiprocessor_count"], facts["max_shared_mem"])


def _is_worth_tuning(call: Call) -> bool:
    size = sum(tensor.nbytes for tensor in call.tensors.values() if tensor is not None)
    return size >= _WORTH_TUNING_BYTES and not torch.cuda.is_current_stream_capturing()


def _race(call: Call) -> tuple[CompiledPlan, Race]:
    runners = list(usable(call))
    times = cold_times(
        [functools.partial(runner, call.tensors) for runner in runners], _TUNING_ROUNDS
    )
    race = {runner.plan.name: time for runner, time in zip(runners, times, strict=True)}
    return runners[times.index(min(times))], race
