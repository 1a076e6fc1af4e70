"""The backend contract: it takes a program, and returns a callable and evidence of what runs."""

import contextlib
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, get_args, get_origin, get_type_hints

import torch
from torch import Tensor, nn

from toolkit.backends.saved import Save
from toolkit.base.precisions import FP32, Precision
from toolkit.base.specs import parameter_kinds
from toolkit.cases.distributions import resize
from toolkit.model import trees
from toolkit.model.shapes import Shape, ShapeRange
from toolkit.precision.quantised import SIMULATED, QuantisationScheme


class Unsupported(Exception):
    """The backend refuses this program. The message names the op or the feature."""


@dataclass(frozen=True)
class Program:
    """A case in one precision on one device. The casts are already in the module and inputs."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    precision: Precision
    device: torch.device
    ranges: tuple[ShapeRange | None, ...] = ()
    """The range of each input tensor, or None for a static one. It is empty if all are static."""
    needs_grad: bool = False

    def tracing_inputs(self) -> tuple[list[Tensor], trees.Spec]:
        """Return unaliased copies of the input tensors to trace with, and their structure."""
        tensors, spec = trees.flatten((self.args, self.kwargs))
        generator = torch.Generator().manual_seed(0)
        copies = []
        for tensor, span in zip(tensors, self.ranges or [None] * len(tensors), strict=True):
            sized = resize(tensor, span.for_tracing(), generator) if span else tensor
            # The second copy is no leaf, so a model may change it in place.
            copies.append(sized.detach().requires_grad_(tensor.requires_grad).clone())
        return copies, spec

    @contextlib.contextmanager
    def buffers_restored(self) -> Iterator[None]:
        """Restore the module's buffers after the calls that compile it or warm it up."""
        kept = [(buffer, buffer.detach().clone()) for buffer in self.module.buffers()]
        try:
            yield
        finally:
            for buffer, before in kept:
                if not torch.equal(buffer, before):
                    buffer.detach().copy_(before)


@dataclass(frozen=True)
class Probe:
    """Whether a backend can be used on a device."""

    version: str = ""
    problem: str = ""
    """Why it is unavailable and how to get it; empty when it is available."""
    builds_only: str = ""
    """Why it can build but not run here; empty when it runs."""


@dataclass(frozen=True)
class Part:
    """A segment of a split model, or one op left to PyTorch. It is a record of `parts`."""

    segment: int | None
    ops: str
    module: str
    reason: str
    share: float | None
    artifact: Path | None = None


@dataclass(frozen=True)
class Evidence:
    """What a compiled program really does. Leave out what the backend cannot know."""

    kernels: Mapping[str, int] = field(default_factory=dict)
    """How often each kernel runs."""
    emulated: str = ""
    """How it computes in another precision than asked, if it does."""
    fallback: Mapping[str, int] = field(default_factory=dict)
    """The ops that run eagerly instead of compiled."""
    note: str = ""
    graph_breaks: int = 0
    compiles: int = 1
    compile_s: float | None = None
    """The time that the artifact took to build, when that is not the time `compile` took."""
    cache_hit: bool = False
    artifact: Path | None = None
    exporter: str = ""
    opset: int | None = None
    own_allocator: bool = False
    """It allocates GPU memory outside torch, so torch's peak would understate it."""
    quantised_layers: int = 0
    """How many linear layers and convolutions really compute in int8 or fp8."""
    parts: tuple[Part, ...] = ()
    """If the user let it split the model, the parts in the order in which they run."""
    fallback_route: str = "eagerly"
    """How the ops of `fallback` ran instead."""


@dataclass(frozen=True)
class Traits:
    """What `tk.inference` may rely on. Each default is the safe answer."""

    live_weights: bool = False
    """Each call reads the module's tensors, not copies of them."""
    follows_python: bool = False
    """It also notices replaced tensors and attributes, and carries out the model's side effects."""
    fresh_results: bool = False
    """A later call never overwrites a result."""
    reserves_for_range: bool = False
    """It sets memory aside for the largest shape of a range."""


@dataclass(frozen=True)
class Recompiles:
    """The state of a function that compiles again, inside a call, when its assumptions fail."""

    count: Callable[[], int]
    """Returns how many calls have compiled so far. After `compile`, 0 means it all runs eagerly."""
    limit: int
    """At this count it stops compiling, and runs eagerly."""


@dataclass(frozen=True)
class Compiled:
    run: Callable[..., Any] | None
    """Takes and returns what the module does. None when it was built but cannot run here."""
    inspect: Callable[[Callable[[], object]], Evidence] = lambda rerun: Evidence()
    """Called after timing. `rerun()` repeats the trial's calls, for a backend to watch."""
    covers: Callable[[Sequence[Shape]], bool] = lambda shapes: False
    """Whether it is known to match the module at these shapes of its ranges.

    A sweep judges every shape anyway. `inference` compiles again for a shape that is not covered.
    """
    bind: Callable[..., Callable[[], object]] | None = None
    """Takes the arguments, and returns the runtime's own call, to time without conversions."""
    recompiles: Recompiles | None = None
    """None if `run` never compiles."""
    save: Save | None = None
    """Writes it into a bundle. A backend that `can_bundle` gives one."""


