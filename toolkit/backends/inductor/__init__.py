"""`torch.compile` with Inductor. Only this package uses Dynamo's and Inductor's internals."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

import torch

from toolkit.backends.contract import (
    Backend,
    Compiled,
    Probe,
    Program,
    Recompiles,
    Traits,
    Unsupported,
    compile_something_small,
)
from toolkit.backends.cuda_graphs import graph_problem
from toolkit.backends.inductor.ahead import compile_ahead
from toolkit.backends.inductor.function import CUDA_GRAPHS, CompiledModule
from toolkit.backends.toolchain import cpp_problem, triton_problem
from toolkit.base.errors import UsageError, unknown
from toolkit.base.precisions import Precision
from toolkit.precision.quantised import SIMULATED, QuantisationScheme

_Mode = Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]
_MODES = get_args(_Mode)


@dataclass(frozen=True)
class Inductor(Backend):
    name = "inductor"
    differentiable = True

    mode: _Mode = "default"
    fullgraph: bool = False
    cuda_graphs: bool = False
    """Use Inductor's own CUDA graphs in any mode, and copy the results out of them."""
    freezing: bool = False
    """Compile the weights in as constants, to fold and pack them. It has no gradients."""
    aot: bool = False
    """Compile the whole graph ahead of time, frozen, to a library that can be saved."""

    def __post_init__(self) -> None:
        if self.mode not in _MODES:
            raise unknown("inductor mode", self.mode, _MODES)
        if self.cuda_graphs and self.mode.endswith("no-cudagraphs"):
            raise UsageError(f"cuda_graphs=true contradicts {self.mode}: use mode=max-autotune.")
        if self.aot and (self.cuda_graphs or self.mode == "reduce-overhead"):
            raise UsageError("aot=true records no CUDA graphs: leave out one of the two.")

    @property
    def can_bundle(self) -> bool:
        return self.aot

    @property
    def live_weights(self) -> bool:
        from torch._inductor import config

        return not (self.freezing or self.aot or config.freezing)

    def traits(self, device: torch.device) -> Traits:
        from torch._inductor import config, list_mode_options

        if self.aot:
            return Traits(fresh_results=True)
        graphs = list_mode_options(self.mode).get(CUDA_GRAPHS, config.triton.cudagraphs)
        live = self.live_weights
        return Traits(live, follows_python=live, fresh_results=device.type != "cuda" or not graphs)

    def probe(self, device: torch.device) -> Probe:
        version = f"torch {torch.__version__}"
        if self.cuda_graphs and (problem := graph_problem(device)):
            return Probe(version, problem)
        if device.type != "cuda":
            return Probe(version, cpp_problem())
        from torch.utils._triton import has_triton

        too_old = "" if has_triton() else "Triton does not support this GPU: use another backend."
        return Probe(version, triton_problem() or too_old)

    def warm_up(self, device: torch.device) -> None:
        compile_something_small(Inductor(), device)  # Autotuning would only make it slower.

    def quantisation(self, precision: Precision, device: torch.device) -> QuantisationScheme:
        return SIMULATED

    def variants(self, precision: Precision, device: torch.device) -> Sequence[Backend]:
        if precision.quantised:
            return []
        found = [replace(self, aot=True), replace(self, freezing=True)]
        if device.type == "cuda":
            found.append(replace(self, freezing=True, cuda_graphs=True))
            found.append(replace(self, aot=True, mode="max-autotune-no-cudagraphs"))
        return found

    def compile(self, program: Program) -> Compiled:
        if self.cuda_graphs and (problem := graph_problem(program.device)):
            raise Unsupported(problem)
        if (self.freezing or self.aot) and program.needs_grad:
            raise Unsupported(
                "Frozen weights are constants, which have no gradients: use the forward mode, or "
                f"leave out {'aot' if self.aot else 'freezing'}."
            )
        if self.aot:
            return compile_ahead(program, self.mode)
        function = CompiledModule(
            program, self.mode, self.fullgraph, self.cuda_graphs, self.freezing
        )
        run = function.run_and_copy if self.cuda_graphs else function.run
        recompiles = Recompiles(function.compile_count, torch._dynamo.config.recompile_limit)
        return Compiled(run, function.inspect, lambda shapes: True, recompiles=recompiles)
