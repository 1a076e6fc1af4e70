"""Inspect one node of an exported graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

ADDS = ("add", "add_")
RELUS = ("relu", "relu_")
RESHAPES = ("view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze")
_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
_CASTS = ("to", "_to_copy", "type_as")
_COPIES = ("alias", "clone", "contiguous", "detach")


def aten_name(node: Any) -> str:
    """Return `"add"` for any overload of `aten.add`, or `""` if the node is not an ATen call."""
    schema = schema_of(node)
    namespace, _, name = schema.name.partition("::") if schema else ("", "", "")
    return name if namespace == "aten" else ""


def schema_of(node: Any) -> Any:
    return getattr(node.target, "_schema", None) if isinstance(node, Node) else None


def arguments(node: Node) -> dict[str, Any]:
    """Return an op's arguments by name, defaults included."""
    declared = schema_of(node).arguments
    given = {argument.name: arg for argument, arg in zip(declared, node.args, strict=False)}
    return {argument.name: argument.default_value for argument in declared} | given | node.kwargs


def value(node: Node) -> Tensor:
    """Return the fake tensor in which export recorded the shape, dtype and device."""
    return node.meta["val"]


def source(node: Node) -> Any:
    """Return the node's first argument."""
    return node.args[0]


def regions(node: Node) -> dict[str, GraphModule]:
    """Return the subgraphs that `node` runs, such as an autocast block or a branch, by name."""
    names = [str(arg.target) for arg in node.all_input_nodes if arg.op == "get_attr"]
    found = {name: getattr(node.graph.owning_module, name, None) for name in names}
    return {name: region for name, region in found.items() if isinstance(region, GraphModule)}


def same_shape(a: Sequence[int], b: Sequence[int]) -> bool:
    """Whether the shapes are equal for every value of the symbolic sizes. This adds no guard."""
    return len(a) == len(b) and all(
        statically_known_true(i == j) for i, j in zip(a, b, strict=True)
    )


def is_reshape(node: Node) -> bool:
    # `view` has an overload that reinterprets the bits as another dtype.
    return aten_name(node) in RESHAPES and value(node).dtype == value(source(node)).dtype


def is_identity(node: Node) -> bool:
    """Whether the result equals the first argument: eval-mode dropout, a no-op cast, a copy."""
    name = aten_name(node)
    if name.removesuffix("_") in _DROPOUTS:
        return not arguments(node)["train"] or arguments(node)["p"] == 0
    if name not in (*_CASTS, *_COPIES, *RESHAPES):
        return False
    before, after = value(source(node)), value(node)
    same_kind = (before.dtype, before.device) == (after.dtype, after.device)
    return same_kind and same_shape(before.shape, after.shape)


def is_assertion(node: Node) -> bool:
    """Whether this is export's check of a dtype before a cast, which reads no data."""
    return aten_name(node) == "_assert_tensor_metadata"


def is_size(node: Node) -> bool:
    return isinstance(node.meta.get("val"), (int, bool, torch.SymInt, torch.SymBool))


def describe(node: Any) -> str:
    """Say where a value comes from, to explain why a site is not fused."""
    if not isinstance(node, Node):
        return f"the number {node}"
    name = aten_name(node)
    if node.op in ("placeholder", "get_attr"):
        return f"the {'input' if node.op == 'placeholder' else 'weight'} {node.target}"
    if node.op == "output":
        return "the graph's output"
    if name.removesuffix("_") in _DROPOUTS and not is_identity(node):
        return "dropout in training mode (call eval() on the model)"
    if name in _CASTS and value(node).dtype != value(source(node)).dtype:
        return f"a cast from {value(source(node)).dtype} to {value(node).dtype}"
    return f"aten.{name}" if name else node.name
