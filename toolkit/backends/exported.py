"""A program as one `torch.export` graph over flat tensors, for backends that need a whole graph."""

import contextlib
import io
import logging
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.export import Dim, ExportedProgram

from toolkit.backends.contract import Program, Unsupported
from toolkit.backends.saved import conditions
from toolkit.base.errors import UsageError, is_disk_full, summarise
from toolkit.model import trees
from toolkit.model.fingerprint import fingerprint
from toolkit.model.shapes import Shape, ShapeRange
from toolkit.model.state import CapturedState

FlatFunction = Callable[[list[Tensor]], Sequence[Tensor]]
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class NotCaptured(Unsupported):
    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}: remove that construct, or use inductor.")
        self.cause = cause


class _FlatModule(nn.Module):
    def __init__(self, model: nn.Module, spec: trees.Spec, found: list[trees.Spec]) -> None:
        super().__init__()
        self.model = model
        self.training = False  # The ONNX exporter warns about this wrapper's own flag.
        # These are functions, because export restores and inspects a module's data attributes.
        self.arguments = lambda tensors: trees.unflatten(spec, tensors)
        self.report = lambda result_spec: found.append(result_spec)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        args, kwargs = self.arguments(tensors)
        results, spec = trees.flatten(self.model(*args, **kwargs))
        self.report(spec)
        return tuple(results)


