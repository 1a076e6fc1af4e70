"""The `cuda_graphs` option: record a call's kernel launches once, and replay them as one.

A backend offers it in three lines: a field `cuda_graphs: bool = False`, `graph_problem(device)`
in its probe, and `graphed(compiled, program)` around its result. Its `live_weights` is then
false. Unverified on a GPU.
"""

import contextlib
import functools
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from toolkit.backends.contract import Compiled, Evidence, Program, Unsupported
from toolkit.base.errors import summarise
from toolkit.model import trees

REPLAY = "cuda_graph_replay"
"""The name of a replay among a row's kernels."""
# Each graph keeps its inputs and outputs on the GPU, so the shapes used longest ago are dropped.
_MOST_GRAPHS = 32
_OR_LEAVE_OUT = "or leave out cuda_graphs"


def graph_problem(device: torch.device) -> str:
    """Say why this device has no CUDA graphs. Return an empty string if it has them."""
    if device.type == "cuda":
        return ""
    return f"CUDA graphs need an NVIDIA GPU: use --device cuda, {_OR_LEAVE_OUT}."


def graphed(compiled: Compiled, program: Program) -> Compiled:
    """Wrap `compiled` so that it replays one CUDA graph for each set of input shapes.

    A call copies its inputs in and its outputs out, so a later call never overwrites a result.
    """
    if problem := graph_problem(program.device):
        raise Unsupported(problem)
    if program.needs_grad:
        raise Unsupported(
            "This backend records only the forward pass as a CUDA graph: use "
            f"inductor:cuda_graphs=true for gradients, {_OR_LEAVE_OUT}."
        )
    graphs = _Graphs(compiled, program)
    graphs.find(*trees.flatten((program.args, program.kwargs)))
    return Compiled(graphs.run, graphs.inspect, compiled.covers)


@dataclass(frozen=True)
class _Graph:
    recording: torch.cuda.CUDAGraph
    inputs: dict[int, Tensor]
    """Its own buffers, by their first place among the input tensors."""
    written: list[int]
    """The places of those that the model changes."""
    outputs: list[Tensor]
    result_spec: trees.Spec
    weights: list[Tensor]
    """A graph holds bare addresses, so their memory must outlive it."""

    def replay(self, tensors: list[Tensor]) -> Any:
        for place, buffer in self.inputs.items():
            buffer.copy_(tensors[place])
        self.recording.replay()
        for place in self.written:
            tensors[place].copy_(self.inputs[place])
        return trees.unflatten(self.result_spec, trees.map_aliased(torch.clone, self.outputs))


