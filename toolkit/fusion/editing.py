"""Small changes to an exported graph."""

from collections.abc import Iterable

import torch
from torch.fx import Node

from toolkit.fusion import nodes
from toolkit.fusion.nodes import value


def cast(node: Node, dtype: torch.dtype) -> Node:
    if value(node).dtype == dtype:
        return node
    result = node.graph.call_function(torch.ops.aten.to.dtype, (node, dtype))
    result.meta["val"] = value(node).to(dtype)
    return result


def substitute(old: Node, new: Node, absorbed: Iterable[Node] = ()) -> None:
    """Replace `old` with `new`, and erase the nodes that only `old` needed."""
    new.meta = old.meta
    old.replace_all_uses_with(new)
    for node in sorted({old, *absorbed}, reverse=True):
        for user in list(node.users):
            if nodes.is_assertion(user):
                node.graph.erase_node(user)
        node.graph.erase_node(node)
