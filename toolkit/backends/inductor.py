"""`torch.compile` with Inductor. This file holds all use of Dynamo's and Inductor's internals."""

import contextlib
import hashlib
import itertools
import math
import os
import re
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import gettempdir
from types import FunctionType
from typing import Any
from unittest import mock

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
from toolkit.backends.inductor_evidence import generated_calls, ops_outside_graphs, ran_a_graph
from toolkit.errors import unknown
from toolkit.home import cache_directory

_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
_HITS, _MISSES = "fxgraph_cache_hit", "fxgraph_cache_miss"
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
        return Compiled(function.run, function.inspect, covers=lambda shapes: True)


@dataclass(frozen=True)
class _Compile:
    seconds: float
    cached: bool
    graphs: int


class _Function:
    """A compiled module that counts its own compiles."""

    def __init__(self, backend: Inductor, program: Program) -> None:
        from torch._dynamo.utils import counters

        self._counters = counters
        self._compiled = torch.compile(
            _own_entry(program.module), mode=backend.mode, fullgraph=backend.fullgraph
        )
        self._compiles: list[_Compile] = []
        self._code: list[str] = []
        breaks = counters["graph_break"].copy()
        with _keeping_code(self._code), _convolutions_at_any_size():
            if any(program.ranges):
                self._settle(program, _marked_inputs)
            traced = len(self._code)
            # The given inputs may need a compile of their own: a size of 1 is special.
            self._call_s = self._settle(program, _given_inputs)
        self._given_code = self._code[traced:] or self._code
        self._breaks = counters["graph_break"] - breaks
        self._build_seconds()  # Recorded now, in case nobody asks for the evidence.

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        stats, cache = self._counters["stats"], self._counters["inductor"]
        graphs, hits, misses = stats["unique_graphs"], cache[_HITS], cache[_MISSES]
        start = time.perf_counter()
        result = self._compiled(*args, **kwargs)
        if stats["unique_graphs"] != graphs:
            seconds = time.perf_counter() - start
            cached = cache[_HITS] > hits and cache[_MISSES] == misses
            self._compiles.append(_Compile(seconds, cached, stats["unique_graphs"] - graphs))
        return result

    def _settle(self, program: Program, inputs: Callable[[Program], Any]) -> float:
        """Call until a call compiles nothing, as when Dynamo gives up; return that call's time."""
        buffers = {buffer: buffer.clone() for buffer in program.module.buffers()}
        while True:
            args, kwargs = inputs(program)
            compiles, start = len(self._compiles), time.perf_counter()
            self.run(*args, **kwargs)
            seconds = time.perf_counter() - start
            for buffer, before in buffers.items():
                if not torch.equal(buffer, before):
                    buffer.detach().copy_(before)
            if len(self._compiles) == compiles:
                return seconds

    def _build_seconds(self) -> float:
        """Keep each real build's time beside Inductor's cache, and report it on later hits."""
        from torch._inductor.runtime.cache_dir_utils import cache_dir

        body = re.sub(r"^\s*#.*$", "", "".join(dict.fromkeys(self._code)), flags=re.MULTILINE)
        folder = Path(cache_dir()) / "opgauge" / hashlib.sha256(body.encode()).hexdigest()[:32]
        folder.mkdir(parents=True, exist_ok=True)
        total = 0.0
        for index, event in enumerate(self._compiles):
            # Compiling happens inside a call, whose own time is no part of it.
            seconds, record = max(0.0, event.seconds - self._call_s), folder / str(index)
            if not event.cached:
                record.write_text(repr(seconds))
            else:
                try:
                    seconds = float(record.read_text())
                except (OSError, ValueError):
                    # A recompile can hit the entry of the compile before it. A first compile
                    # that hits was built by something else, in a time that is not known.
                    seconds = seconds if index else math.nan
            total += seconds
        return total

    def inspect(self, rerun: Callable[[], object]) -> Evidence:
        events = self._compiled_calls(rerun)
        eager = ops_outside_graphs(events)
        limit = torch._dynamo.config.recompile_limit
        if len(self._compiles) >= limit and eager:
            note = (
                f"Dynamo gave up after {len(self._compiles)} compiles: run with "
                "TORCH_LOGS=recompiles to see what changes between calls."
            )
        elif self._breaks:
            note = f"The graph breaks at: {next(iter(self._breaks)).strip().splitlines()[0]}."
        elif len(self._compiles) > 2:
            note = f"It took {len(self._compiles)} compiles, as the graph depends on the sizes."
        else:
            note = ""
        # Dynamo's counter has a break once for each frame that it passes through.
        graphs = max((event.graphs for event in self._compiles), default=0)
        ran = dict.fromkeys(self._given_code) if ran_a_graph(events) else ()
        calls = Counter(name for code in ran for name in generated_calls(code))
        return Evidence(
            kernels={**calls, **{f"eager {name}": count for name, count in eager.items()}},
            fallback=eager,
            note=note,
            graph_breaks=max(1, graphs - 1) if self._breaks else 0,
            compiles=len(self._compiles),
            compile_s=self._build_seconds(),
            cache_hit=bool(self._compiles) and self._compiles[0].cached,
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


def cache_folder() -> str:
    """Inductor's cache: the user's choice, or else a folder in opgauge's own cache."""
    chosen = os.environ.get(CACHE_VARIABLE, "")
    # torch writes its default into the variable on import, so being set does not make it a choice.
    place = Path(chosen)
    by_torch = place.name.startswith("torchinductor_") and place.parent == Path(gettempdir())
    return chosen if chosen and not by_torch else str(cache_directory() / "inductor")


def _marked_inputs(program: Program) -> Any:
    tensors, spec = program.tracing_inputs()
    for tensor, span in zip(tensors, program.ranges, strict=True):
        torch._dynamo.maybe_mark_dynamic(tensor, span.axes if span else [])
    return trees.unflatten(spec, tensors)


def _given_inputs(program: Program) -> Any:
    """Copies with the strides and the aliasing of the originals, since Dynamo guards on both."""

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.requires_grad or tensor.layout != torch.strided:
            return tensor.clone()
        storage = tensor.untyped_storage().clone()
        return tensor.new_empty(0).set_(
            storage, tensor.storage_offset(), tensor.shape, tensor.stride()
        )

    return trees.map_tensors(copy, (program.args, program.kwargs))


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


@contextlib.contextmanager
def _convolutions_at_any_size() -> Iterator[None]:
    """Keep a CPU convolution from splitting a dynamic range at a batch of 16.

    Tracing asks which kernel would run, only to learn the result's layout, and that question
    guards on the sizes. The layout is the same for every kernel, except for channels-last 3-D.
    """
    select = torch._C._select_conv_backend

    def unguarded(x: Any, weight: Any, *args: Any, **kwargs: Any) -> Any:
        environment = getattr(getattr(x, "fake_mode", None), "shape_env", None)
        if environment is None or x.device.type != "cpu":
            return select(x, weight, *args, **kwargs)
        same_layout = x.dim() < 5 or (x.is_contiguous() and weight.is_contiguous())
        with environment.suppress_guards() if same_layout else contextlib.nullcontext():
            return select(x, weight, *args, **kwargs)

    with mock.patch.object(torch._C, "_select_conv_backend", unguarded):
        yield
