"""TensorRT, from either of NVIDIA's builds: `tensorrt` (10 and 11) or `tensorrt-rtx`."""

import contextlib
import functools
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from toolkit.backends.cache import Entry, cached
from toolkit.backends.contract import (
    Compiled,
    Evidence,
    Probe,
    Program,
    Traits,
    Unsupported,
    compile_something_small,
)
from toolkit.backends.onnx.export import EXPORTER, OPSET, OnnxModel, to_onnx
from toolkit.backends.onnx.signature import input_name
from toolkit.backends.partition import PartitioningBackend, SavedRefusals
from toolkit.backends.refusal import Culprits, OpRefused
from toolkit.backends.saved import Ports, Saved
from toolkit.backends.saving import saved_as
from toolkit.backends.tensorrt.accumulation import with_fp32_accumulation
from toolkit.backends.tensorrt.engine import Engine
from toolkit.backends.tensorrt.library import (
    Refused,
    checked,
    create,
    find_library,
    logged_errors,
    shared_logger,
)
from toolkit.base.errors import UsageError, require_count, summarise
from toolkit.base.precisions import Precision
from toolkit.model import trees
from toolkit.model.fingerprint import fingerprint
from toolkit.model.shapes import Shape
from toolkit.precision.quantised import QuantisationScheme
from toolkit.precision.tf32 import TF32_OVERRIDE

_FILE = "model.engine"
_BUILD = "build the engine"
_REPLACE = "replace that op, or use inductor"
_NO_KERNEL = re.compile(
    "not supported|unsupported|find any implementation|infer output types|workspace", re.I
)
_UNITS = {"kib": 2**10, "mib": 2**20, "gib": 2**30, "kb": 10**3, "mb": 10**6, "gb": 10**9}


