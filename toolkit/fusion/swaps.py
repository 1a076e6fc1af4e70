"""Replace an instance norm or a conv3d with its fused op, and drop the nodes that it absorbs."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch.fx import Node

from toolkit.fusion import mutation, nodes
from toolkit.fusion.conditions import check_device
from toolkit.fusion.conv3d_op import CONV3D
from toolkit.fusion.editing import cast, substitute
from toolkit.fusion.instance_norm_op import INSTANCE_NORM
from toolkit.fusion.nodes import arguments, aten_name, same_shape, source, value
from toolkit.fusion.pattern import NotFusible
from toolkit.ops.arguments import FLOAT_DTYPES, is_certain

_aten = torch.ops.aten


def is_instance_norm(node: Node) -> bool:
    """This includes a batch norm of one sample, which is how torch returns the statistics."""
    if aten_name(node) not in ("native_batch_norm", "_native_batch_norm_legit"):
        return aten_name(node) == "instance_norm" or _is_lone_element_norm(node)
    given = arguments(node)
    alone = same_shape(value(given["input"]).shape[:1], [1])
    return alone and given["training"] and given.get("running_mean") is None


def _is_lone_element_norm(node: Node) -> bool:
    """Match `x - x`, which `ops.instance_norm` computes for a single spatial element."""
    if aten_name(node) != "sub" or node.kwargs or node.args != (source(node), source(node)):
        return False
    x = value(node)
    return x.dtype in FLOAT_DTYPES and x.dim() >= 2 and all(is_certain(n == 1) for n in x.shape[2:])


def is_conv3d(node: Node) -> bool:
    if aten_name(node) == "convolution":
        return value(arguments(node)["weight"]).dim() == 5
    return aten_name(node) in ("conv3d", "conv_transpose3d")


def swap_instance_norm(norm: Node, in_autocast: bool) -> None:
    given, plain = arguments(norm), "batch_norm" not in aten_name(norm)
    if aten_name(norm) == "sub":  # Every epsilon gives zeros. The scale and bias stay torch's.
        given = {"input": source(norm), "weight": None, "bias": None, "eps": 1.0}
    if given.get("running_mean") is not None or given.get("running_var") is not None:
        verb = "updates" if given["use_input_stats"] else "normalises by"
        raise NotFusible(f"it {verb} running statistics (track_running_stats=True)")
    x, parameters = given["input"], [given["weight"], given["bias"]]
    _check_floats(x, *parameters)
    if any(node and value(node).dim() != 1 for node in parameters):
        raise NotFusible("its scale or bias is not flat")
    y = value(norm) if plain else value(norm)[0]
    strides = [step for n, step in zip(y.shape, y.stride(), strict=True) if not is_certain(n == 1)]
    if any(is_certain(outer < inner) for outer, inner in pairwise(strides)):
        raise NotFusible("its result is not contiguous, which later views may rely on")
    repeats = _repeats([node for node in parameters if node], norm)
    if repeats:
        parameters = [node and source(node) for node in parameters]
    op = INSTANCE_NORM.default if plain else INSTANCE_NORM.stats
    with norm.graph.inserting_before(norm):
        x = cast(x, y.dtype)
        fused = norm.graph.call_function(op, (x, *parameters, given["eps"]))
    substitute(norm, fused, repeats)


def swap_conv3d(conv: Node, in_autocast: bool) -> None:
    given, y, graph = arguments(conv), value(conv), conv.graph
    if aten_name(conv) == "conv_transpose3d" or given.get("transposed"):
        raise NotFusible("it is a transposed convolution")
    x, weight, bias = given["input"], given["weight"], given["bias"]
    _check_floats(x, weight, bias)
    if not in_autocast and any(node and value(node).dtype != y.dtype for node in (x, weight, bias)):
        raise NotFusible(
            "it mixes dtypes outside an autocast block; if autocast was on during the export, "
            "enter it inside forward() instead"
        )
    geometry = [*given["stride"], *given["dilation"], given["groups"], *value(weight).shape[1:]]
    if not all(isinstance(number, int) for number in geometry):
        raise NotFusible("its kernel size, stride, dilation or groups depend on a dynamic size")
    if 0 in value(weight).shape[1:]:
        raise NotFusible("its filters are empty")
    stride, dilation = _per_axis(given["stride"]), _per_axis(given["dilation"])
    padding = _own_padding(given["padding"], value(weight).shape[2:], dilation)
    absorbed: list[Node] = []
    while (wider := _with_pad(x, padding, [*absorbed, conv])) is not None:
        absorbed.append(x)
        x, padding = source(x), wider

    batched = y.dim() == 5
    # Later views were traced against the layout that torch gave the result.
    channels_last = is_certain(y.stride(-4) == 1) and not is_certain(y.shape[-4] == 1)
    with graph.inserting_before(conv):
        x, weight, bias = (node and cast(node, y.dtype) for node in (x, weight, bias))
        if not batched:
            x = _view(_aten.unsqueeze.default, x, value(x).unsqueeze(0))
        options = stride, padding, dilation, given["groups"], channels_last
        fused = graph.call_function(CONV3D.default, (x, weight, bias, *options))
        if not batched:
            fused.meta["val"] = y.unsqueeze(0)
            fused = _view(_aten.squeeze.dim, fused, y)
    substitute(conv, fused, absorbed)


def _check_floats(x: Node, *others: Node | None) -> None:
    check_device(value(x))
    for tensor in (value(node) for node in (x, *others) if node):
        if tensor.dtype not in FLOAT_DTYPES or tensor.layout != torch.strided or tensor.is_nested:
            raise NotFusible(f"it takes dense tensors of real floats, not this {tensor.dtype} one")


def _repeats(parameters: list[Node], norm: Node) -> list[Node]:
    """Return the parameters if they only repeat equally long vectors, as the op does itself."""
    for node in parameters:
        if aten_name(node) != "repeat" or not _can_absorb(node, [norm]):
            return []
    shapes = [value(source(node)).shape for node in parameters]
    return parameters if all(len(s) == 1 and same_shape(s, shapes[0]) for s in shapes) else []


def _per_axis(numbers: Sequence[Any]) -> list[Any]:
    return list(numbers) * (3 // len(numbers))


def _own_padding(padding: Any, kernel: Sequence[int], dilation: list[int]) -> list[Any]:
    """Return the padding before and after each axis, depth first."""
    if padding == "same":
        totals = [step * (size - 1) for size, step in zip(kernel, dilation, strict=True)]
        return [cells for total in totals for cells in (total // 2, total - total // 2)]
    return [cells for cells in _per_axis([0] if padding == "valid" else padding) for _ in range(2)]


def _with_pad(node: Node, padding: list[Any], readers: list[Node]) -> list[Any] | None:
    """Add `node`'s padding to `padding`, if it is a zero pad that the op can absorb."""
    if aten_name(node) not in ("pad", "constant_pad_nd"):
        return None
    given = arguments(node)
    cells = [*given["pad"], 0, 0, 0, 0, 0, 0]
    if given.get("mode", "constant") != "constant" or given["value"] or any(cells[6:]):
        return None
    more = [*cells[4:6], *cells[2:4], *cells[:2]]
    pairs = list(zip(more, padding, strict=True))
    # Padding on top of a crop would show the cropped cells again, and a symbolic pad may crop.
    stacked = [amount for pair in pairs if all(pair) for amount in pair]
    if not all(isinstance(amount, int) and amount > 0 for amount in stacked):
        return None
    return [a + b if a and b else a or b for a, b in pairs] if _can_absorb(node, readers) else None


def _can_absorb(node: Node, readers: list[Node]) -> bool:
    """Whether the last of `readers` can read `node`'s source in its place, and later."""
    users = [user for user in node.users if not nodes.is_assertion(user)]
    if len(users) != 1 or users[0] not in readers or users[0].args.count(node) != 1:
        return False
    return not mutation.why_overwritten([node], readers[-1])


def _view(op: Any, node: Node, result: torch.Tensor) -> Node:
    view = node.graph.call_function(op, (node, 0))
    view.meta["val"] = result
    return view
