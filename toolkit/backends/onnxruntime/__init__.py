"""ONNX Runtime, on its CPU or CUDA provider."""

import re
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from toolkit.backends.contract import (
    Backend,
    Compiled,
    Evidence,
    Probe,
    Program,
    Traits,
    compile_something_small,
)
from toolkit.backends.cpu import exact_weight_bits
from toolkit.backends.onnx.export import EXPORTER, OPSET, OnnxModel, to_onnx
from toolkit.backends.onnx.origins import load_graph
from toolkit.backends.onnx.quantised import use_integer_convolutions
from toolkit.backends.onnx.signature import ELEMENT_TYPES
from toolkit.backends.onnxruntime.calls import BoundCalls, NumpyCalls
from toolkit.backends.onnxruntime.installation import examine
from toolkit.backends.onnxruntime.nodes import RECORD_PLACES, kernel_check, work_on_cpu
from toolkit.backends.partition import PartitioningBackend
from toolkit.backends.refusal import Culprits, OpRefused
from toolkit.backends.saved.onnxruntime import open_session
from toolkit.base.errors import require_count, summarise, unknown
from toolkit.base.precisions import Precision
from toolkit.model import trees
from toolkit.precision.quantised import SIMULATED, QuantisationScheme

LEVELS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}
_CUDA_OPSET = 21
# Where the CPU provider says "not implemented", the CUDA provider fails to place its copies.
_UNPLACED = re.compile(r"Provider type for (\w+) node with name '.*' is not set")
_NO_KERNEL = re.compile(f"Type Error|{_UNPLACED.pattern}")
# ONNX Runtime gives this name to a value that it widens for lack of a float16 kernel.
_WIDENED = "InsertedPrecisionFreeCast"
_HARMFUL_PASSES = {
    # A Gemm has no integer kernel. On a CPU, the fused norm takes four times as long as its parts.
    "int8": {"MatMulAddFusion", "SkipLayerNormFusion"},
    "fp8": {"MatMulAddFusion", "ReluQuantRewrite", "ClipQuantRewrite"},  # These two drop the op.
}
_INTEGER_LAYERS = re.compile("QLinear(Conv|MatMul)|QGemm|(MatMul|Conv)Integer.*")


