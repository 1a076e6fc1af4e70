"""The worker's part of `explain` and `repair` in int8 and fp8, on the backend's scheme."""

import math
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, fx

from toolkit.backends.contract import Backend, Compiled, Unsupported
from toolkit.base.errors import UsageError
from toolkit.base.precisions import Precision
from toolkit.cases.frozen import FrozenCase, InputSet
from toolkit.diagnose.blame import Blame, ranked
from toolkit.diagnose.module_errors import ModuleErrors
from toolkit.diagnose.output_error import ReferenceOutputs
from toolkit.diagnose.search import SearchResult, choose, kept_share
from toolkit.diagnose.selection import Selection, Unit
from toolkit.judge.modes import Forward
from toolkit.judge.prepared import PreparedModel
from toolkit.model import trees
from toolkit.model.names import ROOT, lineage, named_modules
from toolkit.quantisation.graph import Layer
from toolkit.quantisation.quantiser import Quantiser, scheme_of
from toolkit.runner.progress import Progress


def examine_layers(
    frozen: FrozenCase,
    device: torch.device,
    report: Progress,
    precision: Precision,
    backend: Backend,
    label: str,
) -> Blame:
    """Rank the modules by the output's error when only their own layers are quantised."""
    layers = LayerEvaluator(frozen, device, report, precision, backend)
    input_set = next(input_set for input_set in frozen.input_sets if input_set.label == label)
    names = [name for name in layers.by_module if name not in layers.quantiser.kept]
    whole, accumulated = layers.errors(names, input_set)
    modules, causes = {}, {}
    kinds = {name: type(m).__name__ for name, m in named_modules(layers.prepared.model).items()}
    for done, name in enumerate(names):
        report(done, len(names), f"only {name} in {precision.name}")
        causes[name], own = layers.errors([name], input_set)
        calls = len(layers.by_module[name])
        modules[name] = ModuleErrors(kinds[name], calls, own[name], accumulated[name])
    if not modules:
        raise UsageError(f"The model keeps every layer in fp32, so none runs in {precision.name}.")
    return Blame(ranked(modules, causes, [], nonfinite=False), None, whole)


def search_layers(
    frozen: FrozenCase,
    device: torch.device,
    report: Progress,
    precision: Precision,
    budget: float,
    backend: Backend,
) -> SearchResult:
    """Find the least work to keep in float32."""
    layers = LayerEvaluator(frozen, device, report, precision, backend)
    low = choose(layers.work, layers.error, budget)
    share = kept_share(layers.work, low)
    return SearchResult(layers.selection(low), layers.error(low), share, layers.passes)


class LayerEvaluator:
    """Runs the model with some of its layers quantised, beside the float32 one."""

    def __init__(
        self,
        frozen: FrozenCase,
        device: torch.device,
        report: Progress,
        precision: Precision,
        backend: Backend,
        quantiser: Quantiser | None = None,
    ) -> None:
        self.prepared = PreparedModel(frozen, precision, device, shares_weights=True)
        self.quantiser, self._program = quantiser or Quantiser.of(frozen), self.prepared.program()
        self._report, self._known = report, dict[frozenset[str], float]()
        self.by_module: dict[str, list[Layer]] = defaultdict(list)
        self._exact: dict[InputSet, tuple[list[Tensor], dict[str, Tensor]]] = {}
        try:
            self._scheme = scheme_of(backend, precision, device)
            with self.prepared.arithmetic():
                self.quantiser.calibration(self._program, lambda: report(0, 1, "calibrating"))
            for layer in self.quantiser.graph(self._program).layers:
                self.by_module[layer.name].append(layer)
        except Unsupported as error:
            raise UsageError(str(error)) from error
        self.work = {frozenset([n]): sum(map(_work, own)) for n, own in self.by_module.items()}

    @property
    def passes(self) -> int:
        return len(self._known)

    def error(self, low: Collection[Unit]) -> float:
        """The outputs' worst error, at every shape of the case's ranges."""
        if (names := frozenset[str]().union(*low)) not in self._known:
            done, precision = self.passes + 1, self.prepared.precision
            label = f"pass {done}: {len(names)} of {len(self.work)} modules in {precision.name}"
            self._report(done, max(done + 1, 2 * len(self.work)), label)
            input_sets = self.prepared.frozen.input_sets
            self._known[names] = max(self.errors(names, inputs)[0] for inputs in input_sets)
        return self._known[names]

    def selection(self, low: Collection[Unit]) -> Selection:
        kept = [name for name in self.by_module if frozenset([name]) not in low]
        inside = [n for n in self.by_module if n not in kept and set(lineage(n)) & set(kept)]
        return Selection(tuple(kept), tuple(inside)) if low else Selection((ROOT,))

    def routine(self, low: Collection[Unit]) -> Forward:
        """Simulate the model with these units quantised, at any shape of its data."""
        kept, built = self.by_module.keys() - frozenset[str]().union(*low), {}

        def run(*args: Any, **kwargs: Any) -> Any:
            program = self.quantiser.covering(self._program, trees.flatten((args, kwargs))[0])
            if id(program) not in built:
                module = self.quantiser.quantise(program, self._scheme, kept).module
                exported = self.quantiser.graph(program).exported
                built[id(program)] = exported.structured(lambda tensors: list(module(*tensors)))
            return built[id(program)](*args, **kwargs)

        return Forward(self.prepared, Compiled(run))

    def errors(self, low: Collection[str], input_set: InputSet) -> tuple[float, dict[str, float]]:
        """The error of the outputs, and that of the results of each of the `low` modules."""
        tensors = trees.flatten(self.prepared.arguments(input_set))[0]
        program = self.quantiser.covering(self._program, tensors)
        graph = self.quantiser.graph(program)
        if input_set not in self._exact:
            results = {layer.result: graph.keys[layer.node] for layer in graph.layers}
            self._exact[input_set] = self._run(graph.module, input_set, results)
        quantised = self.quantiser.quantise(program, self._scheme, self.by_module.keys() - low)
        keys = {node: graph.keys[layer.node] for layer, node in quantised.results.items()}
        (wanted, exact), (outputs, found) = (
            self._exact[input_set],
            self._run(quantised.module, input_set, keys),
        )
        own: dict[str, float] = defaultdict(float)
        for layer in quantised.results:
            if (key := graph.keys[layer.node]) in found:
                own[layer.name] = max(own[layer.name], _error([exact[key]], [found[key]]))
        return _error(wanted, outputs), own

    def _run(
        self, module: fx.GraphModule, input_set: InputSet, names: dict[fx.Node, str]
    ) -> tuple[list[Tensor], dict[str, Tensor]]:
        interpreter = fx.Interpreter(module, garbage_collect_values=False)
        with torch.no_grad(), self.prepared.arithmetic():
            outputs = interpreter.run(*trees.flatten(self.prepared.arguments(input_set))[0])
        values: dict[fx.Node, Any] = interpreter.env
        return list(outputs), {name: values[n] for n, name in names.items() if n in values}


def _error(wanted: list[Tensor], actual: list[Tensor]) -> float:
    expected, found = ({str(n): t for n, t in enumerate(part)} for part in (wanted, actual))
    return ReferenceOutputs(expected).error(found)


def _work(layer: Layer) -> int:
    """Multiplications, at the shapes that were traced."""
    tensor = (layer.source if layer.is_transposed else layer.node).meta["val"]
    entries = math.prod(size if isinstance(size, int) else size.node.hint for size in tensor.shape)
    return int(entries * (layer.weight if layer.is_transposed else layer.filters)[0].numel())
