"""Find and replace the tensors in nested arguments and results.

torch's own pytrees stop at unregistered types, and models take and return plenty of those:
dataclasses, key-value caches, a tokenizer's batch.
"""

import dataclasses
import enum
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType, SimpleNamespace
from typing import Any

from torch import Size, Tensor

Spec = tuple[Any, ...]
"""A tree without its tensors. Hashable, and equal only for equal structure and constants."""

_TENSOR: Spec = ()
_SCALARS = frozenset({bool, int, float, str, bytes, type(None), Size})


class _Identity:
    """Lets an unhashable constant be part of a spec."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


# -0.0 equals 0.0 though it is another constant, and NaN differs from itself though it is not.
_UNLIKE_THEIR_EQUALS = {"0.0": 0.0, "-0.0": _Identity(-0.0), "nan": _Identity(float("nan"))}


def flatten(tree: Any) -> tuple[list[Tensor], Spec]:
    tensors: list[Tensor] = []
    return tensors, _flatten(tree, tensors, ())


def unflatten(spec: Spec, tensors: Iterable[Tensor]) -> Any:
    return _unflatten(spec, iter(tensors))


def map_tensors(change: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """A copy of `tree` with each tensor changed. A tensor that appears twice still does."""
    tensors, spec = flatten(tree)
    return unflatten(spec, map_aliased(change, tensors))


def map_aliased(change: Callable[[Tensor], Tensor], tensors: list[Tensor]) -> list[Tensor]:
    distinct = {id(tensor): tensor for tensor in tensors}
    changed = {key: change(tensor) for key, tensor in distinct.items()}
    return [changed[id(tensor)] for tensor in tensors]


def aliases(tensors: list[Tensor]) -> tuple[int, ...]:
    """For each tensor, the first place at which that same tensor appears."""
    first: dict[int, int] = {}
    return tuple([first.setdefault(id(tensor), index) for index, tensor in enumerate(tensors)])


def named_tensors(tree: Any, root: str) -> dict[str, Tensor]:
    """Each tensor under its path from `root`, such as `output.logits` or `x_list[0]`."""
    tensors, spec = flatten(tree)
    return dict(zip(_paths(spec, root), tensors, strict=True))


def positional_names(function: Any) -> tuple[str, ...]:
    """Those of a function's positional parameters, or of a module's `forward`."""
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters
    except (TypeError, ValueError):  # Built-in ops have no signature.
        return ()
    return tuple(p.name for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD)


def argument_names(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
    """The name of each tensor of `flatten((args, kwargs))`, from `function`'s parameters."""
    names = list(positional_names(function))
    names = names[: len(args)] + [f"args[{i}]" for i in range(len(names), len(args))]
    pairs = [*zip(names, args, strict=True), *kwargs.items()]
    return [path for name, value in pairs for path in named_tensors(value, name)]


def constants(spec: Spec) -> Iterator[Any]:
    """The values that are neither tensors nor containers."""
    if len(spec) == 2:
        yield _unflatten(spec, iter(()))
    elif spec:
        for child in spec[2]:
            yield from constants(child)


def _flatten(tree: Any, tensors: list[Tensor], ancestors: tuple[int, ...]) -> Spec:
    kind = type(tree)
    # The usual containers come first, since compiled calls flatten their arguments every time.
    if kind is tuple or kind is list:
        return kind, None, tuple([_flatten(value, tensors, ancestors) for value in tree])
    if kind is dict and not tree:
        return dict, (), ()
    if isinstance(tree, Tensor):
        tensors.append(tree)
        return _TENSOR
    if kind is float and (tree == 0 or tree != tree):
        return kind, _UNLIKE_THEIR_EQUALS[repr(tree)]
    if kind in _SCALARS:
        return kind, tree  # The type tells True from 1 from 1.0.
    keys: tuple[Any, ...] | None = None
    if isinstance(tree, tuple | list):
        values: Iterable[Any] = tree
    elif isinstance(tree, dict):
        keys, values = tuple(tree.keys()), tree.values()
    elif id(tree) not in ancestors and (fields := _fields(tree)) is not None:
        keys, values, ancestors = tuple(fields), fields.values(), (*ancestors, id(tree))
    else:
        try:
            hash(tree)
        except TypeError:
            return kind, _Identity(tree)
        return kind, tree
    return kind, keys, tuple([_flatten(value, tensors, ancestors) for value in values])


def _fields(value: Any) -> dict[str, Any] | None:
    """The attributes of a plain data object, or None for what cannot be rebuilt from them."""
    if callable(value) or isinstance(value, enum.Enum | ModuleType):
        return None
    if hasattr(value, "__dict__"):
        plain = type(value).__new__ is object.__new__ or isinstance(value, SimpleNamespace)
        return vars(value) if plain else None
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _unflatten(spec: Spec, tensors: Iterator[Tensor]) -> Any:
    if not spec:
        return next(tensors)
    if len(spec) == 2:
        return spec[1].value if type(spec[1]) is _Identity else spec[1]
    kind, keys, children = spec
    values = [_unflatten(child, tensors) for child in children]
    if keys is None:
        return kind(*values) if hasattr(kind, "_fields") else kind(values)
    items = dict(zip(keys, values, strict=True))
    if issubclass(kind, defaultdict):
        return kind(None, items)
    if issubclass(kind, dict):
        return kind(**items) if hasattr(kind, "__dataclass_fields__") else kind(items)
    rebuilt = kind.__new__(kind)
    for key, value in items.items():
        object.__setattr__(rebuilt, key, value)
    return rebuilt


def _paths(spec: Spec, path: str) -> Iterator[str]:
    if not spec:
        yield path
    elif len(spec) == 3:
        kind, keys, children = spec
        keys = keys or getattr(kind, "_fields", None) or range(len(children))
        for key, child in zip(keys, children, strict=True):
            step = f".{key}" if isinstance(key, str) and key.isidentifier() else f"[{key!r}]"
            yield from _paths(child, path + step)