class _Graphs:
    def __init__(self, compiled: Compiled, program: Program) -> None:
        assert compiled.run
        self._call, self._inspect, self._program = compiled.run, compiled.inspect, program
        self._graphs: dict[Any, _Graph] = {}
        self._seconds = 0.0
        self._inspecting = False
        self._stream = torch.cuda.current_stream(program.device)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._inspecting:
            return self._call(*args, **kwargs)
        tensors, spec = trees.flatten((args, kwargs))
        # All calls share the graphs' buffers, so one on another stream must not overtake the last.
        if (stream := torch.cuda.current_stream(self._program.device)) != self._stream:
            stream.wait_stream(self._stream)
            self._stream = stream
        with torch.no_grad():
            return self.find(tensors, spec).replay(tensors)

    def find(self, tensors: list[Tensor], spec: trees.Spec) -> _Graph:
        aliases = trees.aliases(tensors)
        key = spec, aliases, *[(t.shape, t.stride(), t.dtype, t.device) for t in tensors]
        if (graph := self._graphs.pop(key, None)) is None:
            start = time.perf_counter()
            graph = self._record(tensors, spec, sorted(set(aliases)))
            self._seconds += time.perf_counter() - start
            if len(self._graphs) == _MOST_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
        self._graphs[key] = graph
        return graph

    def inspect(self, rerun: Callable[[], object]) -> Evidence:
        self._inspecting = True  # A replay hides its kernels from the backend that watches them.
        try:
            evidence = self._inspect(rerun)
        finally:
            self._inspecting = False
        return replace(
            evidence,
            kernels={REPLAY: 1, **evidence.kernels},
            compile_s=None if evidence.compile_s is None else evidence.compile_s + self._seconds,
            own_allocator=True,  # A graph's scratch memory is set aside before the first call.
        )

    def _record(self, tensors: list[Tensor], spec: trees.Spec, distinct: list[int]) -> _Graph:
        device, module = self._program.device, self._program.module
        if any(tensor.device.type != device.type for tensor in tensors):
            raise Unsupported(
                "A CUDA graph would keep the first value of an input that is on the CPU: move it "
                f"to {device}, {_OR_LEAVE_OUT}."
            )
        with torch.cuda.device(device), torch.inference_mode(False), torch.no_grad():
            self._warm_up(tensors, spec)
            buffers = trees.map_aliased(torch.clone, tensors)
            versions = [buffer._version for buffer in buffers]
            outputs, result_spec, recording = self._capture(*trees.unflatten(spec, buffers))
        return _Graph(
            recording,
            {place: buffers[place] for place in distinct},
            [place for place in distinct if buffers[place]._version != versions[place]],
            outputs,
            result_spec,
            [weight.detach() for weight in (*module.parameters(), *module.buffers())],
        )

    def _warm_up(self, tensors: list[Tensor], spec: trees.Spec) -> None:
        """Let libraries set themselves up, then look for what would break a capture.

        A capture that fails leaves CUDA's state broken for the rest of the process.
        """
        current, side = torch.cuda.current_stream(), _streams(self._program.device)[0]
        side.wait_stream(current)
        try:
            with torch.cuda.stream(side), self._program.buffers_restored():
                for watch in (contextlib.nullcontext, _forbidding_synchronization):
                    args, kwargs = trees.unflatten(spec, trees.map_aliased(torch.clone, tensors))
                    with watch():
                        self._call(*args, **kwargs)
        finally:
            current.wait_stream(side)

    def _capture(self, args: Any, kwargs: Any) -> tuple[list[Tensor], trees.Spec, Any]:
        recording, stream = torch.cuda.CUDAGraph(), _streams(self._program.device)[1]
        # Replays never overlap and results are copied out at once, so they can share scratch.
        pool = next((graph.recording.pool() for graph in self._graphs.values()), None)
        torch.clear_autocast_cache()  # Otherwise the graph would read casts that it did not make.
        try:
            # torch leaves its capture stream current when a capture fails.
            with (
                torch.cuda.stream(torch.cuda.current_stream()),
                torch.cuda.graph(recording, pool, stream, capture_error_mode="thread_local"),
            ):
                outputs, spec = trees.flatten(self._call(*args, **kwargs))
        except RuntimeError as error:
            # This is not `Unsupported`, since only an error gives the next trial a clean worker.
            raise RuntimeError(
                f"CUDA could not record the model as a graph, so leave out cuda_graphs "
                f"({summarise(error.__context__ or error)})"
            ) from error
        finally:
            torch.clear_autocast_cache()
        return outputs, spec, recording


@functools.cache
def _streams(device: torch.device) -> tuple[torch.cuda.Stream, torch.cuda.Stream]:
    """Return a stream for warm-up and one for recording. cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream(device), torch.cuda.Stream(device)


@contextlib.contextmanager
def _forbidding_synchronization() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    except RuntimeError as error:
        if "synchronizing CUDA operation" not in str(error):
            raise
        raise Unsupported(
            "The model makes the CPU wait for the GPU, which a CUDA graph cannot record: remove "
            "its .item(), `if tensor`, boolean indexing or copy to or from the CPU, "
            f"{_OR_LEAVE_OUT}."
        ) from error
    finally:
        torch.cuda.set_sync_debug_mode(before)
