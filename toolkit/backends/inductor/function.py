"""A `torch.compile`d module that is compiled ahead of its calls and reports what it runs."""

import contextlib
import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from types import FunctionType
from typing import Any
from unittest import mock

import torch

from toolkit.backends.contract import (
    Evidence,
    Program,
    Unsupported,
)
from toolkit.backends.cuda_graphs import REPLAY
from toolkit.backends.inductor.cache import (
    CompileEvent,
    build_seconds,
    clean,
    clean_once,
)
from toolkit.backends.inductor.evidence import (
    CudaGraphUse,
    generated_calls,
    ops_outside_graphs,
    ran_a_graph,
)
from toolkit.backends.inductor.freezing import FREEZING, freezing_options, frozen
from toolkit.backends.inductor.warm_up import warm_up_backward
from toolkit.model import trees
from toolkit.timing.profiler import host_events

CUDA_GRAPHS = "triton.cudagraphs"
_HITS, _MISSES = "fxgraph_cache_hit", "fxgraph_cache_miss"
_BYPASSES = "fxgraph_cache_bypass"  # A graph with packed weights is never cached.
_serial = itertools.count()


class CompiledModule:
    """A compiled module that counts its own compiles."""

    def __init__(
        self, program: Program, mode: str, fullgraph: bool, cuda_graphs: bool, freezing: bool
    ) -> None:
        from torch._dynamo.utils import counters
        from torch._inductor import list_mode_options
        from torch._inductor.runtime.cache_dir_utils import cache_dir

        self._counters, self._folder = counters, Path(cache_dir())
        self._tuning = ("" if mode == "default" else mode) + (FREEZING if freezing else "")
        options = list_mode_options(mode) | (freezing_options(program) if freezing else {})
        if cuda_graphs:
            options[CUDA_GRAPHS] = True
        self._compiles: list[CompileEvent] = []
        self._code: list[str] = []
        self._graph_use = CudaGraphUse()
        removed_files, breaks = clean_once(self._folder), counters["graph_break"].copy()
        with self._graph_use.watched():
            self._compile(program, options, fullgraph)
        self._breaks = counters["graph_break"] - breaks
        self._build_seconds()  # Record the time, even if nobody asks for the evidence.
        if removed_files or not all(event.cached for event in self._compiles):
            clean(self._folder)  # This indexes the files that the compile wrote.
        if cuda_graphs and not self._graph_use.replays:
            raise Unsupported(f"{self._graph_use.describe_skips()[:-1]}: leave out cuda_graphs.")

    def _compile(self, program: Program, options: dict[str, Any], fullgraph: bool) -> None:
        from torch._inductor import config

        self._wants_graphs = options.get(CUDA_GRAPHS, config.triton.cudagraphs)
        compiled = torch.compile(
            _entry_function(program.module), options=options or None, fullgraph=fullgraph
        )
        self._compiled = frozen(compiled) if FREEZING in options else compiled
        with _collecting_code(self._code), convolutions_at_any_size():
            if any(program.ranges):
                self._call_until_compiled(program, _marked_inputs)
            traced = len(self._code)
            # The given inputs may need a compile of their own: a size of 1 is special.
            self._call_s = self._call_until_compiled(program, _given_inputs)
            if self._wants_graphs:  # Inductor records a shape's graph on its second call.
                self._call_s = self._call_until_compiled(program, _given_inputs)
        self._given_code = self._code[traced:] or self._code

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        stats, cache = self._counters["stats"], self._counters["inductor"]
        graphs, hits = stats["unique_graphs"], cache[_HITS]
        misses = cache.get(_MISSES, 0) + cache.get(_BYPASSES, 0)
        if self._wants_graphs:  # Otherwise the graphs wait for a backward that may never come.
            torch.compiler.cudagraph_mark_step_begin()
        start = time.perf_counter()
        result = self._compiled(*args, **kwargs)
        if stats["unique_graphs"] != graphs:
            seconds = time.perf_counter() - start
            cache = self._counters["inductor"]  # Setting up its patterns replaces this counter.
            cached = cache[_HITS] > hits and cache[_MISSES] + cache[_BYPASSES] == misses
            self._compiles.append(CompileEvent(seconds, cached, stats["unique_graphs"] - graphs))
        return result

    def compile_count(self) -> int:
        return len(self._compiles)

    def run_and_copy(self, /, *args: Any, **kwargs: Any) -> Any:
        """Copy the results, because a CUDA graph overwrites them in the next call."""
        return trees.map_tensors(torch.clone, self.run(*args, **kwargs))

    def _call_until_compiled(self, program: Program, inputs: Callable[[Program], Any]) -> float:
        """Call until a call compiles nothing, and return that call's time."""
        while True:
            args, kwargs = inputs(program)
            with program.buffers_restored():
                compiles, start = len(self._compiles), time.perf_counter()
                if program.needs_grad:
                    warm_up_backward(program.module, self.run(*args, **kwargs))
                else:
                    self.run(*args, **kwargs)
                seconds = time.perf_counter() - start
            if len(self._compiles) == compiles:
                return seconds
            self._compiles[-1] = replace(self._compiles[-1], seconds=seconds)

    def _build_seconds(self) -> float:
        # Compiling happens inside a call, whose own time is no part of it.
        own = [replace(e, seconds=max(0.0, e.seconds - self._call_s)) for e in self._compiles]
        return build_seconds(self._folder, self._code, self._tuning, own)

    def inspect(self, rerun: Callable[[], object]) -> Evidence:
        with self._graph_use.watched():
            events = self._compiled_calls(rerun)
        replays = self._graph_use.replays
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
            cause = "the graph depends on the sizes, or on Python values that calls change"
            note = f"It took {len(self._compiles)} compiles, as {cause}."
        else:
            note = ""
        # Dynamo's counter has a break once for each frame that it passes through.
        graphs = max((event.graphs for event in self._compiles), default=0)
        ran = dict.fromkeys(self._given_code) if ran_a_graph(events) else ()
        calls = Counter(name for code in ran for name in generated_calls(code))
        if self._wants_graphs:
            note = f"{note} {self._graph_use.describe_skips()}".strip()
            calls = Counter({REPLAY: replays}) + calls
        return Evidence(
            kernels={**calls, **{f"eager {name}": count for name, count in eager.items()}},
            fallback=eager,
            note=note,
            graph_breaks=max(1, graphs - 1) if self._breaks else 0,
            compiles=len(self._compiles),
            compile_s=self._build_seconds(),
            cache_hit=bool(self._compiles) and self._compiles[0].cached,
            own_allocator=bool(replays),  # A graph's memory is set aside before the first call.
        )

    def _compiled_calls(self, rerun: Callable[[], object]) -> list[Any]:
        """Profile the trial's calls, marking which events are inside this function."""
        compiled = self._compiled

        def marked(*args: Any, **kwargs: Any) -> Any:
            with torch.profiler.record_function("opgauge call"):
                return compiled(*args, **kwargs)

        self._compiled = marked
        try:
            events = host_events(rerun)
        finally:
            self._compiled = compiled
        return [event for event in events if event.name == "opgauge call"]