@dataclass(frozen=True)
class Exported:
    graph: ExportedProgram
    """Takes the input tensors in order and returns a tuple of the output tensors."""
    ranges: tuple[ShapeRange, ...]
    """The shapes that each input may take; one shape where it is static."""
    result_spec: trees.Spec
    program: Program
    _cache_keys: list[str] = field(default_factory=list)
    """The digests given out. `covers` has yet to learn what their cached conversions assume."""
    _assumed: list[Any] = field(default_factory=list)

    def structured(self, function: FlatFunction) -> Callable[..., Any]:
        """Make a function of flat tensors take and return what the module does."""
        spec, checked = self.result_spec, set()

        def run(*args: Any, **kwargs: Any) -> Any:
            tensors = trees.flatten((args, kwargs) if kwargs else args)[0]
            shapes = tuple([tensor.shape for tensor in tensors])
            if shapes not in checked:  # ONNX Runtime does not enforce declared ranges.
                self._require_in_range(shapes)
                checked.add(shapes)
            return trees.unflatten(spec, function(tensors))

        return run

    def input_nodes(self) -> list[torch.fx.Node]:
        names = self.graph.graph_signature.user_inputs
        return [n for n in self.graph.graph.find_nodes(op="placeholder") if n.name in names]

    def output_nodes(self) -> list[torch.fx.Node]:
        names = self.graph.graph_signature.user_outputs
        nodes = {node.name: node for node in self.graph.graph.nodes}
        return [nodes[str(name)] for name in names]

    def nodes(self) -> list[torch.fx.Node]:
        """All nodes in the order in which they run, with those of branches and autocast blocks."""
        return list(_nested_nodes(self.graph.graph_module))

    def digest(self, *more: Any) -> str:
        """Return the key under which to cache a conversion of the graph."""
        self._cache_keys.append(self.content_hash(*more))
        return self._cache_keys[-1]

    def content_hash(self, *more: Any) -> str:
        """Hash the graph, its weights and `more`. The user's names do not affect the hash."""
        stored = self.graph.state_dict | self.graph.constants
        specs = self.graph.graph_signature.input_specs
        weights = [stored.get(spec.target) for spec in specs if spec.target]
        types = [str(node.meta["val"].dtype) for node in self.input_nodes()]
        graphs = [_canonical_text(graph) for graph in _graphs(self.graph)]
        content = graphs, weights, types, repr(self.ranges), str(torch.__version__), more
        return fingerprint(content)[:32]

    def covers(self, shapes: Sequence[Shape]) -> bool:
        """Whether the graph, and its ONNX form, compute what the module does at these shapes."""
        traced = [node.meta["val"].shape for node in self.input_nodes()]
        if [len(shape) for shape in traced] != [len(shape) for shape in shapes]:
            return False
        pairs = list(zip(chain(*traced), chain(*shapes), strict=True))
        symbolic = [(s.node, size) for s, size in pairs if isinstance(s, torch.SymInt)]
        if not symbolic:
            return all(expected == size for expected, size in pairs)
        environment = symbolic[0][0].shape_env
        facts = self.size_assumptions()
        values = {node.expr: size for node, size in symbolic if node.expr.is_Symbol}

        def at(size: Any) -> Any:
            return _evaluate(size.node.expr, values) if isinstance(size, _SYMBOLIC) else size

        if any(at(expected) != size for expected, size in pairs):
            return False
        if any(_evaluate(environment.replace(fact), values) is False for fact in facts):
            return False
        if any(_rounds_up_in_onnx(node, at) for node in self.nodes()):
            return False
        bounds = environment.var_to_range
        if all(bounds[s].lower <= size <= bounds[s].upper for s, size in values.items()):
            return True
        # Tracing takes every dynamic size to be 2 or more, and records no branch that 1 would take.
        return set(values.values()) == {1} and self._traces_alike(shapes, at)

    def size_conditions(self) -> list[Any]:
        """What `covers` asks of sizes above 1 within the ranges, as a bundle keeps it."""
        axes = [
            (conditions.size(place, axis), node.meta["val"].shape[axis])
            for place, node in enumerate(self.input_nodes())
            for axis in self.ranges[place].axes
        ]
        found = [conditions.equal(at, size) for at, size in axes if isinstance(size, int)]
        symbolic = [(at, size.node) for at, size in axes if isinstance(size, torch.SymInt)]
        if not symbolic:
            return found
        environment = symbolic[0][1].shape_env
        divisions = [node for node in self.nodes() if node.target is operator.floordiv]
        facts = [*self.size_assumptions(), *map(_divides_as_onnx_does, divisions)]
        sizes = {node.expr: at for at, node in reversed(symbolic) if node.expr.is_Symbol}
        for symbol in sizes:
            bounds = environment.var_to_range[symbol]
            facts += [symbol >= bounds.lower] if bounds.lower > 2 else []
            facts += [symbol <= bounds.upper] if bounds.upper.is_Integer else []
        known = [f for f in map(environment.replace, facts) if f.free_symbols <= sizes.keys()]
        try:
            ties = ((at, conditions.encode(node.expr, sizes)) for at, node in symbolic)
            found += [conditions.equal(at, size) for at, size in ties if at != size]
            found += [conditions.encode(fact, sizes) for fact in dict.fromkeys(known)]
        except KeyError:  # No shape is known to be safe.
            return [False]
        return [condition for condition in found if condition is not True]

    def assume(self, facts: list[Any]) -> None:
        """Take in the `size_assumptions` that a compiler made, perhaps in another process."""
        self._assumed.extend(facts)

    def size_assumptions(self) -> list[Any]:
        """Return what tracing, the conversion to ONNX and compilers assumed about sizes."""
        sizes = chain(*(node.meta["val"].shape for node in self.input_nodes()))
        if not (symbolic := [size for size in sizes if isinstance(size, torch.SymInt)]):
            return []
        environment = symbolic[0].node.shape_env
        if self._cache_keys:
            # Adaptive pooling, say, is rewritten for one size. The conversion notes that in the
            # environment, but a file from the disk cache was converted in another process.
            no_onnx_form = contextlib.suppress(ImportError, torch.onnx.OnnxExporterError)
            with no_onnx_form, quietly():
                torch.onnx.export(self.graph, dynamo=True, optimize=False, verbose=False)
            self._cache_keys.clear()
        asserted = chain(*environment.deferred_runtime_asserts.values())
        return [fact.expr for fact in chain(environment.guards, asserted)] + self._assumed

    def _traces_alike(self, shapes: Sequence[Shape], at: Callable[[Any], Any]) -> bool:
        """Whether tracing at exactly these shapes gives the same ops on tensors of equal shapes."""
        fixed = tuple(ShapeRange(shape, shape, shape) for shape in shapes)
        try:
            other = export(replace(self.program, ranges=fixed))
        except Unsupported:
            return False
        mine, theirs = (
            ([_canonical_text(g, at) for g in _graphs(e.graph)], [*e.graph.constants.values()])
            for e in (self, other)
        )
        return other.result_spec == self.result_spec and fingerprint(mine) == fingerprint(theirs)

    def _require_in_range(self, shapes: Sequence[Shape]) -> None:
        if len(shapes) != len(self.ranges):
            raise UsageError(
                f"Pass {len(self.ranges)} tensors as when compiled, not {len(shapes)}."
            )
        for index, (span, shape) in enumerate(zip(self.ranges, shapes, strict=True)):
            span.require(f"Input {index}", shape)


