"""The exported graph, with each fc -> add -> layer norm replaced by one op."""

import importlib.util
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.fx import CodeGen, GraphModule

from toolkit.arithmetic import Autocast
from toolkit.backends.contract import Backend, Compiled, Evidence, Probe, Program, Unsupported
from toolkit.backends.exported import export
from toolkit.fusion import Fusion, fuse
from toolkit.precisions import FP32


@dataclass(frozen=True)
class Fused(Backend):
    name = "fused"

    def probe(self, device: torch.device) -> Probe:
        versions = f"torch {torch.__version__}"
        if device.type == "cpu":
            return Probe(versions)
        if device.type != "cuda":
            return Probe(versions, f"The fused op has no {device.type} kernel: use cpu or cuda.")
        if importlib.util.find_spec("triton") is None:
            return Probe(versions, "Triton is missing: pip install triton.")
        return Probe(f"{versions}, triton {importlib.import_module('triton').__version__}")

    def warm_up(self, device: torch.device) -> None:
        module, x = _Residual().to(device).eval(), torch.ones(2, 4, device=device)
        self.compile(Program(module, (x,), {}, FP32, device))

    def compile(self, program: Program) -> Compiled:
        if program.needs_grad:
            raise Unsupported("The fused op has no backward: use eager or inductor for gradients.")
        exported = export(program)
        fusion = _with_own_names(fuse(exported.graph), program)
        if not fusion.count:
            raise Unsupported(f"There is no fc -> add -> layer norm to fuse ({fusion.reason}).")
        forward = _flat_forward(fusion.module, static=not any(program.ranges))
        _build_kernels(forward, program)
        evidence = Evidence(kernels=Counter(fusion.ops), note=_note(fusion))
        return Compiled(
            exported.structured(lambda tensors: forward(*tensors)),
            lambda rerun: evidence,
            exported.covers,
        )


class _Residual(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fc, self.norm = nn.Linear(4, 4), nn.LayerNorm(4)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.norm(self.fc(x) + x)


def _with_own_names(fusion: Fusion, program: Program) -> Fusion:
    """Name the sites as the user's module does, without the wrappers for export and autocast."""
    wrappers = "model.model." if isinstance(program.module, Autocast) else "model."
    sites = (replace(site, name=site.name.removeprefix(wrappers)) for site in fusion.sites)
    return replace(fusion, sites=tuple(sites))


def _flat_forward(module: GraphModule, static: bool) -> Callable[..., Any]:
    """The bare graph. Export's pytree handling and hooks would cost more than a small op does."""
    if static:  # `structured` then admits only the traced shapes, which leaves nothing to guard.
        for guard in module.graph.find_nodes(op="call_module", target="_guards_fn"):
            module.graph.erase_node(guard)
    module.graph.set_codegen(CodeGen())
    module.recompile()
    return module.forward


def _build_kernels(forward: Callable[..., Any], program: Program) -> None:
    """Triton compiles in the first call, so make it here, and undo what it does to buffers."""
    buffers = {buffer: buffer.clone() for buffer in program.module.buffers()}
    with torch.no_grad():
        forward(*program.tracing_inputs()[0])
        for buffer, before in buffers.items():
            if not torch.equal(buffer, before):
                buffer.copy_(before)


def _note(fusion: Fusion) -> str:
    if fusion.count == len(fusion.sites):
        return ""
    return f"Fused {fusion.count} of {len(fusion.sites)} layer norms ({fusion.reason})."
