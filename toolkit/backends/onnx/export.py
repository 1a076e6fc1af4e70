"""Convert a program to a cached ONNX file."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import fx

import toolkit
from toolkit.backends.cache import cached
from toolkit.backends.contract import Program, Unsupported
from toolkit.backends.exported import Exported, FlatFunction, export, quietly
from toolkit.backends.onnx.files import FileForm, from_file
from toolkit.backends.onnx.origins import load_graph, number_ops, op_in_error, ops_behind
from toolkit.backends.onnx.quantised import translations
from toolkit.backends.onnx.repairs import (
    narrow_folded_weights,
    widen_mixed_types,
    zero_fully_masked_rows,
)
from toolkit.backends.onnx.signature import Signature, input_name, output_name
from toolkit.backends.refusal import Culprits, OpRefused
from toolkit.backends.saved import Ports, Save, Saved, onnx_file
from toolkit.backends.saving import saved_as
from toolkit.base.errors import is_disk_full, summarise
from toolkit.model.onnx_graph import OnnxGraph

EXPORTER = "torch.onnx.export(dynamo=True)"
OPSET = 22  # The first opset in which Conv and InstanceNormalization take bfloat16.
_FILE = "model.onnx"

Rewrite = Callable[[Any], None]


@dataclass(frozen=True)
class OnnxModel:
    exported: Exported | FileForm
    signature: Signature | FileForm
    path: Path
    key: str
    seconds: float
    """The time of the first, uncached export."""
    cache_hit: bool
    ops: list[fx.Node]
    """The exported graph's nodes, before any repair. A user's file has none."""

    def culprits(self, objection: Callable[[Any], str]) -> Culprits:
        """Return the op behind each ONNX node for which `objection` gives a reason."""
        return ops_behind(load_graph(self.path), self.ops, objection) if self.ops else {}

    def structured(self, function: FlatFunction) -> Callable[..., Any]:
        """Make a function that runs the ONNX graph take and return what the module does."""
        return self.exported.structured(self.signature.wrap(function))

    def saver(self, runtime: str, settings: dict[str, Any]) -> Save:
        """How to write the graph into a bundle, for a runtime that loads it with these settings."""

        def save(stem: Path, ports: Ports) -> Saved:
            inputs = {input_name(index): port for index, port in enumerate(ports.inputs)}
            outputs = {output_name(index): port for index, port in enumerate(ports.outputs)}
            file = stem.with_suffix(".onnx")
            onnx_file.write(self.path, file, inputs, outputs, self.signature.reshaped())
            takes = [*map(onnx_file.carried, ports.inputs)]
            return saved_as(runtime, file, settings, takes, self.exported)

        return save


def to_onnx(program: Program, opset: int, rewrite: Rewrite | None = None) -> OnnxModel:
    """`rewrite` changes the graph for one runtime, before it is saved."""
    if isinstance(program.module, OnnxGraph):
        form, copy, key = from_file(program.module, program, _FILE)
        return OnnxModel(form, form, copy.folder / _FILE, key, 0.0, copy.hit, [])
    start = time.perf_counter()
    exported = export(program)
    tracing_s = time.perf_counter() - start
    signature, ops = Signature(exported), exported.nodes()
    writers = toolkit.__version__, version("onnx"), version("onnxscript")
    key = exported.digest(opset, program.device.type, writers, *[rewrite] * bool(rewrite))

    def build(folder: Path) -> None:
        _convert(exported, opset, rewrite, folder / _FILE)

    entry = cached(f"onnx-{key}", build, spent=tracing_s)
    return OnnxModel(exported, signature, entry.folder / _FILE, key, entry.seconds, entry.hit, ops)


def _convert(exported: Exported, opset: int, rewrite: Rewrite | None, path: Path) -> None:
    number_ops(ops := exported.nodes())
    zero_fully_masked_rows(exported.graph)
    try:
        with quietly():
            onnx = torch.onnx.export(
                exported.graph,
                dynamo=True,
                opset_version=opset,
                custom_translation_table=translations(),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        if is_disk_full(error):
            raise
        cause: BaseException = error
        while cause.__cause__ and type(cause).__name__ != "DispatchError":
            cause = cause.__cause__  # The outer errors say only at which step it failed.
        op, reason = op_in_error(error, ops), summarise(cause)
        detail = "" if type(cause).__name__ == "DispatchError" else f" ({reason})"
        raise OpRefused(
            f"The model has no ONNX form ({reason})",
            "replace that op, or use inductor",
            lambda: {op: f"It has no ONNX form{detail}."} if op else {},
        ) from error
    assert onnx is not None
    if (written := onnx.model.opset_imports[""]) != opset:
        raise Unsupported(f"The exporter cannot write opset {opset}: use opset={written}.")
    widen_mixed_types(onnx.model.graph)
    narrow_folded_weights(onnx.model.graph)
    if rewrite:
        rewrite(onnx.model.graph)
    _name_ports(onnx.model.graph)
    onnx.save(path)


def _name_ports(graph: Any) -> None:
    """Number the inputs and outputs. An output that repeats a value gets a node of its own."""
    from onnxscript import ir

    for index, value in enumerate(graph.inputs):
        value.name = input_name(index)
    for index, value in enumerate(graph.outputs):
        if value.producer() is None or any(value is other for other in graph.outputs[:index]):
            copy = ir.node("Identity", [value])
            graph.append(copy)
            copy.outputs[0].type, copy.outputs[0].shape = value.type, value.shape
            graph.outputs[index] = copy.outputs[0]
        graph.outputs[index].name = output_name(index)
