"""Which build of ONNX Runtime is installed, and whether it works with this torch.

`onnxruntime` and `onnxruntime-gpu` are two packages that write the same files, so the one that was
installed last is the one that runs. opgauge depends on the first, and pip would bring it back if it
were uninstalled. So the GPU's build goes on top of it, at the same version.
"""

import importlib
import importlib.util
from importlib import metadata
from typing import Any

import torch

from toolkit.backends.contract import Probe
from toolkit.backends.saved.onnxruntime import CUDA, import_onnxruntime

_CPU_BUILD, _GPU_BUILD = "onnxruntime", "onnxruntime-gpu"
_OLDEST = (1, 26)  # The first whose results torch can take without a copy, through DLPack.


def examine(device: torch.device) -> Probe:
    listed = {name: v for name in (_CPU_BUILD, _GPU_BUILD) if (v := _listed_version(name))}
    found = importlib.util.find_spec("onnxruntime")
    if listed and not (found and found.origin):
        name, version = list(listed.items())[-1]
        remedy = _reinstall(name, version)
        return Probe(problem=f"Uninstalling another build deleted the files of {name}: {remedy}.")
    for package in ("onnxruntime", "onnx", "onnxscript"):
        if importlib.util.find_spec(package) is None:
            return Probe(problem=f"{package} is not installed: pip install {package}.")
    ort = import_onnxruntime()
    problem = _cuda_problem(ort, listed) if device.type == "cuda" else ""
    return Probe(f"onnxruntime {ort.__version__}", problem)


def _cuda_problem(ort: Any, listed: dict[str, str]) -> str:
    if tuple(map(int, ort.__version__.split(".")[:2])) < _OLDEST:
        return (
            f"On a GPU, ONNX Runtime must be {_OLDEST[0]}.{_OLDEST[1]} or later: pip install "
            f"--upgrade {_CPU_BUILD}, and run opgauge doctor again."
        )
    remedy = _reinstall(_GPU_BUILD, listed.get(_CPU_BUILD, ort.__version__))
    if CUDA not in ort.get_available_providers():
        if _GPU_BUILD in listed:
            return f"{_CPU_BUILD} was installed over {_GPU_BUILD}, and hides it: {remedy}."
        return f"This ONNX Runtime has no CUDA provider: {remedy}."
    # It loads the CUDA and cuDNN libraries that torch has brought.
    needs, has = ((v or "").split(".")[0] for v in (_cuda_version(), torch.version.cuda))
    if needs and has and needs != has:
        return (
            f"This {_GPU_BUILD} is built for CUDA {needs}, and torch for CUDA {has}: install a "
            f"torch for CUDA {needs}, or an {_GPU_BUILD} for CUDA {has} (see onnxruntime.ai)."
        )
    return ""


def _reinstall(name: str, version: str) -> str:
    return f"pip install --force-reinstall --no-deps {name}=={version}"


def _listed_version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return ""


def _cuda_version() -> str:
    try:
        facts = importlib.import_module("onnxruntime.capi.build_and_package_info")
    except ImportError:  # A build from source may not have it.
        return ""
    return str(getattr(facts, "cuda_version", ""))
