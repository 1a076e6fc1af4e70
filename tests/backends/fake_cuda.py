"""CUDA's streams and graphs acted out on CPU tensors, with the rules that trip real programs."""

import contextlib
import itertools
from typing import ClassVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from toolkit.model import trees

_WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "equal"}


class Stream:
    """Queued work runs only once something waits for it."""

    by_handle: ClassVar = {}
    _handles = itertools.count()

    def __init__(self, device=None):
        self.cuda_stream = next(self._handles)
        self.by_handle[self.cuda_stream] = self
        self.queue, self.waited_for = [], None

    def wait_stream(self, other):
        other.synchronize()
        self.waited_for = other

    def synchronize(self):
        while self.queue:
            self.queue.pop(0)()


class Graph:
    """Replays the recorded ops on the recorded memory, and no Python."""

    def __init__(self):
        self.steps = []

    def pool(self):
        return (0, 1)

    def replay(self):
        for op, args, kwargs, results in self.steps:
            for kept, new in zip(results, trees.flatten(op(*args, **kwargs))[0], strict=True):
                if kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)


class _NoWaiting(TorchDispatchMode):
    def __init__(self, complaint, graph=None):
        super().__init__()
        self.complaint, self.graph, self.overwritten = complaint, graph, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__ in _WAITING:
            raise RuntimeError(self.complaint)
        if self.graph and op._schema.is_mutable:
            self.overwritten.append((args[0], args[0].clone()))
        result = op(*args, **(kwargs or {}))
        if self.graph and not op.is_view:
            self.graph.steps.append((op, args, kwargs or {}, trees.flatten(result)[0]))
        return result


class FakeCuda:
    default_stream = Stream()

    def __init__(self):
        self.current, self.captures, self.watcher = self.default_stream, 0, None

    def install(self, monkeypatch):
        replacements = {
            "Stream": Stream,
            "CUDAGraph": Graph,
            "graph": self.graph,
            "stream": self.stream,
            "device": lambda device: contextlib.nullcontext(),
            "current_stream": lambda device=None: self.current,
            "get_sync_debug_mode": lambda: 2 if self.watcher else 0,
            "set_sync_debug_mode": self.set_sync_debug_mode,
        }
        for name, replacement in replacements.items():
            monkeypatch.setattr(torch.cuda, name, replacement)
        return self

    @contextlib.contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    @contextlib.contextmanager
    def graph(self, cuda_graph, pool=None, stream=None, capture_error_mode="global"):
        assert stream is not self.default_stream, "the default stream cannot be captured"
        self.captures += 1
        before, self.current = self.current, stream
        with _NoWaiting("operation not permitted when stream is capturing", cuda_graph) as mode:
            yield
        self.current = before  # As in torch, a failed capture never gets here.
        # A capture computes nothing.
        for tensor, old in reversed(mode.overwritten):
            tensor.data.copy_(old)
        for op, _, _, results in cuda_graph.steps:
            for result in () if op._schema.is_mutable else results:
                result.data.fill_(77)

    def set_sync_debug_mode(self, debug_mode):
        if self.watcher:
            self.watcher.__exit__(None, None, None)
        strict = debug_mode in ("error", 2)
        self.watcher = _NoWaiting("called a synchronizing CUDA operation") if strict else None
        if self.watcher:
            self.watcher.__enter__()