def export(program: Program) -> Exported:
    tensors, spec = program.tracing_inputs()
    if any(tensor.numel() == 0 for tensor in tensors):
        raise Unsupported("An input is empty, which a whole-graph backend cannot take.")
    given = program.ranges or (None,) * len(tensors)
    ranges = tuple(r or ShapeRange(*[t.shape] * 3) for r, t in zip(given, tensors, strict=True))
    axes = tuple(dict.fromkeys(span.axes, Dim.AUTO) for span in ranges)
    found: list[trees.Spec] = []
    try:
        with quietly(), torch.no_grad():
            graph = torch.export.export(
                _FlatModule(program.module, spec, found),
                tuple(tensors),
                dynamic_shapes=(axes,) if any(axes) else None,
                strict=False,
            )
    except Exception as error:
        if is_disk_full(error):
            raise
        raise NotCaptured(
            f"torch.export cannot capture the model as one graph ({summarise(error)})"
        ) from error
    for value in trees.constants(found[-1]):
        _require_constant(value)
    return Exported(graph, ranges, found[-1], program)


def _require_constant(value: Any) -> None:
    """Every call returns this very object, so it must hold nothing that tracing computed."""
    held = [node.value for node in CapturedState(value).nodes]
    if any(isinstance(item, _SYMBOLIC) for item in held):
        raise Unsupported("The model returns a computed Python number: return it as a tensor.")
    if isinstance(value, Iterator) or any(isinstance(item, FakeTensor) for item in held):
        raise Unsupported(
            f"The model returns values in a {type(value).__name__}, which a graph cannot fill: "
            "return them in a tuple, list, dict or dataclass."
        )


def _graphs(program: ExportedProgram) -> list[torch.fx.Graph]:
    return [m.graph for m in program.graph_module.modules() if isinstance(m, torch.fx.GraphModule)]


def _nested_nodes(module: torch.fx.GraphModule) -> Iterator[torch.fx.Node]:
    for node in module.graph.nodes:
        inner = getattr(module, node.target, None) if node.op == "get_attr" else None
        if isinstance(inner, torch.fx.GraphModule):
            yield from _nested_nodes(inner)
        yield node


def _canonical_text(graph: torch.fx.Graph, at: Callable[[Any], Any] | None = None) -> str:
    """Write the graph as text without names. With `at`, numbers replace its arithmetic on sizes."""
    names: dict[torch.fx.Node, Any] = {}
    lines: list[str] = []
    for node in graph.nodes:
        value = node.meta.get("val")
        if at and isinstance(value, _SYMBOLIC) and at(value) is not None:
            names[node] = at(value)
        elif not (at and node.target is torch.ops.aten._assert_scalar.default):
            names[node] = "node", len(lines)
            arguments = torch.fx.map_arg((node.args, node.kwargs), names.__getitem__)
            target = "" if node.op == "placeholder" else node.target
            shape = [*map(at, value.shape)] if at and isinstance(value, Tensor) else ""
            lines.append(f"{node.op} {target} {arguments}{shape}")
    return "\n".join(lines)


def _evaluate(expression: Any, values: dict[Any, int]) -> bool | int | float | None:
    """Evaluate a symbolic expression, or return None if it depends on a tensor's contents."""
    try:
        result = expression.subs(values)
    except ZeroDivisionError:
        return False
    if result.free_symbols:
        return None
    if result.is_Boolean:
        return bool(result)
    return int(result) if result.is_Integer else float(result)


def _rounds_up_in_onnx(node: torch.fx.Node, at: Callable[[Any], Any]) -> bool:
    """`//` on sizes becomes a division that truncates, so `-(-n // s)` comes out one too small."""
    if node.target is not operator.floordiv:
        return False
    sizes: list[Any] = [at(a.meta["val"]) if isinstance(a, torch.fx.Node) else a for a in node.args]
    top, bottom = sizes
    return None not in (top, bottom) and top * bottom < 0 and top % bottom != 0


def _divides_as_onnx_does(node: torch.fx.Node) -> Any:
    """The condition under which `_rounds_up_in_onnx` is false."""
    import sympy

    values = [a.meta["val"] if isinstance(a, torch.fx.Node) else a for a in node.args]
    top, bottom = (v.node.expr if isinstance(v, _SYMBOLIC) else sympy.sympify(v) for v in values)
    return sympy.Or(top * bottom >= 0, sympy.Eq(sympy.Mod(top, bottom), 0))


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hold back exporters' progress notes and the partial graphs that they print on failure."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logger.setLevel(level)
