"""Recognise fc -> add -> layer norm, walking back from the norm."""

import operator
from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from toolkit.fusion import nodes
from toolkit.fusion.nodes import arguments, aten_name, describe, same_shape, source, value

# The names of x, weight and bias in each op that multiplies matrices.
_PRODUCTS = {
    "linear": ("input", "weight", "bias"),
    "addmm": ("mat1", "mat2", "self"),
    "mm": ("self", "mat2", None),
    "matmul": ("self", "other", None),
}


class NotFusible(Exception):
    """A site cannot be fused. The message says why."""


@dataclass(frozen=True)
class Fc:
    """`relu?(x @ weight + bias)`; `chain` is its nodes, the result first and the product last."""

    x: Node
    weight: Node
    bias: Node | None
    transposed: bool
    relu: bool
    chain: tuple[Node, ...]

    @property
    def width(self) -> int:
        return value(self.weight).shape[0 if self.transposed else 1]


@dataclass(frozen=True)
class Match:
    """One site. `chain` is every node whose result the fused op would no longer produce."""

    fc: Fc
    addend: Node
    add: Node
    norm: Node
    stats: Node | None
    chain: tuple[Node, ...]


def candidates(norm: Node) -> list[Match]:
    """List the ways to read `norm`'s input as fc + addend. There are two if both are an fc."""
    if aten_name(norm) != "layer_norm":
        raise NotFusible("the graph is decomposed; fuse it before run_decompositions()")
    add, between = _skip(source(norm), reshapes=False)
    if aten_name(add) not in nodes.ADDS:
        raise NotFusible(f"its input is {describe(add)}, not an add")
    left, right = _operands(add)
    if not isinstance(right, Node) or nodes.is_size(right):
        raise NotFusible("the addend is a number, not a tensor of the fc result's shape")
    if arguments(add).get("alpha", 1) != 1:
        raise NotFusible("the add scales its second operand by alpha")
    total = (*between, add)
    stats = _statistics(norm, total)
    matches = [
        Match(fc, addend, add, norm, stats, (*total, *fc.chain))
        for operand, addend in ((left, right), (right, left))
        if (fc := _fc(operand))
    ]
    if not matches:
        origins = " and ".join(describe(_skip(operand)[0]) for operand in (left, right))
        raise NotFusible(f"neither operand of the add is an fc result: they are {origins}")
    return matches


def norm_rank(norm: Node) -> int:
    return len(arguments(norm)["normalized_shape"])


def _skip(node: Node, reshapes: bool = True) -> tuple[Node, tuple[Node, ...]]:
    """Return the first node behind `node` that computes something, and the nodes in between."""
    passed = []
    while nodes.is_identity(node) or (reshapes and nodes.is_reshape(node)):
        passed.append(node)
        node = source(node)
    return node, tuple(passed)


def _operands(add: Node) -> tuple[Node, Node]:
    return arguments(add)["self"], arguments(add)["other"]


def _fc(result: Node) -> Fc | None:
    node, chain = _skip(result)
    relu = aten_name(node) in nodes.RELUS
    if relu:
        behind, passed = _skip(source(node))
        node, chain = behind, (*chain, node, *passed)
    fc = _product_plus_bias(node) if aten_name(node) in nodes.ADDS else _product(node)
    return fc and replace(fc, relu=relu, chain=(*chain, *fc.chain))


def _product(node: Node) -> Fc | None:
    if aten_name(node) not in _PRODUCTS:
        return None
    given = arguments(node)
    x, weight, bias = (given[name] if name else None for name in _PRODUCTS[aten_name(node)])
    assert x and weight
    if value(weight).dim() != 2 or given.get("alpha", 1) != 1 or given.get("beta", 1) != 1:
        return None
    fc = Fc(x, weight, bias, aten_name(node) == "linear", False, (node,))
    return fc if bias is None or _is_row(bias, fc.width) else None


def _product_plus_bias(add: Node) -> Fc | None:
    """Match `x @ w + b` in either order. An in-place add must write to the product."""
    left, right = _operands(add)
    if not isinstance(right, Node) or nodes.is_size(right) or arguments(add)["alpha"] != 1:
        return None
    for operand, bias in ((left, right), (right, left))[: 2 if aten_name(add) == "add" else 1]:
        node, passed = _skip(operand)
        fc = _product(node)
        if fc is None or fc.bias is not None:
            continue
        if _is_row(bias, fc.width) and same_shape(value(operand).shape[-1:], [fc.width]):
            return replace(fc, bias=bias, chain=(add, *passed, *fc.chain))
    return None


def _is_row(node: Node, width: int) -> bool:
    shape = value(node).shape
    return same_shape(shape, [1] * (len(shape) - 1) + [width])


def _statistics(norm: Node, total: tuple[Node, ...]) -> Node | None:
    """Find a later `var_mean` of the sum that asks only for what the norm computes anyway."""
    rank = value(norm).dim()
    for user in (user for node in total for user in node.users):
        if user.target is not torch.ops.aten.var_mean.correction or user < norm:
            continue
        given = arguments(user)
        axes = sorted(axis % rank for axis in given["dim"] or range(rank))
        if (
            axes == list(range(rank - norm_rank(norm), rank))
            and given["correction"] == 0
            and not given["keepdim"]
            and all(reader.target is operator.getitem for reader in user.users)
        ):
            return user
    return None
