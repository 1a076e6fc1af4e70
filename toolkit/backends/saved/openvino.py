"""Compile an ONNX file with OpenVINO, for a trial and for a bundle alike."""

import functools
import importlib
import sys
import threading
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from toolkit.backends.saved import Loaded, Ports, Saved, imported, onnx_file
from toolkit.base.errors import UsageError

# Others, such as CACHE_DIR, would let a manifest read and write files.
_SETTINGS = {
    "INFERENCE_PRECISION_HINT",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE",
    "PERFORMANCE_HINT",
    "NUM_STREAMS",
    "INFERENCE_NUM_THREADS",
    "ENABLE_HYPER_THREADING",
    "ENABLE_CPU_PINNING",
}

_SCRIPT = """\
sys.modules.setdefault("openvino_telemetry", None)  # Or importing OpenVINO sends telemetry.
import openvino as ov

SETTINGS = {{
{settings}
}}


def load(path):
    core = ov.Core()
    model = core.compile_model(core.read_model(path), "CPU", SETTINGS)
    used = {{name for port in model.inputs for name in port.names}}

    def run(inputs):
        results = model({{name: array for name, array in inputs.items() if name in used}})
        return [results[name] for name in OUTPUTS]

    return run
"""


def import_openvino() -> Any:
    """Importing it sends telemetry, unless its package for that seems to be missing."""
    hides = "openvino" not in sys.modules
    before = sys.modules.get(telemetry := "openvino_telemetry")
    if hides:
        sys.modules[telemetry] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("openvino")
    finally:
        if hides and before:
            sys.modules[telemetry] = before
        elif hides:
            del sys.modules[telemetry]


def compile_file(path: Path, settings: Mapping[str, Any]) -> Any:
    return _core().compile_model(_core().read_model(path), "CPU", settings)


def load(folder: Path, saved: Saved, ports: Ports, files: Collection[str]) -> Loaded:
    imported("openvino", import_openvino)
    if others := saved.settings.keys() - _SETTINGS:
        raise UsageError(f"A bundle may not set OpenVINO's {min(others)}: save it again.")
    compiled = compile_file(onnx_file.checked_path(folder, saved.file, files), saved.settings)
    takes, gives = (
        {name: place for place, port in enumerate(side) for name in port.names}
        for side in (compiled.inputs, compiled.outputs)
    )
    inputs, outputs = onnx_file.names(ports)
    used = {takes[name]: index for index, name in enumerate(inputs) if name in takes}
    places = [gives[name] for name in outputs]
    request, lock = compiled.create_infer_request(), threading.Lock()

    def run(arrays: list[Any]) -> list[Any]:
        with lock:  # A request serves one call at a time. It copies the inputs and the results.
            results = request.infer({place: arrays[i] for place, i in used.items()}).to_tuple()
        return [results[place] for place in places]

    return Loaded(run)


def script(saved: Saved) -> str:
    lines = (f"    {key!r}: {value!r}," for key, value in saved.settings.items())
    return _SCRIPT.format(settings="\n".join(lines))


@functools.cache
def _core() -> Any:
    return import_openvino().Core()
