"""The pass: try each site of an exported program, and replace those that qualify."""

import copy
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from toolkit.fusion import conditions, mutation, nodes, pattern, swaps
from toolkit.fusion.editing import cast, substitute
from toolkit.fusion.fc_op import FC_ADD_LAYER_NORM
from toolkit.fusion.nodes import arguments, aten_name, value
from toolkit.fusion.pattern import Match, NotFusible

_Replace = Callable[[Node, bool], None]


@dataclass(frozen=True)
class Site:
    """One norm or conv3d. `reason` says why it was left alone; empty if it was fused."""

    name: str
    reason: str
    kind: str = "layer norm"
    """Or "instance norm" or "conv3d"."""

    @property
    def fused(self) -> bool:
        return not self.reason


@dataclass(frozen=True)
class Fusion:
    """The model after the pass, called like the original, and what happened at each site."""

    module: GraphModule
    sites: tuple[Site, ...]

    @property
    def count(self) -> int:
        """How many sites were fused."""
        return sum(site.fused for site in self.sites)

    @property
    def reason(self) -> str:
        """Why the other sites were not, with the first site that each reason applies to."""
        if not self.sites:
            return "the graph has no layer norm, instance norm or conv3d"
        names: dict[str, list[str]] = {}
        for site in self.sites:
            if not site.fused:
                names.setdefault(site.reason, []).append(site.name)
        return "; ".join(
            f"{first}{f' and {len(rest)} more' if rest else ''}: {reason}"
            for reason, (first, *rest) in names.items()
        )

    @property
    def ops(self) -> list[str]:
        """The tensor ops of `module` in order, such as `"aten.linear"`."""
        return list(_ops(self.module))


def fuse(program: ExportedProgram) -> Fusion:
    """Replace each fc -> add -> layer norm, instance norm and conv3d that qualifies by one op.

    `program` itself is not changed.

    fusion = fuse(torch.export.export(model.eval(), (x,)))
    y = fusion.module(x)
    """
    if not isinstance(program, ExportedProgram):
        raise ValueError(
            f"program must be the result of torch.export.export, got {type(program).__name__}"
        )
    module = program.module()
    return Fusion(module, tuple(_fuse_graph(module, in_autocast=False)))


def _fuse_graph(module: GraphModule, in_autocast: bool) -> list[Site]:
    sites = []
    for node in list(module.graph.nodes):
        for kind, (matches, replace) in _KINDS.items():
            if matches(node):
                sites.append(_fuse_site(node, kind, replace, in_autocast))
                break
        for name, region in nodes.regions(node).items():
            # The module shares its subgraphs with the program that it came from.
            private = GraphModule(region, copy.deepcopy(region.graph))
            setattr(module, name, private)
            autocast = node.target is torch.ops.higher_order.wrap_with_autocast
            sites += _fuse_graph(private, bool(node.args[2]) if autocast else in_autocast)
    module.recompile()
    return sites


def _fuse_site(node: Node, kind: str, replace: _Replace, in_autocast: bool) -> Site:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    name = paths[-1] if paths and paths[-1] else node.name
    try:
        replace(node, in_autocast)
    except NotFusible as error:
        return Site(name, str(error), kind)
    return Site(name, "", kind)


def _is_layer_norm(node: Node) -> bool:
    return aten_name(node) in ("layer_norm", "native_layer_norm")


def _fuse_layer_norm(norm: Node, in_autocast: bool) -> None:
    errors = []
    for match in pattern.candidates(norm):
        try:
            conditions.check(match, in_autocast)
            return _replace(match)
        except NotFusible as error:
            errors.append(error)
    raise errors[0]


_KINDS = {
    "layer norm": (_is_layer_norm, _fuse_layer_norm),
    "instance norm": (swaps.is_instance_norm, swaps.swap_instance_norm),
    "conv3d": (swaps.is_conv3d, swaps.swap_conv3d),
}


def _replace(match: Match) -> None:
    fc, norm, graph = match.fc, match.norm, match.norm.graph
    given = arguments(norm)
    absorbed = set(match.chain)
    x, scale, shift = (
        _before_reshape(node, reader, absorbed)
        for node, reader in ((fc.x, fc.chain[-1]), (given["weight"], norm), (given["bias"], norm))
    )
    if reason := mutation.why_unsafe(absorbed, match.add, match.addend, norm):
        raise NotFusible(reason)

    with graph.inserting_before(norm):
        # Make the casts of autocast and type promotion explicit.
        fc_dtype = value(fc.chain[-1]).dtype
        operands = [node and cast(node, fc_dtype) for node in (x, fc.weight, fc.bias)]
        addend = cast(match.addend, value(norm).dtype)
        args = (*operands, addend, scale, shift, given["eps"], fc.relu, fc.transposed)
        if match.stats is None:
            y = graph.call_function(FC_ADD_LAYER_NORM.default, args)
        else:
            y = _call_with_stats(args, norm, match.stats)
            absorbed |= {match.stats, *match.stats.users}
    substitute(norm, y, absorbed)


def _call_with_stats(args: tuple[Any, ...], norm: Node, var_mean: Node) -> Node:
    """Emit the `stats` overload, hand its statistics to `var_mean`'s readers, and return y."""
    y, graph = value(norm), norm.graph
    results = graph.call_function(
        FC_ADD_LAYER_NORM.stats, (*args, y.dim() - pattern.norm_rank(norm))
    )
    row = var_mean.meta["val"][0].to(y.dtype)
    results.meta["val"] = (y, row, row)
    for old in var_mean.users:
        new = graph.call_function(operator.getitem, (results, 1 if old.args[1] else 2))
        new.meta["val"] = row
        # CUDA's autocast widens the norm of a 16-bit sum, but not its var_mean.
        old.replace_all_uses_with(cast(new, value(old).dtype))
    return graph.call_function(operator.getitem, (results, 0))


def _before_reshape(node: Node | None, reader: Node, absorbed: set[Node]) -> Node | None:
    """The op flattens its operands itself, so a reshape that only it needs can go too."""
    if node is None or not nodes.is_reshape(node) or list(node.users) != [reader]:
        return node
    if reader.args.count(node) > 1:
        return node
    absorbed.add(node)
    return nodes.source(node)


def _ops(module: GraphModule) -> Iterator[str]:
    for node in module.graph.nodes:
        for region in nodes.regions(node).values():
            yield from _ops(region)
        schema = nodes.schema_of(node)
        if schema and schema.returns and not nodes.is_size(node):
            yield schema.name.replace("::", ".")
