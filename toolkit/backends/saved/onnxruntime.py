"""Open an ONNX Runtime session, for a trial and for a bundle alike."""

import importlib
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from toolkit.backends.saved import Loaded, Ports, Saved, current_gpu, imported, onnx_file
from toolkit.base.errors import UsageError

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
# Threads that spin on after a call slow whatever runs next.
_STOP_SPINNING = "session.force_spinning_stop"

_SCRIPT = """\
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime as ort


def load(path):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.{level}
    options.intra_op_num_threads = {threads}
    session = ort.InferenceSession(path, options, [{provider!r}], disabled_optimizers={passes!r})
    return lambda inputs: session.run(OUTPUTS, inputs)
"""


def import_onnxruntime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    return importlib.import_module("onnxruntime")


def open_session(
    model: Path | bytes,
    settings: Mapping[str, Any],
    entries: Mapping[str, str] | None = None,
    optimised: Path | None = None,
) -> Any:
    """`entries` are further options of the session. It saves its own graph to `optimised`."""
    ort = import_onnxruntime()
    options = ort.SessionOptions()
    options.log_severity_level = 4  # Failures are raised as well as logged.
    options.graph_optimization_level = ort.GraphOptimizationLevel.__members__[settings["level"]]
    options.intra_op_num_threads = settings["threads"]
    for key, value in {_STOP_SPINNING: "1", **(entries or {})}.items():
        options.add_session_config_entry(key, value)
    if optimised:
        options.optimized_model_filepath = str(optimised)
    session = ort.InferenceSession(
        model,
        options,
        [_provider(settings)],
        enable_fallback=False,
        disabled_optimizers=set(settings["disabled_passes"]) or None,
    )
    if settings["gpu"] is not None and CUDA not in session.get_providers():
        raise RuntimeError("ONNX Runtime's CUDA provider did not start: check CUDA and cuDNN.")
    return session


def load(folder: Path, saved: Saved, ports: Ports, files: Collection[str]) -> Loaded:
    imported("onnxruntime", import_onnxruntime)
    path, (inputs, outputs) = (
        onnx_file.checked_path(folder, saved.file, files),
        onnx_file.names(ports),
    )
    if saved.settings["gpu"] is not None:
        return _load_on_gpu(path, saved, inputs, outputs)
    run = open_session(path, saved.settings).run
    return Loaded(lambda arrays: run(outputs, dict(zip(inputs, arrays, strict=True))))


def script(saved: Saved) -> str:
    settings = saved.settings
    provider, passes = _provider(settings), settings["disabled_passes"]
    return _SCRIPT.format(provider=provider, passes=passes, **settings)


def _provider(settings: Mapping[str, Any]) -> Any:
    if settings["gpu"] is None:
        return CPU
    return CUDA, {"device_id": settings["gpu"], "use_tf32": int(settings["tf32"])}


def _load_on_gpu(path: Path, saved: Saved, inputs: list[str], outputs: list[str]) -> Loaded:
    device = current_gpu()
    from toolkit.backends.onnxruntime.calls import BoundCalls
    from toolkit.backends.onnxruntime.installation import examine

    if problem := examine(device).problem:
        raise UsageError(problem)
    session = open_session(path, saved.settings | {"gpu": device.index})
    calls = BoundCalls(session, device, saved.settings["sized_by_data"], (inputs, outputs))
    return Loaded(calls.run, str(device))
