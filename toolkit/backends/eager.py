"""Plain PyTorch, with no compiler."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from toolkit.backends.contract import Backend, Compiled, Evidence, Probe, Program, Traits
from toolkit.backends.cuda_graphs import graph_problem, graphed
from toolkit.base.precisions import Precision
from toolkit.model.tracing import Trace
from toolkit.precision.quantised import SIMULATED, QuantisationScheme


@dataclass(frozen=True)
class Eager(Backend):
    name = "eager"
    differentiable = True

    cuda_graphs: bool = False

    @property
    def live_weights(self) -> bool:
        return not self.cuda_graphs  # A graph keeps the addresses that it was recorded with.

    @property
    def runs_eagerly(self) -> bool:
        return type(self) is Eager  # A subclass may compile.

    @property
    def is_baseline(self) -> bool:
        return self.runs_eagerly and not self.options

    def traits(self, device: torch.device) -> Traits:
        return Traits(self.live_weights, follows_python=self.live_weights, fresh_results=True)

    def probe(self, device: torch.device) -> Probe:
        return Probe(
            f"torch {torch.__version__}", graph_problem(device) if self.cuda_graphs else ""
        )

    def quantisation(self, precision: Precision, device: torch.device) -> QuantisationScheme:
        return SIMULATED

    def variants(self, precision: Precision, device: torch.device) -> Sequence[Backend]:
        graphs = [replace(self, cuda_graphs=True)] if device.type == "cuda" else []
        return [] if precision.quantised else [self, *graphs]

    def compile(self, program: Program) -> Compiled:
        compiled = Compiled(program.module, _inspect, covers=lambda shapes: True)
        return graphed(compiled, program) if self.cuda_graphs else compiled


def _inspect(rerun: Callable[[], object]) -> Evidence:
    with Trace() as trace:
        rerun()
    return Evidence(kernels=trace.kernels, compiles=0, compile_s=0.0)
