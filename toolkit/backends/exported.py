"""A program as one `torch.export` graph over flat tensors, for backends that need a whole graph."""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from toolkit import trees
from toolkit.backends.contract import Program, Unsupported
from toolkit.cases.fingerprint import fingerprint
from toolkit.cases.shapes import Shape, ShapeRange
from toolkit.errors import UsageError, summarise

FlatFunction = Callable[[list[Tensor]], Sequence[Tensor]]


class _Flat(nn.Module):
    def __init__(self, model: nn.Module, spec: trees.Spec, found: list[trees.Spec]) -> None:
        super().__init__()
        self.model = model
        self.training = False  # Only this wrapper's flag, which the ONNX exporter warns about.
        # Functions, because export restores and inspects a module's data attributes.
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

    def structured(self, function: FlatFunction) -> Callable[..., Any]:
        """Give a function of flat tensors the module's own arguments and result."""
        spec, checked = self.result_spec, set()

        def run(*args: Any, **kwargs: Any) -> Any:
            tensors = trees.flatten((args, kwargs))[0]
            shapes = tuple([tensor.shape for tensor in tensors])
            if shapes not in checked:  # ONNX Runtime does not enforce declared ranges.
                self._require_in_range(shapes)
                checked.add(shapes)
            return trees.unflatten(spec, function(tensors))

        return run

    def digest(self, *more: Any) -> str:
        """A hash of the graph, its weights and `more`. No name of the user's is part of it."""
        modules = [m for m in self.graph.graph_module.modules() if hasattr(m, "graph")]
        stored = self.graph.state_dict | self.graph.constants
        specs = self.graph.graph_signature.input_specs
        weights = [stored.get(spec.target) for spec in specs if spec.target]
        types = [str(node.meta["val"].dtype) for node in self._inputs()]
        graphs = [_anonymous(module.graph) for module in modules]
        content = graphs, weights, types, repr(self.ranges), str(torch.__version__), more
        return fingerprint(content)[:32]

    def covers(self, shapes: Sequence[Shape]) -> bool:
        """Whether every assumption that tracing made about sizes holds for these shapes."""
        traced = [size for node in self._inputs() for size in node.meta["val"].shape]
        pairs = list(zip(traced, (size for shape in shapes for size in shape), strict=True))
        symbolic = [(s.node, actual) for s, actual in pairs if isinstance(s, torch.SymInt)]
        if any(isinstance(size, int) and size != actual for size, actual in pairs):
            return False
        if not symbolic:
            return True
        environment = symbolic[0][0].shape_env
        values = {node._expr: actual for node, actual in symbolic if node._expr.is_Symbol}
        asserted = environment.deferred_runtime_asserts.values()
        facts = [fact.expr for fact in (*environment.guards, *(a for g in asserted for a in g))]
        bounds = environment.var_to_range
        return (
            all(node.expr.xreplace(values) == actual for node, actual in symbolic)
            and all(bounds[s].lower <= size <= bounds[s].upper for s, size in values.items())
            and all(bool(f.xreplace(values)) for f in facts if f.free_symbols <= values.keys())
        )

    def _inputs(self) -> list[torch.fx.Node]:
        names = self.graph.graph_signature.user_inputs
        return [n for n in self.graph.graph.find_nodes(op="placeholder") if n.name in names]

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
                _Flat(program.module, spec, found),
                tuple(tensors),
                dynamic_shapes=(axes,) if any(axes) else None,
                strict=False,
            )
    except Exception as error:
        raise Unsupported(
            f"torch.export cannot capture the model as one graph ({summarise(error)}): remove "
            "that construct, or use inductor."
        ) from error
    symbolic = (torch.SymInt, torch.SymFloat, torch.SymBool)
    if any(isinstance(value, symbolic) for value in trees.constants(found[-1])):
        raise Unsupported("The model returns a computed Python number: return it as a tensor.")
    return Exported(graph, ranges, found[-1])


def _anonymous(graph: torch.fx.Graph) -> str:
    order = {node: index for index, node in enumerate(graph.nodes)}
    lines = []
    for node in graph.nodes:
        arguments = torch.fx.map_arg((node.args, node.kwargs), lambda n: ("node", order[n]))
        lines.append(f"{node.op} {'' if node.op == 'placeholder' else node.target} {arguments}")
    return "\n".join(lines)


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