class Backend(ABC):
    """Subclass as a frozen dataclass; its fields are the options of `name:key=value`.

    @dataclass(frozen=True)
    class Traced(Backend):
        name = "traced"
        fullgraph: bool = True  # Fields are options: traced:fullgraph=false

        def compile(self, program):
            kernels = Counter()

            def translate(graph, inputs):  # Your compiler goes here.
                kernels.clear()
                kernels.update(n.name for n in graph.graph.nodes if n.op.startswith("call"))
                return graph.forward

            run = torch.compile(program.module, backend=translate, fullgraph=self.fullgraph)
            args, kwargs = deepcopy((program.args, program.kwargs))
            with program.buffers_restored():
                run(*args, **kwargs)  # The first call compiles.
            return Compiled(run, lambda rerun: Evidence(kernels))
    """

    name: ClassVar[str]
    differentiable: ClassVar[bool] = False
    """Whether results carry gradients, as the `backward` and `train` modes need."""
    reads_onnx: ClassVar[bool] = False
    """Whether it compiles from `onnx.export.to_onnx`, and so takes a user's ONNX file too."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "traits" not in vars(cls):  # A subclass may break any promise that its parent makes.
            cls.traits = Backend.traits  # type: ignore[method-assign]

    @abstractmethod
    def compile(self, program: Program) -> Compiled:
        """Do all compiling here, or raise `Unsupported`."""

    def probe(self, device: torch.device) -> Probe:
        """Say, cheaply, whether the backend can be used."""
        return Probe()

    def warm_up(self, device: torch.device) -> None:  # noqa: B027
        """Pay one-off start-up costs, so that they stay out of the first compile time."""

    def quantisation(self, precision: Precision, device: torch.device) -> QuantisationScheme | None:
        """Declare how a model must be quantised for this precision, or None if it cannot be."""
        return None

    def variants(self, precision: Precision, device: torch.device) -> Sequence["Backend"]:
        """The options that `tune` tries, likeliest first; none if it only simulates `precision`."""
        scheme = self.quantisation(precision, device) if precision.quantised else True
        return [self] if scheme and scheme is not SIMULATED else []

    @property
    def live_weights(self) -> bool:
        """Whether each call reads the module's tensors afresh, rather than copies or addresses."""
        return self.differentiable

    def traits(self, device: torch.device) -> Traits:
        """Declare what `tk.inference` may rely on. A subclass does not inherit this method."""
        return Traits(self.live_weights)

    @property
    def can_bundle(self) -> bool:
        """Whether what it compiles can be saved, to run without the model's source."""
        return False

    @property
    def runs_eagerly(self) -> bool:
        """Whether it compiles nothing and runs torch's own kernels, so no compiler is to blame."""
        return False

    @property
    def is_baseline(self) -> bool:
        """Whether it is plain eager PyTorch, with which every other trial is compared."""
        return False

    @property
    def options(self) -> dict[str, Any]:
        """The options that differ from their defaults."""
        defaults = option_defaults(type(self)).items()
        return {key: value for key, usual in defaults if (value := getattr(self, key)) != usual}


def checked_result(compiled: Any) -> Compiled:
    """Return what a backend's `compile` gave, which a plug-in may have got wrong."""
    if not isinstance(compiled, Compiled):
        raise TypeError(f"compile() must return Compiled(function), not {type(compiled)}")
    return compiled


def option_defaults(kind: type) -> dict[str, Any]:
    if not dataclasses.is_dataclass(kind):
        return {}
    return {option.name: option.default for option in dataclasses.fields(kind)}


def option_kinds(kind: type) -> dict[str, tuple[str, ...]]:
    """The kinds of value that each option takes in `name:key=value`."""
    hints = _option_hints(kind)
    # An option whose default is text always gets text. One whose default is None gets anything.
    return {
        name: parameter_kinds(None if isinstance(value, str | None) else hints.get(name), value)
        for name, value in option_defaults(kind).items()
    }


def option_choices(kind: type) -> dict[str, tuple[Any, ...]]:
    """The allowed values of each option that is annotated with `Literal`."""
    hints = _option_hints(kind)
    names = (name for name in option_defaults(kind) if get_origin(hints.get(name)) is Literal)
    return {name: get_args(hints[name]) for name in names}


def _option_hints(kind: type) -> dict[str, Any]:
    # A plug-in's annotations may name types that it does not import, or be any text at all.
    with contextlib.suppress(Exception):
        return get_type_hints(kind)
    return {}


def compile_something_small(backend: Backend, device: torch.device) -> None:
    """Warm up a backend whose first compile in a process is the slow one."""
    module = nn.Sequential(nn.Linear(4, 4), nn.Softmax(-1)).to(device).eval()
    with torch.no_grad():
        backend.compile(Program(module, (torch.ones(2, 4, device=device),), {}, FP32, device))
