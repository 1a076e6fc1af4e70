"""`torch.compile` with Inductor. This file holds all use of Dynamo's and Inductor's internals."""

import contextlib
import hashlib
import itertools
import os
import re
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType
from typing import Any

import torch

from toolkit import trees
from toolkit.backends.contract import (
    Backend,
    Compiled,
    Evidence,
    Probe,
    Program,
    compile_something_small,
)
from toolkit.errors import unknown

_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_GENERATED_CALL = re.compile(
    r"^\s+(?:\w+ = )?((?:cpp|triton|mps)_\w+|extern_kernels\.\w+|(?:torch\.ops|aten)\.[\w.]+?)"
    r"(?:\.run|\.default)?\(",
    re.MULTILINE,
)
_COMPILED_EVENTS = ("## Call CompiledFxGraph", "CompiledFunction")
# What Dynamo's and AOTAutograd's own wrappers do around a compiled graph; none of it computes.
_HOUSEKEEPING = re.compile(
    r"aten::(_?to(_copy)?|copy_|_foreach_copy_|clone|contiguous|detach|alias|empty.*|item|"
    r"is_nonzero|_local_scalar_dense|as_strided|_?(unsafe_)?view.*|_?reshape.*|t|transpose|permute|"
    r"expand|select|slice|(un)?squeeze|lift_fresh|detach_|resolve_.*|set_|scalar_tensor)"
)
_serial = itertools.count()


@dataclass(frozen=True)
class Inductor(Backend):
    name = "inductor"
    differentiable = True

    mode: str = "default"
    fullgraph: bool = False

    def __post_init__(self) -> None:
        if self.mode not in _MODES:
            raise unknown("inductor mode", self.mode, _MODES)

    def probe(self, device: torch.device) -> Probe:
        version = f"torch {torch.__version__}"
        if device.type == "cuda":
            from torch.utils._triton import has_triton

            return Probe(version, "" if has_triton() else "Triton is missing: pip install triton.")
        wanted = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
        if not any(map(shutil.which, wanted)):
            return Probe(version, f"No C++ compiler ({wanted[0]}) is here: install one or set CXX.")
        return Probe(version)

    def warm_up(self, device: torch.device) -> None:
        compile_something_small(self, device)

    def compile(self, program: Program) -> Compiled:
        function = _Function(self, program)
        return Compiled(function.run, function.inspect)


