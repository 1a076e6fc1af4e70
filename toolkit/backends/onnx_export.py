"""From an exported graph to an ONNX file, shared by ONNX Runtime and TensorRT."""

import time
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from toolkit.backends.cache import cached
from toolkit.backends.contract import Program, Unsupported
from toolkit.backends.exported import Exported, export, quietly
from toolkit.errors import summarise

EXPORTER = "torch.onnx.export(dynamo=True)"
OPSET = 22  # The first in which Conv and InstanceNormalization take bfloat16.
# The exporter mixes float32 into these beside 16-bit values: a norm's weights under autocast, and
# the epsilon of its saved statistics.
_MIXING = ("InstanceNormalization", "LayerNormalization", "GroupNormalization", "Add")
_FILE = "model.onnx"


@dataclass(frozen=True)
class OnnxModel:
    exported: Exported
    path: Path
    key: str
    seconds: float
    """The time of the first, uncached export."""
    cache_hit: bool


def input_name(index: int) -> str:
    return f"input_{index}"


def output_name(index: int) -> str:
    return f"output_{index}"


def to_onnx(program: Program, opset: int) -> OnnxModel:
    start = time.perf_counter()
    exported = export(program)
    tracing_s = time.perf_counter() - start
    key = exported.digest(opset, program.device.type, version("onnx"), version("onnxscript"))
    entry = cached(
        f"onnx-{key}", lambda folder: _convert(exported, opset, folder / _FILE), spent=tracing_s
    )
    return OnnxModel(exported, entry.folder / _FILE, key, entry.seconds, entry.hit)


def _convert(exported: Exported, opset: int, path: Path) -> None:
    try:
        with quietly():
            onnx = torch.onnx.export(
                exported.graph, dynamo=True, opset_version=opset, verbose=False
            )
    except torch.onnx.OnnxExporterError as error:
        cause: BaseException = error
        while cause.__cause__ and type(cause).__name__ != "DispatchError":
            cause = cause.__cause__  # The outer errors say only at which step it failed.
        raise Unsupported(
            f"The model has no ONNX form ({summarise(cause)}): replace that op, or use inductor."
        ) from error
    assert onnx is not None
    if (written := onnx.model.opset_imports[""]) != opset:
        raise Unsupported(f"The exporter cannot write opset {opset}: use opset={written}.")
    _widen_mixed_types(onnx.model.graph)
    _name_ports(onnx.model.graph)
    onnx.save(path)


def _widen_mixed_types(graph: Any) -> None:
    """ONNX wants one type for all of a node's operands. Widen them, as torch does inside."""
    from onnxscript import ir

    for node in [node for node in graph if node.op_type in _MIXING]:
        types = {value.dtype for value in node.inputs if value is not None} - {None}
        if len(types) < 2 or ir.DataType.FLOAT not in types:
            continue
        for index, value in enumerate(node.inputs):
            if value is not None and value.dtype != ir.DataType.FLOAT:
                widen = ir.node("Cast", [value], {"to": int(ir.DataType.FLOAT)})
                graph.insert_before(node, widen)
                node.replace_input_with(index, widen.outputs[0])
        result = node.outputs[0]
        if result.dtype in (None, ir.DataType.FLOAT):
            continue
        readers = list(result.uses())
        narrow = ir.node("Cast", [result], {"to": int(result.dtype)})
        graph.insert_after(node, narrow)
        narrow.outputs[0].type, narrow.outputs[0].shape = result.type, result.shape
        result.type = ir.TensorType(ir.DataType.FLOAT)
        for reader, index in readers:
            reader.replace_input_with(index, narrow.outputs[0])
        for index, output in enumerate(graph.outputs):
            if output is result:
                graph.outputs[index] = narrow.outputs[0]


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
