"""OpenVINO, on the CPU."""

import importlib.util
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from importlib import metadata
from typing import Any, Literal

import torch
from torch import Tensor

from toolkit.backends.contract import (
    Backend,
    Compiled,
    Evidence,
    Probe,
    Program,
    Traits,
    Unsupported,
    compile_something_small,
)
from toolkit.backends.cpu import exact_weight_bits, has_bf16
from toolkit.backends.onnx.export import EXPORTER, OPSET, OnnxModel, to_onnx
from toolkit.backends.onnx.signature import as_real, input_name, output_name
from toolkit.backends.partition import PartitioningBackend
from toolkit.backends.refusal import OpRefused
from toolkit.backends.saved.openvino import compile_file, import_openvino
from toolkit.base.errors import unknown
from toolkit.base.precisions import PRECISIONS, Precision
from toolkit.model import trees
from toolkit.precision.quantised import QuantisationScheme

_HINTS = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}
_PRODUCTS = ("Convolution", "Deconvolution", "FullyConnected", "MatMul")
_IDLE = ("Input", "Output", "Const", "Reshape", "Reorder", "Convert")
# NumPy has neither of these types, so their bits are passed.
_BITS = {"bf16": torch.bfloat16, "f8e4m3": torch.float8_e4m3fn}
_REFUSAL = re.compile(r"\b\w.*(?:conversion rule|Conversion is failed|upported|n't support).*")
_OP_TYPE = re.compile(r"\b([A-Z]\w+)-\d+\b")  # With its version, as in Det-22.
_BETWEEN = ("fp32", "bf16")


