"""TensorRT, from either of NVIDIA's builds: `tensorrt` (10 and 11) or `tensorrt-rtx`."""

import importlib
import importlib.util
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from toolkit.backends.cache import cached
from toolkit.backends.contract import (
    Backend,
    Compiled,
    Evidence,
    Probe,
    Program,
    Unsupported,
    compile_something_small,
)
from toolkit.backends.onnx_export import EXPORTER, OPSET, OnnxModel, input_name, to_onnx
from toolkit.backends.tensorrt_engine import Engine, checked, shared_logger
from toolkit.cases.fingerprint import fingerprint
from toolkit.errors import UsageError, require_count

_FILE = "model.engine"
_RTX = "tensorrt_rtx"
_UNITS = {"kib": 2**10, "mib": 2**20, "gib": 2**30, "kb": 10**3, "mb": 10**6, "gb": 10**9}


@dataclass(frozen=True)
class TensorRT(Backend):
    name = "tensorrt"

    workspace: int = 2**30
    """Scratch memory that a layer may use: bytes, or a size such as `512MiB`."""
    engine_dir: str = ""
    """Where engines are saved and looked for, instead of the cache."""
    reload: bool = True
    """Load a saved engine of the same graph, weights and options rather than build it again."""
    opset: int = OPSET

    def __post_init__(self) -> None:
        require_count("opset", self.opset, least=18)
        object.__setattr__(self, "workspace", _bytes(self.workspace))
        object.__setattr__(self, "engine_dir", str(self.engine_dir))
        if Path(self.engine_dir).expanduser().is_file():
            raise UsageError(f"engine_dir must be a folder, and {self.engine_dir} is a file.")

    def probe(self, device: torch.device) -> Probe:
        if not (package := _package(device)):
            return Probe(
                problem="TensorRT is not installed: pip install tensorrt (any recent NVIDIA GPU) "
                "or tensorrt-rtx (RTX GPUs; builds engines without a GPU)."
            )
        try:
            version = f"{package} {importlib.import_module(package).__version__}"
        except (ImportError, OSError) as error:
            return Probe(problem=f"{package} does not load ({error}): install it again.")
        if package != _RTX and not torch.cuda.is_available():
            return Probe(version, "tensorrt needs a GPU even to build: pip install tensorrt-rtx.")
        return Probe(version, builds_only=_why_it_cannot_run(package, device))

    def warm_up(self, device: torch.device) -> None:
        import onnxscript.function_libs.torch_lib.ops  # noqa: F401  A cached warm-up skips this.

        compile_something_small(replace(self, engine_dir=""), device)

    def compile(self, program: Program) -> Compiled:
        if program.precision.storage == "float64":
            raise Unsupported("TensorRT has no float64 type: use fp32.")
        package = _package(program.device)
        trt = importlib.import_module(package)
        model = to_onnx(program, self.opset)
        on_gpu = torch.cuda.is_available()
        gpu = torch.cuda.get_device_name(program.device.index) if on_gpu else None
        tf32 = program.precision.tf32
        key = fingerprint((model.key, package, trt.__version__, gpu, tf32, self.workspace))[:32]
        entry = cached(
            f"tensorrt-{key}",
            lambda folder: self._build(trt, model, tf32, folder / _FILE),
            spent=model.seconds,
            root=Path(self.engine_dir).expanduser().absolute() if self.engine_dir else None,
            rebuild=not self.reload,
        )
        evidence = Evidence(
            compile_s=entry.seconds,
            cache_hit=entry.hit,
            artifact=entry.folder / _FILE,
            exporter=EXPORTER,
            opset=self.opset,
            own_allocator=True,
        )
        if reason := _why_it_cannot_run(package, program.device):
            return Compiled(None, lambda rerun: replace(evidence, note=reason))
        engine = Engine(trt, entry.folder / _FILE, program.device)
        return Compiled(
            model.exported.structured(engine.run),
            lambda rerun: engine.describe(evidence),
            model.exported.covers,
        )

    def _build(self, trt: Any, model: OnnxModel, tf32: bool, path: Path) -> None:
        logger = shared_logger(trt)
        builder = checked(trt.Builder(logger), "create a builder", logger)
        flags = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        network = checked(builder.create_network(flags), "create a network", logger)
        parser = trt.OnnxParser(network, logger)
        if not parser.parse_from_file(str(model.path)):
            errors = [parser.get_error(index) for index in range(parser.num_errors)]
            reason = f"{errors[0].node_operator()}: {errors[0].desc()}" if errors else logger.text()
            raise Unsupported(
                f"TensorRT refuses the graph ({' '.join(reason.split())[:300]}): replace that "
                "op, or use inductor."
            )
        config = builder.create_builder_config()
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, self.workspace)
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # For the engine inspector.
        (config.set_flag if tf32 else config.clear_flag)(trt.BuilderFlag.TF32)
        if any(span.axes for span in model.exported.ranges):
            profile = builder.create_optimization_profile()
            for index, span in enumerate(model.exported.ranges):
                if span.axes:
                    profile.set_shape(input_name(index), span.min, span.opt, span.max)
            checked(config.add_optimization_profile(profile) >= 0, "take the shape range", logger)
        plan = builder.build_serialized_network(network, config)
        path.write_bytes(checked(plan, "build the engine", logger))


def _package(device: torch.device) -> str:
    """`tensorrt` is preferred, but only `tensorrt-rtx` builds without a GPU."""
    order = ("tensorrt", _RTX) if device.type == "cuda" else (_RTX, "tensorrt")
    return next((name for name in order if importlib.util.find_spec(name)), "")


def _why_it_cannot_run(package: str, device: torch.device) -> str:
    if device.type != "cuda":
        return "TensorRT builds engines here, but runs them only on an NVIDIA GPU."
    major, minor = torch.cuda.get_device_capability(device)
    if package == _RTX and major not in (8, 12):
        return (
            "tensorrt-rtx builds engines here, but does not run them on compute capability "
            f"{major}.{minor}: pip install tensorrt."
        )
    return ""


def _bytes(size: object) -> int:
    if type(size) is int and size >= 1:
        return size
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmg]i?b)", str(size).lower())
    if not match:
        raise UsageError(f"workspace must be bytes or a size such as 512MiB, not {size!r}.")
    return int(float(match[1]) * _UNITS[match[2]])
