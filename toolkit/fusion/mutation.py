"""Find the in-place ops that make it unsafe to delay a read or to drop a write.

The fused op runs where the norm was, so it reads x, the weights and the addend later than the
fc and the add did. And it never writes to the addend, as `addend += fc` did.
"""

from collections.abc import Collection

import torch
from torch.fx import Graph, Node

from toolkit.fusion import nodes
from toolkit.fusion.nodes import arguments, aten_name, describe, schema_of

# A composite op may return its argument although its schema does not say so, as dropout does in
# eval mode. These are the common ones that never do.
_ALLOCATING_COMPOSITES = {
    *("linear", "matmul", "conv1d", "conv2d", "conv3d", "softmax"),
    *("layer_norm", "group_norm", "rms_norm", "scaled_dot_product_attention"),
}
# All inputs and weights count as one allocation, since a caller may pass the same tensor twice.
_OUTSIDE = "outside"

Memory = dict[Node, set[Node | str]]


def why_overwritten(absorbed: Collection[Node], place: Node) -> str:
    """Say why the `absorbed` nodes' operands cannot be read as late as `place`, if they cannot."""
    start = min(absorbed)
    writes = [
        (node, target)
        for node in place.graph.nodes
        if start < node < place and node not in absorbed
        for target in _written(node)
    ]
    if not writes:
        return ""
    memory = _memory(place.graph)
    for reader in absorbed:
        for operand in reader.all_input_nodes:
            for writer, target in writes:
                if reader < writer and operand not in absorbed and memory[operand] & memory[target]:
                    return f"{describe(writer)} may change {describe(operand)}"
    return ""


def why_unsafe(absorbed: Collection[Node], add: Node, addend: Node, norm: Node) -> str:
    """Say why one op at `norm` cannot replace the `absorbed` nodes, if it cannot."""
    if reason := why_overwritten(absorbed, norm):
        return f"{reason} before the norm"
    if addend not in _written(add):
        return ""
    memory = _memory(norm.graph)
    if _OUTSIDE in memory[addend]:
        return "the add writes in place to an input or a weight"
    for alias in memory:
        if alias < add and memory[alias] & memory[addend]:
            for user in alias.users:
                if user > add:
                    return f"the add writes in place to a tensor that {describe(user)} reads later"
    return ""


def _written(node: Node) -> list[Node]:
    """Return the tensors that `node` may change."""
    if node.op != "call_function":
        return []
    schema = schema_of(node)
    if schema is None:
        inside = (inner for region in nodes.regions(node).values() for inner in region.graph.nodes)
        return node.all_input_nodes if any(map(_written, inside)) else []
    written: list[Node] = []
    for argument in schema.arguments:
        declared = argument.alias_info is not None and argument.alias_info.is_write
        # Batch and instance norm update their running statistics without declaring it.
        if declared or argument.name.startswith("running_"):
            torch.fx.map_arg(arguments(node)[argument.name], written.append)
    return written


def _memory(graph: Graph) -> Memory:
    """Map each node to the allocations that its result may live in."""
    memory: Memory = {}
    for node in graph.nodes:
        if nodes.is_size(node):
            memory[node] = set()
        elif node.op in ("placeholder", "get_attr"):
            memory[node] = {_OUTSIDE}
        else:
            shared = [] if _allocates(node) else node.all_input_nodes
            memory[node] = {node}.union(*(memory[operand] for operand in shared))
    return memory


def _allocates(node: Node) -> bool:
    schema = schema_of(node)
    if schema is None or any(result.alias_info for result in schema.returns):
        return False
    if aten_name(node) == "_unsafe_view":
        return False
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    return aten_name(node) in _ALLOCATING_COMPOSITES or not (
        node.target.has_kernel_for_dispatch_key(composite)  # type: ignore[union-attr]
    )