@dataclass(frozen=True)
class OpenVINO(PartitioningBackend):
    name = "openvino"
    reads_onnx = True

    between: Literal["fp32", "bf16"] = "fp32"
    """What a quantised model computes in between its layers."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.between not in _BETWEEN:
            raise unknown("type between layers", self.between, _BETWEEN)

    @property
    def can_bundle(self) -> bool:
        return not self.partial

    def traits(self, device: torch.device) -> Traits:
        return Traits(fresh_results=True)

    def probe(self, device: torch.device) -> Probe:
        for package in ("openvino", "onnx", "onnxscript"):
            if importlib.util.find_spec(package) is None:
                return Probe(problem=f"{package} is not installed: pip install {package}.")
        version = f"openvino {metadata.version('openvino')}"
        return Probe(version, "" if device.type == "cpu" else "OpenVINO needs device='cpu'.")

    def warm_up(self, device: torch.device) -> None:
        import onnxscript.function_libs.torch_lib.ops  # noqa: F401  A cached warm-up skips this.

        compile_something_small(self, device)

    def quantisation(self, precision: Precision, device: torch.device) -> QuantisationScheme:
        # Without VNNI, some convolutions halve and round the weights that meet signed activations.
        # A transposed one does not, and with a zero point it would run in float32.
        signed = (bits := exact_weight_bits()) == 8
        return QuantisationScheme(
            unsigned=True,
            zero_points=("linear",) if signed else ("linear", "convolution"),
            weight_bits=bits,
            outputs="inner" if precision.quantised == "int8" else "none",
            between=PRECISIONS[self.between],
        )

    def variants(self, precision: Precision, device: torch.device) -> Sequence[Backend]:
        if precision.quantised == "fp8":
            return []
        narrow = [replace(self, between="bf16")] if precision.quantised and has_bf16() else []
        return [self, *narrow]

    def compile_whole(self, program: Program) -> Compiled:
        if program.precision.storage == "float64":
            raise Unsupported("OpenVINO would compute float64 in float32: use fp32.")
        model = to_onnx(program, OPSET)
        start = time.perf_counter()
        compiled = _load(model, settings := self.settings(program.precision))
        seconds = model.seconds + time.perf_counter() - start
        runner = _Runner(compiled)
        return Compiled(
            model.structured(runner.run),
            lambda rerun: _inspect(compiled, model, program.precision, seconds),
            model.exported.covers,
            runner.bind,
            save=model.saver("openvino", settings),
        )

    def settings(self, precision: Precision) -> dict[str, Any]:
        compute = PRECISIONS[self.between].compute if precision.quantised else precision.compute
        return {
            # Without a hint, float32 runs as bfloat16 wherever the processor has that.
            "INFERENCE_PRECISION_HINT": "dynamic" if precision.autocast else _HINTS[compute],
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,  # Or it may quantise activations by itself.
            "PERFORMANCE_HINT": "LATENCY",
            "NUM_STREAMS": 1,
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "ENABLE_HYPER_THREADING": True,  # Or it could take fewer threads than the baseline has.
            "ENABLE_CPU_PINNING": False,  # It would pin the caller's thread too.
        }


def _load(model: OnnxModel, settings: dict[str, Any]) -> Any:
    try:
        return compile_file(model.path, settings)
    except RuntimeError as error:
        if not (refusals := _REFUSAL.findall(str(error))):
            raise
        reason, text = refusals[-1][:300].rstrip("."), str(error)
        kinds = set(_OP_TYPE.findall(" ".join(refusals)))

        def objection(node: Any) -> str:
            is_named = node.op_type in kinds or re.search(rf"\b{re.escape(node.name)}\b", text)
            return f"OpenVINO refuses its {node.op_type}." if node.name and is_named else ""

        raise OpRefused(
            f"OpenVINO refuses the graph ({reason})",
            "replace that op, or use another backend",
            lambda: model.culprits(objection),
        ) from error


class _Runner:
    def __init__(self, compiled: Any) -> None:
        self._ov, self._request = import_openvino(), compiled.create_infer_request()
        self._inputs = {name: port for port in compiled.inputs for name in port.names}
        outputs = {name: port for port in compiled.outputs for name in port.names}
        self._outputs = [outputs[output_name(index)] for index in range(len(compiled.outputs))]
        self._shapes: list[torch.Size] | None = None
        self._staged: list[tuple[int, Tensor]] = []
        self._lock = threading.Lock()  # A request serves one call at a time.

    def run(self, tensors: list[Tensor]) -> list[Tensor]:
        """Copy the inputs, because OpenVINO may write to memory that it is lent."""
        with self._lock:
            if (shapes := [tensor.shape for tensor in tensors]) != self._shapes:
                self._shapes = None  # Should staging fail, the request holds neither.
                self._staged, self._shapes = self._stage(tensors), shapes
            for index, own in self._staged:
                own.copy_(tensors[index].detach())
            self._request.infer(share_outputs=True)
            return [_as_torch(self._request.get_tensor(port)).clone() for port in self._outputs]

    def bind(self, *args: Any, **kwargs: Any) -> Callable[[], object]:
        tensors = [*map(as_real, trees.flatten((args, kwargs))[0])]
        feed = {port: own for _, port, own in self._buffers(tensors)}

        def call() -> object:
            self._shapes = None  # The request now reads other buffers than `run`'s.
            return self._request.infer(feed)

        return call

    def _stage(self, tensors: list[Tensor]) -> list[tuple[int, Tensor]]:
        staged = []
        for index, port, own in self._buffers(tensors):
            self._request.set_tensor(port, own)
            staged.append((index, _as_torch(own)))
        return staged

    def _buffers(self, tensors: list[Tensor]) -> Iterator[tuple[int, Any, Any]]:
        for index, tensor in enumerate(tensors):
            if port := self._inputs.get(input_name(index)):  # An unused one may be dropped.
                own = self._ov.Tensor(port.element_type, list(tensor.shape))
                _as_torch(own).copy_(tensor.detach())
                yield index, port, own


def _as_torch(tensor: Any) -> Tensor:
    """A view of an OpenVINO tensor's memory."""
    values, kind = torch.from_numpy(tensor.data), tensor.element_type.get_type_name()
    return values.view(_BITS[kind]) if kind in _BITS else values


def _inspect(compiled: Any, model: OnnxModel, precision: Precision, seconds: float) -> Evidence:
    """The hint is only a wish. The runtime model says what each node computes in."""
    facts = (op.get_rt_info() for op in compiled.get_runtime_model().get_ordered_ops())
    nodes = [(f["layerType"].astype(str), f["runtimePrecision"].astype(str)) for f in facts]
    products = [dtype for kind, dtype in nodes if kind in _PRODUCTS]
    computed = products or [dtype for kind, dtype in nodes if kind not in _IDLE]
    widened = precision.is_16_bit and computed and _HINTS[precision.compute] not in computed
    return Evidence(
        kernels=Counter(f"{kind}[{dtype}]" for kind, dtype in nodes if kind not in _IDLE[:4]),
        emulated=f"OpenVINO computed in float32 rather than {precision.compute}."
        if widened
        else "",
        quantised_layers=sum(dtype in ("u8", "i8") for dtype in products),
        compile_s=seconds,
        cache_hit=model.cache_hit,
        artifact=model.path,
        exporter=EXPORTER,
        opset=OPSET,
    )
