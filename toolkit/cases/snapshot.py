"""A case frozen for copying: its structure pickled, its tensors kept apart.

Unpickling with each tensor replaced gives a private copy in any dtype. Unlike `module.to(dtype)`
that reaches plain attributes and whatever a function closes over, and it keeps tied weights tied.
The same bytes carry a class from a notebook cell to a worker.
"""

import functools
import io
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor, jit, nn

from toolkit.base.errors import UsageError, summarise
from toolkit.cases.case import Case
from toolkit.cases.pickling import Saver, import_sources
from toolkit.model import trees
from toolkit.model.fingerprint import global_names
from toolkit.precision.mixed import Originals, Scheme, casts_its_inputs


class Function(nn.Module):
    """A function as a module, whose parameters are those that the function refers to."""

    def __init__(self, function: Callable[..., Any], captured: list[Any]) -> None:
        super().__init__()
        self.function = function
        for index, item in enumerate(captured):
            setattr(self, f"captured{index}", item)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


@dataclass(frozen=True)
class Copy:
    module: nn.Module
    loss: Callable[[Any], Tensor] | None
    inputs: trees.Spec
    """The structure of `(args, kwargs)`."""
    schemes: list[Scheme]
    """Of the mixed-precision models in it."""


@dataclass(frozen=True)
class Snapshot:
    structure: bytes
    sources: dict[str, str]
    """The file of each module that `structure` refers to by name."""
    weights: list[Tensor]
    """Every tensor that the model and the loss hold."""
    parameters: dict[int, bool]
    """For each weight that is a parameter, whether it is trained."""
    norm_weights: frozenset[int]
    biases: frozenset[int]
    """Those outside norms."""
    first_loss_weight: int
    """From this index on, only the loss holds the weights: targets, as a rule."""
    inputs: list[Tensor]
    inputs_with_grad: frozenset[int]
    """Those that the user marked with `requires_grad`, or all if none is."""
    kept: frozenset[int]
    """The weights that a mixed-precision model keeps in float32."""
    casts_inputs: bool
    shared: list[Any]
    """The classes and functions that a local snapshot's copies have in common with the case."""

    def copy(self, convert: Callable[[int, Tensor], Tensor]) -> tuple[Copy, list[Tensor]]:
        """A private copy and its weights, each made by `convert(index, original)`."""
        weights = [convert(index, weight) for index, weight in enumerate(self.weights)]
        for index, trained in self.parameters.items():
            weights[index] = nn.Parameter(weights[index], requires_grad=trained)
        import_sources(self.sources)
        loader = _Loader(self.structure, weights, self.shared)
        model, captured = loader.load(), loader.load()
        module = model if isinstance(model, nn.Module) else Function(model, captured)
        return Copy(module, *loader.load()), weights


def freeze(case: Case, local: bool = False) -> Snapshot:
    """A `local` one stays in this process, and its copies are of the user's very classes."""
    inputs, spec = trees.flatten((case.args, case.kwargs))
    saver = _Saver(local)
    try:
        saver.dump(_with_its_globals(case.model))
        saver.dump(saver.outermost())
        in_model = len(saver.tensors)
        saver.dump((_with_its_globals(case.loss), spec, list(saver.schemes.values())))
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(
            f"{case.name} cannot be copied ({summarise(error)}): drop what cannot be pickled from "
            "it, or create that inside forward."
        ) from error
    tensors = list(saver.tensors.values())
    if any(tensor.is_meta for tensor in tensors + inputs):
        raise UsageError(f"{case.name} has tensors on the meta device: load their data first.")
    in_norms = {
        id(tensor)
        for module in saver.modules.values()
        if is_norm(module)
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False))
    }
    biases = {id(m._parameters.get("bias")) for m in saver.modules.values()} - in_norms
    marked = [i for i, tensor in enumerate(inputs) if tensor.requires_grad and tensor.is_leaf]
    records = [scheme.originals for scheme in saver.schemes.values()]
    kept = {key for record in records for key in record.kept()}
    unrounded = {key: t for record in records for key, t in record.unrounded().items()}
    return Snapshot(
        structure=saver.stream.getvalue(),
        sources=saver.sources,
        weights=[unrounded.get(id(tensor), tensor).detach().cpu() for tensor in tensors],
        parameters={
            i: t.requires_grad for i, t in enumerate(tensors) if isinstance(t, nn.Parameter)
        },
        norm_weights=frozenset(i for i, tensor in enumerate(tensors) if id(tensor) in in_norms),
        biases=frozenset(i for i, tensor in enumerate(tensors) if id(tensor) in biases),
        inputs_with_grad=frozenset(marked or range(len(inputs))),
        first_loss_weight=in_model,
        inputs=trees.map_aliased(lambda tensor: tensor.detach().cpu(), inputs),
        kept=frozenset(i for i, tensor in enumerate(tensors) if id(tensor) in kept),
        casts_inputs=casts_its_inputs(case.model),
        shared=saver.shared,
    )