class _Function:
    """A compiled module that counts its own compiles."""

    def __init__(self, backend: Inductor, program: Program) -> None:
        from torch._dynamo.utils import counters

        self._counters = counters
        self._compiled = torch.compile(
            _own_entry(program.module), mode=backend.mode, fullgraph=backend.fullgraph
        )
        self._program = program
        self._compiles, self._seconds = 0, 0.0
        self._code: list[str] = []
        breaks, misses = counters["graph_break"].copy(), counters["inductor"]["fxgraph_cache_miss"]
        hits = counters["inductor"]["fxgraph_cache_hit"]
        with _keeping_code(self._code):
            steady_s = self._settle()
        self._breaks = counters["graph_break"] - breaks
        self._cache_hit = (
            counters["inductor"]["fxgraph_cache_hit"] > hits
            and counters["inductor"]["fxgraph_cache_miss"] == misses
        )
        # Compiling happens inside a call, whose own time is not part of it.
        self._seconds = max(0.0, self._seconds - self._compiles * steady_s)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        graphs, start = self._counters["stats"]["unique_graphs"], time.perf_counter()
        result = self._compiled(*args, **kwargs)
        if self._counters["stats"]["unique_graphs"] != graphs:
            self._compiles += 1
            self._seconds += time.perf_counter() - start
        return result

    def _settle(self) -> float:
        """Call until a call compiles nothing, as when Dynamo gives up; return that call's time."""
        buffers = {buffer: buffer.clone() for buffer in self._program.module.buffers()}
        while True:
            tensors, spec = self._program.tracing_inputs()
            for tensor, span in zip(tensors, self._program.ranges, strict=False):
                torch._dynamo.maybe_mark_dynamic(tensor, span.axes if span else [])
            args, kwargs = trees.unflatten(spec, tensors)
            compiles, start = self._compiles, time.perf_counter()
            self.run(*args, **kwargs)
            seconds = time.perf_counter() - start
            for buffer, before in buffers.items():
                if not torch.equal(buffer, before):
                    buffer.detach().copy_(before)
            if self._compiles == compiles:
                return seconds

    def inspect(self, rerun: Callable[[], object]) -> Evidence:
        eager = _ops_outside_graphs(self._compiled_calls(rerun))
        limit = torch._dynamo.config.recompile_limit
        if self._compiles >= limit and eager:
            note = (
                f"Dynamo gave up after {self._compiles} compiles: run with TORCH_LOGS=recompiles "
                "to see what changes between calls."
            )
        elif self._breaks:
            note = f"The graph breaks at: {next(iter(self._breaks)).strip().splitlines()[0]}."
        else:
            note = ""
        calls = (name for code in dict.fromkeys(self._code) for name in _generated_calls(code))
        return Evidence(
            kernels=Counter(calls),
            fallback=eager,
            note=note,
            graph_breaks=self._breaks.total(),
            compiles=self._compiles,
            compile_s=_uncached_seconds(self._code, self._seconds, self._cache_hit),
            cache_hit=self._cache_hit,
        )

    def _compiled_calls(self, rerun: Callable[[], object]) -> list[Any]:
        """Profile the trial's calls, marking which events are inside this function."""
        compiled = self._compiled

        def marked(*args: Any, **kwargs: Any) -> Any:
            with torch.profiler.record_function("opgauge call"):
                return compiled(*args, **kwargs)

        self._compiled = marked
        try:
            with torch.profiler.profile(
                activities=[torch.profiler.ProfilerActivity.CPU]
            ) as profile:
                rerun()
        finally:
            self._compiled = compiled
        return [event for event in profile.events() if event.name == "opgauge call"]


def _own_entry(module: torch.nn.Module) -> Callable[..., Any]:
    """Dynamo counts recompiles per code object, so each compiled module needs its own."""

    def entry(*args: Any, **kwargs: Any) -> Any:
        return module(*args, **kwargs)

    code = entry.__code__.replace(co_name=f"entry_{next(_serial)}")
    return FunctionType(code, entry.__globals__, closure=entry.__closure__)


@contextlib.contextmanager
def _keeping_code(code: list[str]) -> Iterator[None]:
    """Collect the generated code, the backward graph's too, whether or not it is cached."""
    from torch._functorch import config
    from torch._inductor.graph import GraphLowering

    before, GraphLowering.save_output_code = GraphLowering.save_output_code, code.append
    try:
        with config.patch(force_non_lazy_backward_lowering=True):
            yield
    finally:
        GraphLowering.save_output_code = before


def _generated_calls(code: str) -> list[str]:
    launches = re.split(r"^\s*def (?:call|partition_0)\(", code, maxsplit=1, flags=re.MULTILINE)[-1]
    names = (name.removeprefix("torch.ops.") for name in _GENERATED_CALL.findall(launches))
    return [re.sub(r"_\d+$", "", name) for name in names]


def _ops_outside_graphs(events: list[Any]) -> Counter[str]:
    found: Counter[str] = Counter()
    for event in events:
        if event.name.startswith("aten::"):
            if not _HOUSEKEEPING.fullmatch(event.name):
                found[event.name.removeprefix("aten::")] += 1
        elif not event.name.startswith(_COMPILED_EVENTS):
            found += _ops_outside_graphs(event.cpu_children)
    return found


def _uncached_seconds(code: list[str], seconds: float, cache_hit: bool) -> float:
    """Keep the time of the real build beside Inductor's cache, and report it on later hits."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    body = re.sub(r"^\s*#.*$", "", "".join(code), flags=re.MULTILINE)
    record = Path(cache_dir()) / "opgauge" / hashlib.sha256(body.encode()).hexdigest()[:32]
    if not cache_hit:
        record.parent.mkdir(exist_ok=True)
        record.write_text(repr(seconds))
        return seconds
    try:
        return float(record.read_text())
    except (OSError, ValueError):
        return float("nan")  # Something else filled the cache, in a time that is not known.