@dataclass(frozen=True)
class TensorRT(PartitioningBackend):
    name = "tensorrt"
    reads_onnx = True

    workspace: int = 2**30
    """Scratch memory that a layer may use: bytes, or a size such as `512MiB`."""
    engine_dir: str = ""
    """Where engines are saved and looked for, instead of the cache."""
    reload: bool = True
    """Load a saved engine of the same graph, weights and options rather than build it again."""
    opset: int = OPSET
    fp32_accumulation: bool = True
    """Add up float16 matmuls in float32, as torch does. Otherwise TensorRT chooses by speed."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("opset", self.opset, least=18)
        object.__setattr__(self, "workspace", _bytes(self.workspace))
        object.__setattr__(self, "engine_dir", str(self.engine_dir))
        if Path(self.engine_dir).expanduser().is_file():
            raise UsageError(f"engine_dir must be a folder, and {self.engine_dir} is a file.")

    @property
    def can_bundle(self) -> bool:
        return not self.partial

    def traits(self, device: torch.device) -> Traits:
        return Traits(fresh_results=True, reserves_for_range=True)

    def probe(self, device: torch.device) -> Probe:
        return find_library(device)[1]

    def warm_up(self, device: torch.device) -> None:
        import onnxscript.function_libs.torch_lib.ops  # noqa: F401  A cached warm-up skips this.

        compile_something_small(replace(self, engine_dir="", reload=True), device)

    def quantisation(self, precision: Precision, device: torch.device) -> QuantisationScheme:
        return QuantisationScheme()  # It refuses unsigned activations, and so any zero point.

    def saved_refusals(self, program: Program) -> SavedRefusals:
        content = self._build_settings(_library(program.device)[0], program), self.opset
        return SavedRefusals(content, self._root, rebuild=not self.reload)

    def compile_whole(self, program: Program) -> Compiled:
        trt, probe = _library(program.device)
        if program.precision.storage == "float64":
            raise Unsupported("TensorRT has no float64 type: use fp32.")
        model = to_onnx(program, self.opset)
        torch.cuda.empty_cache()  # TensorRT cannot use the memory that torch keeps in reserve.
        entry = self._cached_engine(trt, model, program, rebuild=not self.reload)
        start, engine, refusal = time.perf_counter(), None, probe.builds_only
        try:
            engine = None if refusal else _load(trt, entry, program)
        except Refused as error:
            refusal = str(error)
        except RuntimeError:
            if not entry.hit:
                raise
            entry = self._cached_engine(
                trt, model, program, rebuild=True
            )  # The saved one may be damaged.
            start, engine = time.perf_counter(), _load(trt, entry, program)
        evidence = Evidence(
            note=refusal,
            # tensorrt-rtx makes the GPU's own kernels while it loads an engine.
            compile_s=entry.seconds + (time.perf_counter() - start if engine else 0.0),
            cache_hit=entry.hit,
            artifact=entry.folder / _FILE,
            exporter=EXPORTER,
            opset=self.opset,
            own_allocator=True,
        )
        if engine is None:
            return Compiled(None, lambda rerun: evidence)
        return Compiled(
            model.structured(engine.run),
            lambda rerun: _with_layers(evidence, engine),
            model.exported.covers,
            save=functools.partial(_save, trt, entry, model, program),
        )

    @property
    def _root(self) -> Path | None:
        return Path(self.engine_dir).expanduser().absolute() if self.engine_dir else None

    def _build_settings(self, trt: Any, program: Program) -> tuple[Any, ...]:
        """All that an engine depends on, besides its graph."""
        device = program.device if program.device.type == "cuda" else None
        gpu = torch.cuda.get_device_name(device) if torch.cuda.is_available() else None
        override = os.environ.get(TF32_OVERRIDE)  # An engine records it, and wants it unchanged.
        options = program.precision.tf32, override, self.workspace, self.fp32_accumulation
        return trt.__name__, trt.__version__, gpu, *options

    def _cached_engine(self, trt: Any, model: OnnxModel, program: Program, rebuild: bool) -> Entry:
        device = program.device if program.device.type == "cuda" else None
        content = model.key, *self._build_settings(trt, program)

        def build(folder: Path) -> None:
            with (
                tempfile.TemporaryDirectory(dir=folder) as scratch,
                # The builder times its kernels on the current GPU.
                torch.cuda.device(device) if device else contextlib.nullcontext(),
            ):
                path = model.path
                if self.fp32_accumulation:
                    path = with_fp32_accumulation(path, Path(scratch))
                (folder / _FILE).write_bytes(self._build(trt, model, path, program.precision.tf32))

        try:
            return cached(
                f"tensorrt-{fingerprint(content)[:32]}",
                build,
                spent=model.seconds,
                root=self._root,
                rebuild=rebuild,
            )
        except Refused as error:  # There is no engine to show, so the row cannot say `built`.
            raise Unsupported(str(error)) from error

    def _build(self, trt: Any, model: OnnxModel, path: Path, tf32: bool) -> Any:
        builder = create(trt, "Builder")
        # From TensorRT 11 on, every network is strongly typed and the flag is on its way out.
        typed = getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
        flags = 0 if typed is None else 1 << int(typed)
        network = checked(trt, builder.create_network(flags), "create a network")
        parser = trt.OnnxParser(network, shared_logger(trt))  # It owns the weights until the end.
        if not parser.parse_from_file(str(path)):
            errors = [parser.get_error(index) for index in range(parser.num_errors)]
            logged = logged_errors(trt)
            reason = f"{errors[0].node_operator()}: {_describe(errors[0])}" if errors else logged
            named = {error.node_name(): _describe(error) for error in reversed(errors)}

            def objection(node: Any) -> str:
                reason = named.get(node.name)
                return f"TensorRT refuses its {node.op_type} ({reason})." if reason else ""

            raise _refusal(reason, _REPLACE, lambda: model.culprits(objection))
        config = checked(trt, builder.create_builder_config(), "configure the builder")
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, self.workspace)
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # For the engine inspector.
        (config.set_flag if tf32 else config.clear_flag)(trt.BuilderFlag.TF32)
        if ranges := _profile_shapes(network, model):
            profile = builder.create_optimization_profile()
            for name, shapes in ranges.items():
                profile.set_shape(name, *shapes)
            checked(trt, config.add_optimization_profile(profile) >= 0, "take the shape range")
        try:
            return checked(trt, builder.build_serialized_network(network, config), _BUILD)
        except RuntimeError as error:
            if isinstance(error, Refused) or not _NO_KERNEL.search(str(error)):
                raise
            reason = str(error).partition(f"{_BUILD}: ")[2]
            raise _refusal(reason, f"raise workspace, {_REPLACE}") from error


def _library(device: torch.device) -> tuple[Any, Probe]:
    trt, probe = find_library(device)
    if probe.problem:
        raise Unsupported(probe.problem)
    return trt, probe


def _load(trt: Any, entry: Entry, program: Program) -> Engine:
    return Engine(trt, (entry.folder / _FILE).read_bytes(), program.device)


def _save(
    trt: Any, entry: Entry, model: OnnxModel, program: Program, stem: Path, ports: Ports
) -> Saved:
    """The engine keeps its numbered ports, since a new build might choose other kernels."""
    file = shutil.copyfile(entry.folder / _FILE, stem.with_suffix(".engine"))
    gpu = torch.cuda.get_device_name(program.device)
    settings = {"package": trt.__name__, "version": trt.__version__, "gpu": gpu}
    takes = [t.dtype.to_real() for t in trees.flatten((program.args, program.kwargs))[0]]
    return saved_as("tensorrt", file, settings, takes, model.exported)


def _profile_shapes(network: Any, model: OnnxModel) -> dict[str, list[Shape]]:
    """Return the min, opt and max shape of each input that is dynamic in the graph."""
    spans = {input_name(index): span for index, span in enumerate(model.exported.ranges)}
    found = {}
    for port in map(network.get_input, range(network.num_inputs)):
        if port.is_shape_tensor:
            raise OpRefused("An input's values decide a shape", "pass it as a Python int instead")
        if -1 in (sizes := tuple(port.shape)):
            span = spans[port.name]
            # A profile must agree with each fixed axis: one of the range that tracing fixed, or the
            # extra axis of a complex input.
            found[port.name] = [
                tuple(shape[axis] if size < 0 else size for axis, size in enumerate(sizes))
                for shape in (span.min, span.opt, span.max)
            ]
    return found


def _refusal(reason: str, remedy: str, culprits: Callable[[], Culprits] = dict) -> OpRefused:
    return OpRefused(f"TensorRT refuses the graph ({_brief(reason)})", remedy, culprits)


def _describe(error: Any) -> str:
    """For an op that the parser lacks, the description is only the failed assertion, `false`."""
    text = _brief(error.desc())
    return error.code().name.lower().replace("_", " ") if text == "false" else text


def _brief(reason: str) -> str:
    return " ".join(reason.split())[:300]


def _with_layers(evidence: Evidence, engine: Engine) -> Evidence:
    """A strongly typed network computes in the graph's own types, so it is never emulated."""
    try:
        return replace(
            evidence, kernels=engine.layers(), quantised_layers=engine.quantised_layers()
        )
    except (RuntimeError, ValueError, KeyError) as error:  # The measurements still hold.
        return replace(evidence, note=f"Its layers cannot be listed ({summarise(error)}).")


def _bytes(size: object) -> int:
    if type(size) is int and size >= 1:
        return size
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmg]i?b)", str(size).lower())
    if not match:
        raise UsageError(f"workspace must be bytes or a size such as 512MiB, not {size!r}.")
    return int(float(match[1]) * _UNITS[match[2]])
