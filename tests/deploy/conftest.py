from dataclasses import dataclass, field

import pytest
import torch

from toolkit.backends import Backend, Compiled
from toolkit.backends.exported import export


@dataclass(frozen=True)
class Frozen(Backend):
    """Like ONNX Runtime in all that can go stale: one graph, with copies of the weights."""

    name = "frozen"
    programs: list = field(default_factory=list, compare=False)

    def compile(self, program):
        self.programs.append(program)
        exported = export(program)
        graph = exported.graph.module()
        for module in graph.modules():
            for held in (module._parameters, module._buffers, vars(module)):
                held.update({k: v.clone() for k, v in held.items() if torch.is_tensor(v)})
        run = exported.structured(lambda tensors: graph(*[t.clone() for t in tensors]))
        return Compiled(run, covers=exported.covers)


@pytest.fixture
def frozen():
    return Frozen()


@pytest.fixture
def backend(request, frozen):
    """For `parametrize("backend", [...], indirect=True)`: a name, or "frozen"."""
    return frozen if request.param == "frozen" else request.param
