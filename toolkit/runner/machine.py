"""This machine: its devices, its name in a row, and what it can usefully run."""

import contextlib
import functools
import os
import platform
import re
import socket
from importlib import metadata
from pathlib import Path

import psutil
import torch

import toolkit
from toolkit.backends.availability import device_problem, probe
from toolkit.backends.contract import Backend
from toolkit.backends.cpu import has_bf16, has_fp16
from toolkit.backends.registry import BASELINE, SWEEP_DEFAULTS, find_backend
from toolkit.base.errors import UsageError, unknown
from toolkit.base.precisions import PRECISIONS, Precision
from toolkit.model.fingerprint import short_hash

_LIBRARIES = ("numpy", "onnx", "onnxscript", "onnxruntime", "onnxruntime-gpu", "triton")
_CONTAINER_ID = re.compile(r"[0-9a-f]{12}|[0-9a-f]{64}")
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def find_device(name: str | torch.device | None) -> torch.device:
    """The named device; by default the GPU if there is one."""
    text = str(name) if name is not None else "cuda" if torch.cuda.is_available() else "cpu"
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", text):
        raise unknown("device", text, ("cpu", "cuda", "cuda:1"))
    return torch.device("cuda:0" if text == "cuda" else text)


def find_devices(names: str | torch.device | None) -> list[torch.device]:
    """Those of `cuda:0,cuda:2`. Plain `cuda`, the default where there is one, is every GPU."""
    if names is None or str(names) == "cuda":
        every = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
        return every if every and torch.cuda.is_available() else [find_device(names)]
    devices = list(dict.fromkeys(find_device(name.strip()) for name in str(names).split(",")))
    if len(devices) == 1:
        return devices
    for device in devices:
        if device.type == "cpu":
            raise UsageError(f"{names} mixes the CPU with GPUs: run a sweep for each.")
        if problem := device_problem(device):
            raise UsageError(problem)
    return devices


def default_backends(device: torch.device, mode: str = "forward") -> list[str]:
    def useful(backend: Backend) -> bool:
        if mode != "forward" and not backend.differentiable:
            return False
        found = probe(backend, device)
        return not (found.problem or found.builds_only)

    return [name for name in SWEEP_DEFAULTS if useful(find_backend(name))] or [BASELINE]


def default_precisions(device: torch.device, mode: str = "forward") -> list[str]:
    on_gpu = device.type == "cuda" and not device_problem(device)
    modern = on_gpu and torch.cuda.get_device_capability(device) >= (8, 0)
    narrow = ["amp-fp16", "amp-bf16"] if mode == "train" else ["fp16", "bf16"]
    if on_gpu and not modern:  # Before Ampere, GPUs have neither TF32 nor bfloat16.
        return ["fp32", narrow[0]]
    return ["fp32", *["tf32"] * modern, *narrow]


def native_precisions(device: torch.device) -> list[Precision]:
    """Those that the device has arithmetic for, with the likeliest to be fastest first."""
    if device.type == "cuda":
        version = torch.cuda.get_device_capability(device)
        has = {"fp16": True, "fp8": version >= (8, 9), "int8": True}
        has |= {"bf16": version >= (8, 0), "tf32": version >= (8, 0), "fp32": True}
    else:
        has = {"int8": True, "bf16": has_bf16(), "fp16": has_fp16()}
        has |= {"fp32": True, "int8-dynamic": True}
    return [PRECISIONS[name] for name, is_native in has.items() if is_native]


def machine_name(device: torch.device) -> str:
    capability = torch.backends.cpu.get_cpu_capability()
    name = f"{_processor()} ({psutil.cpu_count()} logical cores, {capability})"
    if device.type == "cuda" and not device_problem(device):
        return f"{torch.cuda.get_device_name(device)} on {name}"
    return name


def host_name() -> str:
    """Tell this computer from others that have the same processor."""
    if (given := os.environ.get("OPGAUGE_HOST")) is not None:
        return given.strip()
    if _CONTAINER_ID.fullmatch(name := socket.gethostname()):
        # Docker names each container anew, but those of one computer share its running kernel.
        with contextlib.suppress(OSError):
            return f"container-{short_hash(_BOOT_ID.read_text())[:6]}"
    return name


@functools.cache
def versions() -> dict[str, str]:
    found = {
        "opgauge": toolkit.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    if torch.version.cuda:
        found["cuda"] = torch.version.cuda
    for library in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[library] = metadata.version(library)
    return found


def _processor() -> str:
    with contextlib.suppress(OSError):
        if match := re.search(r"model name\s*:\s*(.+)", Path("/proc/cpuinfo").read_text()):
            return match[1].strip()
    return platform.processor() or platform.machine()
