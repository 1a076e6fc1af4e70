"""The structure of a model's arguments and of its result, as JSON.

A node is `{"tensor": index}`, `{"value": constant}`, `{"text": how another constant prints}`, or
`{"tuple" | "list" | "dict": children}` with the `keys` of a dict or a named tuple.
"""

import collections
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from toolkit.base.errors import UsageError

Node = dict[str, Any]

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def describe(spec: tuple[Any, ...], numbers: Iterator[int] | None = None) -> Node:
    """Convert a spec of `toolkit.model.trees`. An object becomes the dict of its attributes."""
    from toolkit.model import trees

    numbers = numbers or itertools.count()
    if not spec:
        return {"tensor": next(numbers)}
    if len(spec) == 2:
        value = trees.unflatten(spec, ())
        if isinstance(value, tuple):  # A `torch.Size`.
            return {"tuple": [*map(_constant, value)]}
        return _constant(value)
    kind, keys, children = spec
    nodes = [describe(child, numbers) for child in children]
    if keys is not None:
        return {"dict": nodes, "keys": [*map(_key, keys)]}
    if not issubclass(kind, tuple):
        return {"list": nodes}
    fields = getattr(kind, "__match_args__", None)
    return {"tuple": nodes, "keys": list(fields)} if fields else {"tuple": nodes}


def builder(node: Node) -> Callable[[Sequence[Any]], Any]:
    """Return the function that puts flat tensors into this structure."""
    if "tensor" in node:
        index = node["tensor"]
        return lambda tensors: tensors[index]
    if "value" in node or "text" in node:
        value = node.get("value", node.get("text"))
        return lambda tensors: value
    parts, keys = [*map(builder, _children(node))], node.get("keys")
    if "dict" in node:
        pairs = list(zip(node["keys"], parts, strict=True))
        return lambda tensors: {key: part(tensors) for key, part in pairs}
    kind: Any = list if "list" in node else tuple
    if keys:
        kind = collections.namedtuple("Result", keys, rename=True)._make  # type: ignore[attr-defined]
    return lambda tensors: kind([part(tensors) for part in parts])


class Parameters:
    """Finds the tensors in a call, and checks all else against the call that was compiled."""

    def __init__(self, positional: Sequence[str], arguments: Node, count: int) -> None:
        self._positional, self._count = positional, count
        self._nodes = dict(zip(arguments["keys"], arguments["dict"], strict=True))
        self._required = {name for name, node in self._nodes.items() if _has_tensor(node)}

    def tensors(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        given = dict(zip(self._positional, args, strict=False)) | kwargs
        if len(given) != len(args) + len(kwargs):
            raise self._error("The call has too many arguments, or repeats one")
        if not self._required <= given.keys():
            raise self._error(f"The input {min(self._required - given.keys())} is missing")
        found = [None] * self._count
        for name, value in given.items():
            if name not in self._nodes:
                raise self._error(f"The model was saved without {name}")
            _gather(self._nodes[name], value, name, found)
        return found

    def _error(self, problem: str) -> UsageError:
        names = (
            name if name in self._positional else f"{name}="
            for name in self._nodes
            if name in self._required
        )
        return UsageError(f"{problem}: pass {', '.join(names)}.")


def _gather(node: Node, value: Any, path: str, found: list[Any]) -> None:
    if "tensor" in node:
        found[node["tensor"]] = value
    elif "value" in node or "text" in node:
        if _constant(value) != node:
            saved = node["text"] if "text" in node else repr(node["value"])
            raise UsageError(
                f"{path} was {saved} when the model was compiled, and cannot be {value!r}: pass "
                "that value, or save a bundle for this one."
            )
    elif "dict" in node:
        items = _items(value, node["keys"])
        if items.keys() != set(node["keys"]):
            keys = ", ".join(map(str, node["keys"]))
            raise UsageError(f"{path} must be a dict or an object with just these: {keys}.")
        for key, child in zip(node["keys"], node["dict"], strict=True):
            _gather(child, items[key], f"{path}.{key}", found)
    else:
        children = _children(node)
        if not isinstance(value, tuple | list) or len(value) != len(children):
            raise UsageError(f"{path} must be a tuple or a list of {len(children)} items.")
        for index, (child, item) in enumerate(zip(children, value, strict=True)):
            _gather(child, item, f"{path}[{index}]", found)


def _items(value: Any, keys: list[Any]) -> dict[Any, Any]:
    if isinstance(value, dict):
        return {_key(key): item for key, item in value.items()}
    # A tokenizer's batch is a mapping too, but was described by its attributes.
    if isinstance(value, Mapping) and all(key in value for key in keys):
        return dict(value)
    return {key: getattr(value, key) for key in keys if hasattr(value, str(key))}


def _children(node: Node) -> list[Node]:
    return next((node[kind] for kind in ("tuple", "list", "dict") if kind in node), [])


def _has_tensor(node: Node) -> bool:
    return "tensor" in node or any(map(_has_tensor, _children(node)))


def _constant(value: Any) -> Node:
    if type(value).__module__ == "numpy" and value.ndim == 0:
        value = value.item()
    is_json = value is None or type(value) in (bool, int, str)
    if is_json or (type(value) is float and math.isfinite(value)):
        return {"value": value}
    return {"text": _ADDRESS.sub("", repr(value))}


def _key(key: Any) -> Any:
    return next(iter(_constant(key).values()))
