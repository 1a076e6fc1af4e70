"""Records, in one wide run, which tensors each module's own code uses and how much work it does.

A module that only hands a tensor on must not cast it: that is how a value too large for float16
gets from one kept module to the next.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from toolkit.deploy.watch import has_storage
from toolkit.diagnose.boundaries import CallHooks
from toolkit.judge.shadow import unwrapped
from toolkit.model import trees
from toolkit.model.tracing import Trace, computes, written_arguments
from toolkit.precision.mixed import Port

MASKED = -1e30
"""Masks use the most negative float32, and nothing else comes near it."""


@dataclass
class PortUsage:
    """Describes the floating-point arguments of a module, or its results, by port."""

    seen: set[Port] = field(default_factory=set)
    used_by: dict[Port, set[str]] = field(default_factory=lambda: defaultdict(set))
    """The modules that received the port's tensor and computed with it in their own code."""
    masks: set[Port] = field(default_factory=set)
    objects: set[Port] = field(default_factory=set)
    low_dtypes: dict[Port, set[torch.dtype]] = field(default_factory=lambda: defaultdict(set))
    """Each port's dtypes when the whole model runs in the precision."""


@dataclass
class ModuleUsage:
    work: int = 0
    """The number of floating-point operations in the module's own code."""
    callers: set[str] = field(default_factory=set)
    entering: PortUsage = field(default_factory=PortUsage)
    leaving: PortUsage = field(default_factory=PortUsage)
    written: set[Port] = field(default_factory=set)
    filled: set[Port] = field(default_factory=set)
    """The lists and caches that the module adds to, which a cast would replace by a copy."""


@dataclass
class ModelUsage:
    by_module: dict[str, ModuleUsage] = field(default_factory=lambda: defaultdict(ModuleUsage))
    """The modules that ran, in the order of their first calls."""
    readers: dict[int, set[str]] = field(default_factory=lambda: defaultdict(set))
    """For each weight, the modules whose own code computes with it."""
    names: list[str] = field(default_factory=list)
    """The names of all modules."""


class _Mark(NamedTuple):
    """Records that `holder` received a tensor through this port."""

    holder: str
    module: str
    leaving: bool
    port: Port


class UsageRecorder(CallHooks):
    """Records usage during the runs that are made under the dispatch mode `ops`."""

    def __init__(self, model: nn.Module, weights: list[Tensor], usage: ModelUsage) -> None:
        super().__init__(model)
        self.usage, self.ops = usage, _Ops(self)
        usage.names = list(self.modules)
        self._marks = WeakIdKeyDictionary()  # The keys are storages, so that views share marks.
        self._weights = {
            id(w.untyped_storage()): i for i, w in enumerate(weights) if has_storage(w)
        }
        self._storages = [weight.untyped_storage() for weight in weights if has_storage(weight)]
        self._given: list[dict[Port, tuple[list[Tensor], trees.Spec]]] = []

    def enter(self, name: str, args: Any, kwargs: Any) -> None:
        self.usage.by_module[name].callers.add(self.current)
        ports = self.by_port(name, args, kwargs)
        self._given.append({port: trees.flatten(value) for port, value in ports.items()})
        self._mark(name, name, False, ports)

    def leave(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        given = self._given.pop()
        for port, value in self.by_port(name, args, kwargs).items():
            (before, _), (after, _) = given.get(port, ([], ())), trees.flatten(value)
            if len(before) != len(after) or not all(map(is_, before, after)):
                self.usage.by_module[name].filled.add(port)
        self._mark(self.current, name, True, result_ports(result))

    def note(self, op: Any, args: Any, kwargs: Any, result: Any, flops: int) -> None:
        operands, results, name = floats((args, kwargs)), floats(result), self.current
        storages = [operand.untyped_storage() for operand in operands]
        if op.is_view or not (operands or results) or name not in self.usage.by_module:
            return
        marks = {mark for storage in storages for mark in self._marks.get(storage, ())}
        weights = [self._weights[id(s)] for s in storages if id(s) in self._weights]
        if written_arguments(op) and (target := floats(args[0])):
            for mark in self._marks.get(target[0].untyped_storage(), ()):
                if not mark.leaving and mark.module in self.running:
                    self.usage.by_module[mark.module].written.add(mark.port)
        # A ReLU or a copy between two children works in whichever dtype it is given.
        if self.modules[name]._modules and len(operands) == 1 and not (computes(op) or weights):
            for tensor in results:
                self._marks.setdefault(tensor.untyped_storage(), set()).update(marks)
            return
        self.usage.by_module[name].work += max(flops, *(t.numel() for t in results or operands), 1)
        for index in weights:
            self.usage.readers[index].add(name)
        for mark in marks:
            if mark.holder == name:
                entry = self.usage.by_module[mark.module]
                (entry.leaving if mark.leaving else entry.entering).used_by[mark.port].add(name)

    def _mark(self, holder: str, name: str, leaving: bool, ports: dict[Port, Any]) -> None:
        entry = self.usage.by_module[name]
        side = entry.leaving if leaving else entry.entering
        for port, value in ports.items():
            for tensor in floats(value):
                side.seen.add(port)
                mark = _Mark(holder, name, leaving, port)
                self._marks.setdefault(tensor.untyped_storage(), set()).add(mark)
                with self.ops.paused():
                    if tensor.numel() and -torch.inf < float(tensor.min()) < MASKED:
                        side.masks.add(port)
                if not (leaving or isinstance(value, Tensor | tuple | list | dict)):
                    side.objects.add(port)


class DtypeRecorder(CallHooks):
    """Records the dtypes of a run in the precision, since some stay float32 on purpose."""

    def __init__(self, model: nn.Module, usage: ModelUsage) -> None:
        super().__init__(model)
        self._by_module = usage.by_module

    def enter(self, name: str, args: Any, kwargs: Any) -> None:
        if name in self._by_module:
            self._note(self._by_module[name].entering, self.by_port(name, args, kwargs))

    def leave(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        if name in self._by_module:
            self._note(self._by_module[name].leaving, result_ports(result))

    def _note(self, side: PortUsage, ports: dict[Port, Any]) -> None:
        for port, value in ports.items():
            side.low_dtypes[port].update(tensor.dtype for tensor in floats(value))


class _Ops(Trace):
    def __init__(self, recorder: UsageRecorder) -> None:
        super().__init__()
        self._recorder, self._paused = recorder, False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = self.flops
        result = super().__torch_dispatch__(op, types, args, kwargs)
        if not self._paused:
            self._recorder.note(op, args, kwargs, result, self.flops - before or _nested(args))
        return result


def _nested(args: Any) -> int:
    """Count the work on a nested tensor, which a trace omits: every token times every matrix."""
    if not (args and isinstance(args[0], Tensor) and args[0].is_nested):
        return 0
    matrices = sum(t.numel() for t in args if isinstance(t, nn.Parameter) and t.dim() == 2)
    return matrices and 2 * matrices * args[0].numel() // args[0].size(-1)


def result_ports(result: Any) -> dict[Port, Any]:
    return dict(enumerate(result)) if type(result) is tuple else {0: result}


def floats(tree: Any) -> list[Tensor]:
    tensors = map(unwrapped, entries(tree))
    return [t for t in tensors if t.is_floating_point() and has_storage(t)]


def entries(tree: Any) -> list[Tensor]:
    """Return the tree's tensors. A nested tensor has no shape, so a view of its data replaces it.

    `nn.TransformerEncoder` makes those by itself when it gets a padding mask.
    """
    return [t.values() if t.is_nested else t for t in trees.flatten(tree)[0]]
