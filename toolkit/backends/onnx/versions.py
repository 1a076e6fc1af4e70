"""The fp16 and int8 versions of a user's ONNX file, made by ONNX Runtime's converters."""

import contextlib
import importlib
import io
import logging
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from toolkit.backends.cache import cached
from toolkit.backends.contract import Unsupported
from toolkit.backends.exported import quietly
from toolkit.backends.saved.onnxruntime import import_onnxruntime
from toolkit.base.errors import UsageError, is_disk_full, summarise
from toolkit.base.precisions import Precision
from toolkit.cases.sources import own_digest
from toolkit.model.fingerprint import short_hash
from toolkit.model.onnx_graph import QUANTISERS, OnnxGraph, is_large, modernised, save
from toolkit.precision.quantised import QuantisationScheme

_LAYERS = ["Conv", "Gemm", "MatMul"]
_FILE = "model.onnx"

Feeds = Callable[[], Iterable[dict[str, Any]]]
"""Reads the calibration batches, as arrays by input name."""


@dataclass(frozen=True)
class Version:
    graph: OnnxGraph
    converter: str = ""
    seconds: float = 0.0
    cache_hit: bool = False


def in_float16(graph: OnnxGraph) -> Version:
    def convert(path: Path) -> None:
        from onnxscript import ir

        converter = importlib.import_module("onnxruntime.transformers.float16")
        model, half = modernised(graph.read()), np.finfo(np.float16)
        model = converter.convert_float_to_float16(
            model,
            float(half.smallest_subnormal),
            float(half.max),
            disable_shape_infer=is_large(model),
        )
        ordered = ir.from_proto(model)
        ordered.graph.sort()  # The converter appends its casts after the nodes that read them.
        save(ir.to_proto(ordered), path)

    return _version(graph, "convert_float_to_float16", convert)


def in_int8(
    graph: OnnxGraph, precision: Precision, scheme: QuantisationScheme, feeds: Feeds, key: str
) -> Version:
    """`key` stands for the content of `feeds`."""

    def convert(path: Path) -> None:
        tools = importlib.import_module("onnxruntime.quantization")
        model = modernised(graph.read())
        if not (layers := _name_layers(model)):
            raise Unsupported(
                "The graph has no MatMul, Gemm or Conv with constant weights, so there is nothing "
                "to quantise: use another precision."
            )
        options = {
            "per_channel": True,
            "reduce_range": scheme.weight_bits < 8,
            "weight_type": tools.QuantType.QInt8,
            "use_external_data_format": is_large(model),
        }
        # The converters write files beside the one that they read.
        with tempfile.TemporaryDirectory() as folder:
            save(model, source := Path(folder) / _FILE)
            if not precision.calibrator:
                tools.quantize_dynamic(source, path, ["Conv", "MatMul"], **options)
                return
            unsigned = _is_unsigned(scheme)
            tools.quantize_static(
                source,
                path,
                _Reader(iter(feeds())),
                op_types_to_quantize=_LAYERS,
                nodes_to_quantize=layers,
                activation_type=tools.QuantType.QUInt8 if unsigned else tools.QuantType.QInt8,
                extra_options={
                    "ActivationSymmetric": not unsigned,
                    "QuantizeBias": scheme.outputs == "all",
                    "OpTypesToExcludeOutputQuantization": _LAYERS[scheme.outputs == "all" :],
                },
                **options,
            )

    if precision.calibrator:
        return _version(graph, "quantize_static", convert, repr(scheme), key)
    return _version(graph, "quantize_dynamic", convert, scheme.weight_bits)


def exposed(quantised: OnnxGraph) -> OnnxGraph:
    """The same graph, which also returns each quantised activation and each zero point it finds."""

    def convert(path: Path) -> None:
        from onnx import TensorProto, helper

        model = quantised.read()
        types = {tensor.name: tensor.data_type for tensor in model.graph.initializer}
        for node in model.graph.node:
            if node.op_type in QUANTISERS and node.input[0] not in types:
                kind = types[node.input[2]] if node.input[2:] else TensorProto.UINT8
                ports = (helper.make_tensor_value_info(n, kind, None) for n in node.output[::2])
                model.graph.output.extend(ports)
        save(model, path)

    folder = cached(
        f"onnx-{short_hash(quantised.digest, 'exposed')}", lambda f: convert(f / _FILE)
    ).folder
    return OnnxGraph(folder / _FILE)


def describe_int8(precision: Precision, scheme: QuantisationScheme) -> str:
    unsigned = _is_unsigned(scheme) or not precision.calibrator
    parts = [f"{'uint8' if unsigned else 'int8'} activations per tensor"]
    parts.append(f"int{scheme.weight_bits} weights per channel")
    if not precision.calibrator:
        parts[-1] += " (per tensor in convolutions)"
    elif scheme.outputs == "all":
        parts.append("convolutions' outputs too")
    return ", ".join([*parts, "fp32 between layers"])


def _is_unsigned(scheme: QuantisationScheme) -> bool:
    return bool(scheme.zero_points)


def _name_layers(model: Any) -> list[str]:
    """Name the nodes that have weights. A product of two activations stays in float32."""
    stored = {tensor.name for tensor in model.graph.initializer}
    layers = [n for n in model.graph.node if n.op_type in _LAYERS and n.input[1] in stored]
    for index, node in enumerate(layers):
        node.name = f"{node.name}/layer{index}"
    return [node.name for node in layers]


@dataclass
class _Reader:
    feeds: Iterator[dict[str, Any]]

    def get_next(self) -> dict[str, Any] | None:
        return next(self.feeds, None)


def _version(graph: OnnxGraph, tool: str, convert: Callable[[Path], None], *more: Any) -> Version:
    try:
        key = short_hash(graph.digest, tool, import_onnxruntime().__version__, own_digest(), *more)
        with _silently():
            entry = cached(f"onnx-{key}", lambda folder: convert(folder / _FILE))
    except Exception as error:
        if isinstance(error, Unsupported | UsageError | MemoryError) or is_disk_full(error):
            raise
        raise Unsupported(
            f"ONNX Runtime's {tool} cannot convert the graph ({summarise(error)}): use another "
            "precision, or the model that it was exported from."
        ) from error
    return Version(OnnxGraph(entry.folder / _FILE), f"onnxruntime {tool}", entry.seconds, entry.hit)


@contextlib.contextmanager
def _silently() -> Iterator[None]:
    """The converters print advice, and log it through the root logger, which they configure."""
    root, handler = logging.getLogger(), logging.NullHandler()
    root.addHandler(handler)
    try:
        with quietly(), contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        root.removeHandler(handler)
