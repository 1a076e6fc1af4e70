"""Calibrates a model once, and gives each backend the quantised graph that it asks for."""

import functools
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from toolkit.backends.contract import (
    Backend,
    Compiled,
    Evidence,
    Program,
    Unsupported,
    checked_result,
)
from toolkit.backends.exported import Exported
from toolkit.backends.saved import Ports, Save, Saved
from toolkit.base.precisions import Precision
from toolkit.cases.data import ranges_around, shapes_of
from toolkit.cases.frozen import FrozenCase
from toolkit.model import trees
from toolkit.precision.quantised import Plan, QuantisationScheme
from toolkit.quantisation.calibration import Run, add_histograms, measure_ranges
from toolkit.quantisation.graph import FloatGraph
from toolkit.quantisation.rewrite import QuantisedGraph, quantise_graph
from toolkit.quantisation.samples import Samples, choose_samples
from toolkit.quantisation.statistics import Calibration, load_calibration


@dataclass(frozen=True, kw_only=True)
class QuantisedCompiled(Compiled):
    graph: QuantisedGraph
    scheme: QuantisationScheme
    expose: Callable[[], Callable[..., Sequence[Tensor]]]
    """Compiles a second build. It takes flat tensors, and also returns each quantised one."""


class Quantiser:
    def __init__(self, samples: Samples | None, plan: Plan | None = None) -> None:
        """Without `samples`, the ranges are those that `plan` has saved."""
        self.samples, self.kept = samples, frozenset(plan.kept if plan else ())
        self._graphs: dict[Any, FloatGraph] = {}
        self._covering: dict[Any, Program] = {}
        saved = plan.ranges if plan and not samples else b""
        self._calibration = load_calibration(saved) if saved else None

    @classmethod
    def of(cls, frozen: FrozenCase) -> "Quantiser":
        snapshot = frozen.snapshot
        return cls(choose_samples(frozen.calibration, frozen.data, snapshot.inputs), snapshot.plan)

    def graph(self, program: Program) -> FloatGraph:
        """Every program that one quantiser gets must be of the same model."""
        tensors, spec = trees.flatten((program.args, program.kwargs))
        if (key := (spec, program.ranges, shapes_of(tensors))) not in self._graphs:
            self._graphs[key] = FloatGraph(program)
        if not self._graphs[key].layers:
            raise Unsupported(
                "The model has no float32 linear layer or convolution with constant weights, so "
                "there is nothing to quantise: use another precision."
            )
        return self._graphs[key]

    def covering(self, program: Program, tensors: list[Tensor], *others: Program) -> Program:
        """The first of the programs whose graph takes these tensors, or else a static one."""
        if (shapes := shapes_of(tensors)) not in self._covering:
            args, kwargs = trees.unflatten(
                trees.flatten((program.args, program.kwargs))[1], tensors
            )
            fitting = (p for p in (program, *others) if self.graph(p).exported.covers(shapes))
            static = replace(program, args=args, kwargs=kwargs, ranges=())
            self._covering[shapes] = next(fitting, static)
        return self._covering[shapes]

    def calibration(
        self, program: Program, on_batch: Callable[[], None] = lambda: None
    ) -> Calibration:
        precision = program.precision
        if not precision.calibrator:
            return {}
        if self._calibration is None:
            self._calibration = measure_ranges(self._runs(program, on_batch))
        known = self._calibration.values()
        if precision.calibrator != "minmax" and any(one.histogram is None for one in known):
            add_histograms(self._calibration, self._runs(program, on_batch))
        return self._calibration

    def describe(self, precision: Precision) -> str:
        """Say where the activations' ranges come from."""
        if not precision.calibrator or not self.samples:
            return ""
        return f"{precision.calibrator} on {self.samples.description}"

    def quantise(
        self, program: Program, scheme: QuantisationScheme, kept: Collection[str] | None = None
    ) -> QuantisedGraph:
        """The layers of the `kept` modules stay in float32. The default is the plan's."""
        graph, kept = self.graph(program), self.kept if kept is None else kept
        if missing := set(kept) - {layer.name for layer in graph.layers}:
            raise Unsupported(
                f"The repair keeps {min(missing)} in fp32, but this call runs no such layer: "
                "repair the model as it is called now."
            )
        layers = [layer for layer in graph.layers if layer.name not in kept]
        return quantise_graph(graph, program.precision, scheme, self.calibration(program), layers)

    def compile(self, backend: Backend, program: Program) -> QuantisedCompiled:
        scheme = scheme_of(backend, program.precision, program.device)
        if program.needs_grad:
            raise Unsupported(f"{program.precision.name} has no gradients: use the forward mode.")
        graph, exported = self.quantise(program, scheme), self.graph(program).exported
        flat = replace(program, args=_tensors(program.args, program.kwargs), kwargs={})

        def build(exposed: bool) -> Compiled:
            module = _for_backend(graph, exposed)
            return checked_result(backend.compile(replace(flat, module=module)))

        def expose() -> Callable[..., Sequence[Tensor]]:
            second = build(exposed=True).run
            return lambda *tensors: trees.flatten(second(*tensors))[0]  # type: ignore[misc]

        compiled = build(exposed=False)
        run: Any = compiled.run
        native = compiled.bind

        def bind(*args: Any, **kwargs: Any) -> Callable[[], object]:
            tensors = _tensors(args, kwargs)
            return native(*tensors) if native else functools.partial(run, *tensors)

        return QuantisedCompiled(
            run and exported.structured(lambda tensors: trees.flatten(run(*tensors))[0]),
            lambda rerun: _with_layers(compiled.inspect(rerun), graph, backend, program.precision),
            lambda shapes: exported.covers(shapes) and compiled.covers(shapes),
            bind,
            compiled.recompiles,
            compiled.save and functools.partial(_save, compiled.save, exported),
            graph=graph,
            scheme=scheme,
            expose=expose,
        )

    def _runs(self, program: Program, on_batch: Callable[[], None]) -> Iterator[Run]:
        if self.samples is None:
            raise Unsupported("That calibrator needs the batches again: pass calibration=.")
        given = _tensors(program.args, program.kwargs)
        wider = replace(program, ranges=ranges_around(given, self.samples.shapes))
        for batch in self.samples.read():
            on_batch()
            tensors = [new.to(old, copy=True) for new, old in zip(batch, given, strict=True)]
            yield self.graph(self.covering(program, tensors, wider)), tensors