def is_norm(module: nn.Module) -> bool:
    # Hand-written norms share no base class, only a name. A block named after the norm inside
    # it is told apart by holding a matrix, as LayerNorm's own weights seldom are.
    name = type(module).__name__
    by_torch = type(module).__module__.startswith("torch.nn")
    vectors = all(p.squeeze().dim() <= 1 for p in module.parameters(recurse=False))
    return "Norm" in name and (by_torch or vectors)


def _with_its_globals(function: Any) -> Any:
    """An importable function is pickled by name, which would leave its global weights behind."""
    if not isinstance(function, FunctionType):
        return function
    used = (function.__globals__.get(name) for name in global_names(function.__code__))
    if not any(isinstance(value, Tensor | nn.Module) for value in used):
        return function
    twin = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def _is_shareable(value: Any) -> bool:
    """`torch.save` finds classes and functions by name, and refuses a look-alike."""
    if not isinstance(value, FunctionType):
        return isinstance(value, type)
    named = getattr(sys.modules.get(value.__module__), value.__qualname__, None)
    return named is value and _with_its_globals(value) is value


class _Saver(Saver):
    """Pickles everything but tensors, noting the torch modules that it meets."""

    def __init__(self, local: bool) -> None:
        super().__init__()
        self._local = local
        self.shared: list[Any] = []
        self.schemes: dict[int, Scheme] = {}
        self.tensors: dict[int, Tensor] = {}
        self.modules: dict[int, nn.Module] = {}
        self._places: dict[int, int] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Originals):  # Its tensors stand in for the weights cast from them.
            return Originals, ()
        if isinstance(value, CodeType):  # cloudpickle drops the file's name, which `explain` needs.
            return _in_file, (*self.dispatch_table[CodeType](value), value.co_filename)
        return super().reducer_override(value)

    def persistent_id(self, value: Any) -> int | None:
        if type(value) in (Tensor, nn.Parameter):
            self.tensors[id(value)] = value
            return self._places.setdefault(id(value), len(self._places))
        if isinstance(value, nn.UninitializedParameter | nn.UninitializedBuffer):
            raise UsageError("The model has lazy layers: call it once to create their weights.")
        if isinstance(value, jit.ScriptModule):
            raise UsageError("A TorchScript module cannot be cast: pass the original nn.Module.")
        if isinstance(value, nn.Module):
            self.modules[id(value)] = value
        if isinstance(value, Scheme):
            self.schemes[id(value)] = value
        if self._local and _is_shareable(value):
            self.shared.append(value)
            return -len(self.shared)
        return None

    def outermost(self) -> list[Any]:
        """The modules and parameters met so far that no other module holds."""
        modules = list(self.modules.values())
        held = {id(item) for m in modules for item in (*m.children(), *m.parameters(False))}
        parameters = [t for t in self.tensors.values() if isinstance(t, nn.Parameter)]
        return [item for item in (*modules, *parameters) if id(item) not in held]


class _Loader(pickle.Unpickler):
    def __init__(self, structure: bytes, weights: list[Tensor], shared: list[Any]) -> None:
        super().__init__(io.BytesIO(structure))
        self._weights, self._shared = weights, shared

    def persistent_load(self, index: Any) -> Any:
        return self._weights[index] if index >= 0 else self._shared[-index - 1]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        adapt: dict[str, Callable[..., Any]] = {
            "_make_skeleton_class": _untracked_class,
            "_make_function": _homeless_function,
        }
        if module.startswith("cloudpickle") and name in adapt:
            return functools.partial(adapt[name], found)
        return found


def _in_file(make: Callable[..., CodeType], args: tuple[Any, ...], file: str) -> CodeType:
    return make(*args).replace(co_filename=file)


def _homeless_function(make: Callable[..., Any], code: Any, scope: Any, *args: Any) -> Any:
    """Dynamo looks globals up in the module that `__name__` names, where the copy's are not."""
    scope.pop("__name__", None)
    return make(code, scope, *args)


def _untracked_class(make: Callable[..., type], *args: Any) -> type:
    """Give each copy its own class, since cloudpickle would rebind the methods of a shared one."""
    *definition, _tracking_id, extra = args
    return make(*definition, None, extra)