def _marked_inputs(program: Program) -> Any:
    tensors, spec = program.tracing_inputs()
    for tensor, span in zip(tensors, program.ranges, strict=True):
        torch._dynamo.maybe_mark_dynamic(tensor, span.axes if span else [])
    return trees.unflatten(spec, tensors)


def _given_inputs(program: Program) -> Any:
    """Copy the inputs with their strides and aliasing, since Dynamo guards on both."""

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.requires_grad or tensor.layout != torch.strided:
            return tensor.clone()
        storage = tensor.untyped_storage().clone()
        return tensor.new_empty(0).set_(
            storage, tensor.storage_offset(), tensor.shape, tensor.stride()
        )

    return trees.map_tensors(copy, (program.args, program.kwargs))


def _entry_function(module: torch.nn.Module) -> Callable[..., Any]:
    """Dynamo counts recompiles per code object, so each compiled module needs its own."""

    def entry(*args: Any, **kwargs: Any) -> Any:
        return module(*args, **kwargs)

    code = entry.__code__.replace(co_name=f"entry_{next(_serial)}")
    return FunctionType(code, entry.__globals__, closure=entry.__closure__)


@contextlib.contextmanager
def _collecting_code(code: list[str]) -> Iterator[None]:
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
def convolutions_at_any_size() -> Iterator[None]:
    """Keep a CPU convolution from splitting a dynamic range at a batch of 16.

    Tracing asks which kernel would run, only to learn the result's layout, and that question
    guards on the sizes. The layout is the same for every kernel, except for channels-last 3-D.
    """
    select = torch._C._select_conv_backend

    # Some versions of torch pass these two by keyword, so they need torch's own names.
    def unguarded(input: Any, weight: Any, *args: Any, **kwargs: Any) -> Any:
        environment = getattr(getattr(input, "fake_mode", None), "shape_env", None)
        if environment is None or input.device.type != "cpu":
            return select(input, weight, *args, **kwargs)
        same_layout = input.dim() < 5 or (input.is_contiguous() and weight.is_contiguous())
        with environment.suppress_guards() if same_layout else contextlib.nullcontext():
            return select(input, weight, *args, **kwargs)

    with mock.patch.object(torch._C, "_select_conv_backend", unguarded):
        yield