def scheme_of(backend: Backend, precision: Precision, device: torch.device) -> QuantisationScheme:
    if (scheme := backend.quantisation(precision, device)) is None:
        raise Unsupported(
            f"{backend.name} declares no scheme for {precision.name}: use another backend or "
            "precision."
        )
    return scheme


def _save(save: Save, exported: Exported, stem: Path, ports: Ports) -> Saved:
    """The backend never saw what tracing the float model assumed about sizes."""
    saved = save(stem, ports)
    more = [one for one in exported.size_conditions() if one not in saved.conditions]
    return replace(saved, conditions=[*saved.conditions, *more])


def _tensors(args: Any, kwargs: Any) -> tuple[Tensor, ...]:
    return tuple(trees.flatten((args, kwargs))[0])


def _for_backend(graph: QuantisedGraph, exposed: bool) -> fx.GraphModule:
    """A backend gets tensors of its own, since it may change them."""
    copy, places = fx.Graph(), {}  # type: ignore[var-annotated]
    results = list(copy.graph_copy(graph.module.graph, places))  # type: ignore[arg-type]
    results += [places[point] for point in graph.points] if exposed else []
    copy.output(results[0] if len(results) == 1 else tuple(results))
    names = [str(node.target) for node in copy.find_nodes(op="get_attr")]
    held = {name: operator.attrgetter(name)(graph.module) for name in names}
    own = {name: v.detach().clone() if isinstance(v, Tensor) else v for name, v in held.items()}
    return fx.GraphModule(own, copy).eval()


def _with_layers(
    evidence: Evidence, graph: QuantisedGraph, backend: Backend, precision: Precision
) -> Evidence:
    """Say how many layers really ran quantised."""
    kind, real = precision.quantised, min(evidence.quantised_layers, len(graph.results))
    simulated = len(graph.results) - real
    emulated, note = evidence.emulated, evidence.note
    if simulated and not real:
        emulated = f"{backend.name} only simulates {kind}: it computed in floating point."
    elif simulated:
        note = f"{note} It simulates {simulated} of the {kind} layers in floating point.".strip()
    count = {f"{real} of {len(graph.results) + graph.kept} layers in {kind}": 1}
    return replace(evidence, kernels={**count, **evidence.kernels}, emulated=emulated, note=note)