@dataclass(frozen=True)
class OnnxRuntime(PartitioningBackend):
    name = "onnxruntime"
    reads_onnx = True

    optimize: Literal["none", "basic", "extended", "all"] = "all"
    opset: int = OPSET

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("opset", self.opset, least=18)
        if self.optimize not in LEVELS:
            raise unknown("optimize level", self.optimize, LEVELS)

    @property
    def can_bundle(self) -> bool:
        return not self.partial

    def traits(self, device: torch.device) -> Traits:
        return Traits(fresh_results=True)

    def probe(self, device: torch.device) -> Probe:
        return examine(device)

    def warm_up(self, device: torch.device) -> None:
        import onnxscript.function_libs.torch_lib.ops  # noqa: F401  A cached warm-up skips this.

        compile_something_small(self, device)

    def quantisation(self, precision: Precision, device: torch.device) -> QuantisationScheme:
        if precision.quantised != "int8" or device.type != "cpu":
            return SIMULATED
        both: Any = "linear", "convolution"
        return QuantisationScheme(True, both, exact_weight_bits(), "all", transposed=False)

    def variants(self, precision: Precision, device: torch.device) -> Sequence[Backend]:
        is_widened = precision.is_16_bit and device.type == "cpu"
        return [] if is_widened else super().variants(precision, device)

    def compile_whole(self, program: Program) -> Compiled:
        scales_each_call = program.precision.quantised and not program.precision.calibrator
        on_cpu = program.device.type == "cpu"
        rewrite = use_integer_convolutions if scales_each_call and on_cpu else None
        model = to_onnx(program, self._opset(program), rewrite)
        for dtype in model.signature.dtypes:
            if dtype.to_real() not in ELEMENT_TYPES:
                raise OpRefused(
                    f"ONNX Runtime cannot take or return a {dtype} tensor",
                    "cast it inside the model, or use inductor",
                )
        if not on_cpu:
            torch.cuda.empty_cache()  # ONNX Runtime cannot use what torch keeps in reserve.
        start = time.perf_counter()
        session = self._load(model, program)
        seconds = model.seconds + time.perf_counter() - start
        moved = self._moved_to_cpu(session, model) if _is_on_gpu(program) else {}
        ports = [*session.get_inputs(), *session.get_outputs()]
        in_numpy = on_cpu and not any(re.search("bfloat16|float8", p.type) for p in ports)
        calls = (
            NumpyCalls(session)
            if in_numpy
            else BoundCalls(session, program.device, model.signature.sized_by_data)
        )
        return Compiled(
            model.structured(calls.run),
            lambda rerun: self._inspect(model, program, seconds, Counter(moved.values())),
            model.exported.covers,
            calls.bind,
            save=model.saver(
                "onnxruntime",
                self._settings(program) | {"sized_by_data": model.signature.sized_by_data},
            ),
        )

    def opset_on(self, device: torch.device, bfloat16: bool) -> int:
        """Opset 22 adds little but bfloat16, and the CUDA provider lacks many of its ops."""
        lowers = self.opset == OPSET and device.type == "cuda" and not bfloat16
        return _CUDA_OPSET if lowers else self.opset

    def _opset(self, program: Program) -> int:
        return self.opset_on(program.device, _has_bfloat16(program))

    def _load(self, model: OnnxModel, program: Program) -> Any:
        try:
            return self._session(model.path, program)
        except Exception as error:
            if not _is_refusal(error):
                raise
            reason = summarise(error).replace(str(model.path), "the graph").split(" : ", 3)[-1]
            reason = re.sub(r" node with name '.*?'| in node \(.*?\)", "", reason)
            if unplaced := _UNPLACED.search(str(error)):
                reason = f"No provider has a kernel for {unplaced[1]}"
            raise OpRefused(
                f"ONNX Runtime cannot run this in {program.precision.name} on "
                f"{program.device.type} ({reason})",
                "try another precision",
                lambda: self._without_kernels(model, program),
            ) from error

    def _without_kernels(self, model: OnnxModel, program: Program) -> Culprits:
        def is_refused(alone: bytes) -> bool:
            try:
                self._session(alone, program)
            except Exception as error:
                return _is_refusal(error)
            return False

        return model.culprits(kernel_check(load_graph(model.path), is_refused))

    def _moved_to_cpu(self, session: Any, model: OnnxModel) -> dict[str, str]:
        moved = work_on_cpu(session, load_graph(model.path).graph)
        if moved and self.partial:  # PyTorch can run them on the GPU.
            reason = "ONNX Runtime would run {} on the CPU"
            raise OpRefused(
                reason.format(", ".join(sorted(set(moved.values())))),
                "use another backend",
                lambda: model.culprits(
                    lambda node: f"{reason.format(node.op_type)}." if node.name in moved else ""
                ),
            )
        return moved

    def _settings(self, program: Program) -> dict[str, Any]:
        return {
            "level": LEVELS[self.optimize],
            "disabled_passes": sorted(_HARMFUL_PASSES.get(program.precision.quantised, ())),
            "threads": torch.get_num_threads(),
            "gpu": (program.device.index or 0) if program.device.type == "cuda" else None,
            "tf32": program.precision.tf32,
        }

    def _session(self, model: Path | bytes, program: Program, optimised: Path | None = None) -> Any:
        entries = {RECORD_PLACES: "1"} if _is_on_gpu(program) else {}
        if optimised:
            entries["session.optimized_model_external_initializers_file_name"] = "weights.bin"
        return open_session(model, self._settings(program), entries, optimised)

    def _inspect(
        self, model: OnnxModel, program: Program, seconds: float, moved: Counter[str]
    ) -> Evidence:
        with tempfile.TemporaryDirectory() as folder:
            optimised = Path(folder) / "optimised.onnx"
            try:
                self._session(model.path, program, optimised)
            except Exception:
                # ONNX Runtime does not say why a write failed. On a full disk, this one does.
                optimised.with_name("probe").write_bytes(bytes(2**20))
                raise
            nodes = list(load_graph(optimised).graph.node)
        widened = {
            node.op_type: None
            for node in nodes
            if node.op_type != "Cast" and any(_WIDENED in v for v in (*node.input, *node.output))
        }
        names = ", ".join(list(widened)[:6])
        return Evidence(
            kernels=Counter(node.op_type for node in nodes),
            emulated=f"ONNX Runtime inserted casts and ran {names} in float32." if widened else "",
            fallback=moved,
            fallback_route="on the CPU",
            quantised_layers=sum(bool(_INTEGER_LAYERS.fullmatch(n.op_type)) for n in nodes),
            compile_s=seconds,
            cache_hit=model.cache_hit,
            artifact=model.path,
            exporter=EXPORTER,
            opset=self._opset(program),
            own_allocator=True,
        )


def _is_on_gpu(program: Program) -> bool:
    return program.device.type == "cuda"


def _is_refusal(error: Exception) -> bool:
    refused = type(error).__name__ in ("NotImplemented", "InvalidGraph")
    return refused or bool(_NO_KERNEL.search(str(error)))


def _has_bfloat16(program: Program) -> bool:
    module, inputs = program.module, trees.flatten((program.args, program.kwargs))[0]
    dtypes = {tensor.dtype for tensor in (*inputs, *module.parameters(), *module.buffers())}
    return torch.bfloat16 in dtypes or program.precision.compute == "bfloat16"
