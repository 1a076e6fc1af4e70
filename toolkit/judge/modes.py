"""Routines that call a module in the `forward` and `backward` modes, to judge or to time it."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from toolkit.backends.contract import Compiled, Unsupported
from toolkit.cases.frozen import InputSet
from toolkit.judge.prepared import Arguments, PreparedModel, Reference
from toolkit.model import trees
from toolkit.timing.first_call import Watch
from toolkit.timing.paired import Work

_PLACEMENTS = 15
_SMALL_BYTES = 8 * 2**20


@dataclass(frozen=True)
class TrainingStep:
    """The names of one step's tensors. The last step has only the loss after training."""

    loss: str
    grads: tuple[str, ...] = ()
    updates: tuple[str, ...] = ()
    loss_scale: float | None = None


@dataclass(frozen=True)
class Observation:
    """Copies of everything that is judged."""

    outputs: dict[str, Tensor]
    derived: dict[str, Tensor] = field(default_factory=dict)
    """Gradients, weight updates and later losses."""
    mutates_inputs: bool = False
    steps: tuple[TrainingStep, ...] = ()
    """Empty outside the `train` mode."""

    @property
    def tensors(self) -> dict[str, Tensor]:
        return self.outputs | self.derived


class Forward:
    """Calls the module. The routines of the other modes extend this one."""

    def __init__(self, prepared: PreparedModel, compiled: Compiled | None = None) -> None:
        """Without `compiled`, the module runs eagerly."""
        self.prepared = prepared
        self.run = compiled.run if compiled and compiled.run else prepared.module
        self._native = compiled.bind if compiled else None
        self._mutates = False

    def observe(self, input_set: InputSet, watch: Watch = contextlib.nullcontext) -> Observation:
        """Run once from the initial state. `watch()` surrounds the call and nothing else."""
        self.prepared.reset()
        arguments = self._fresh(input_set)
        tensors, spec = trees.flatten(arguments)
        watched = not isinstance(self.prepared, Reference)  # Float64 runs skip this check.
        before = [tensor.detach().clone() for tensor in tensors] if watched else []
        with self._grad_mode():
            outputs, derived = self._observe(arguments, watch)
        after, spec_after = trees.flatten(arguments)
        changed = spec_after != spec or not all(map(_same, before, after))
        self._mutates |= changed
        del arguments, tensors, before, after
        if not outputs and not watched:  # A backend that drops the result is judged, and fails.
            raise Unsupported("The model returns no tensor to judge: return its result as one.")
        # CUDA graphs and some runtimes overwrite their outputs on the next call, so copy them.
        return Observation(_copies(outputs), _copies(derived), changed)

    def work(self, input_set: InputSet, once: bool = False) -> Work:
        """Return the call to time. Inputs that the model changes are renewed outside the timer.

        The addresses of a small case's tensors decide how they collide in the CPU's caches, which
        can slow every call by several percent. So each block uses the next of several copies.
        """
        weights = list(self.prepared.model.parameters())
        size = sum(
            tensor.nbytes for tensor in (*weights, *input_set.tensors) if not tensor.is_sparse
        )
        on_cpu = self.prepared.device.type == "cpu"
        count = _PLACEMENTS if on_cpu and size < _SMALL_BYTES and not once else 1
        placements = itertools.cycle(
            [
                (
                    [weight.data.clone() if index else weight.data for weight in weights],
                    self._bind(self.prepared.arguments(input_set)),
                )
                for index in range(count)
            ]
        )
        calls: list[Callable[[], object]] = []

        def block() -> contextlib.AbstractContextManager[None]:
            copies, call = next(placements)
            calls[:] = [call]
            for weight, copy in zip(weights, copies, strict=True):
                weight.data = copy
            return self._block()

        if self._mutates:
            return Work(lambda: self._bind(self._fresh(input_set)), block)
        return Work(lambda: calls[0], block)

    def _observe(
        self, arguments: Arguments, watch: Watch
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        with self.prepared.arithmetic(), watch():
            result = self.run(*arguments[0], **arguments[1])
        return trees.named_tensors(result, "output"), {}

    def _bind(self, arguments: Arguments) -> Callable[[], object]:
        if self._native:
            return self._native(*arguments[0], **arguments[1])
        return functools.partial(self.run, *arguments[0], **arguments[1])

    def _fresh(self, input_set: InputSet) -> Arguments:
        return self.prepared.arguments(input_set)

    def _grad_mode(self) -> torch.set_grad_enabled:
        return torch.set_grad_enabled(self.prepared.frozen.mode != "forward")

    @contextlib.contextmanager
    def _block(self) -> Iterator[None]:
        with self._grad_mode(), self.prepared.arithmetic():
            yield


class Backward(Forward):
    """Also takes the gradients of the inputs and parameters, for a seeded upstream gradient.

    That is random, because a uniform one makes a norm's gradients zero, and anything would pass.
    """

    def __init__(self, prepared: PreparedModel, compiled: Compiled | None = None) -> None:
        super().__init__(prepared, compiled)
        self._upstream: dict[tuple[int, torch.Size], Tensor] = {}

    def _observe(
        self, arguments: Arguments, watch: Watch
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        # The model may change an input in place, so take its gradient edge before the call.
        sources = self._sources(arguments)
        edges = [torch.autograd.graph.get_gradient_edge(source) for source in sources.values()]
        with watch():
            with self.prepared.arithmetic():
                result = self.run(*arguments[0], **arguments[1])
            outputs = trees.named_tensors(result, "output")
            ends, upstream = self._differentiable(list(outputs.values()))
            if not ends and isinstance(self.prepared, Reference):
                raise Unsupported("No output has a gradient: use the forward mode.")
            with self.prepared.arithmetic(backward=True):
                grads = (
                    torch.autograd.grad(ends, edges, upstream, allow_unused=True) if ends else ()
                )
        found = dict(zip(sources, grads, strict=False))
        return outputs, {
            name: torch.zeros_like(source) if found.get(name) is None else found[name]
            for name, source in sources.items()
        }

    def _bind(self, arguments: Arguments) -> Callable[[], object]:
        (args, kwargs), sources = arguments, list(self._sources(arguments).values())

        def call() -> object:
            outputs = trees.flatten(self.run(*args, **kwargs))[0]
            ends, upstream = self._differentiable(outputs)
            grads = torch.autograd.grad(ends, sources, upstream, allow_unused=True) if ends else ()
            return outputs, grads

        return call

    def _fresh(self, input_set: InputSet) -> Arguments:
        with self._grad_mode():
            arguments: Arguments = trees.map_tensors(
                torch.clone, self.prepared.arguments(input_set)
            )
        return arguments

    def _sources(self, arguments: Arguments) -> dict[str, Tensor]:
        named = zip(self.prepared.frozen.names, trees.flatten(arguments)[0], strict=True)
        sources = {f"grad {name}": tensor for name, tensor in named if tensor.requires_grad}
        for name, parameter in self.prepared.parameters.items():
            sources[f"grad self.{name}"] = parameter
        if not sources:
            raise Unsupported("Nothing has a gradient, neither input nor parameter: use forward.")
        return sources

    def _differentiable(self, outputs: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Return the outputs that carry a gradient, and the upstream gradient of each."""
        ends, upstream = [], []
        for index, output in enumerate(outputs):
            if not output.requires_grad:
                continue
            if (key := (index, output.shape)) not in self._upstream:
                generator = self.prepared.frozen.generator(1000 + index)
                draw = torch.randn(output.shape, generator=generator, dtype=torch.float32)
                wide = output.dtype in (torch.float32, torch.complex64)
                precision = self.prepared.precision
                held = self.prepared.hold(draw, precision.master if wide else precision.compute)
                self._upstream[key] = held.to(output.dtype)
            ends.append(output)
            upstream.append(self._upstream[key])
        return ends, upstream


def _copies(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().to_dense().clone() for name, tensor in tensors.items()}


def _same(before: Tensor, after: Tensor) -> bool:
    if before.shape != after.shape:
        return False
    old, new = before.to_dense(), after.detach().to_dense()
    return torch.equal(old, new) or bool(((old == new) | (old.isnan() & new.isnan())).all())
