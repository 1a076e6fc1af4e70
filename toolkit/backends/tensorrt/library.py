"""Choose among NVIDIA's builds of TensorRT, and turn their failures into exceptions.

TensorRT reports a failure by returning None or False and logging the cause.
"""

import functools
import importlib
import importlib.util
import re
from typing import Any

import torch

from toolkit.backends.contract import Probe

RTX = "tensorrt_rtx"
_INSTALL = (
    "pip install tensorrt (any recent NVIDIA GPU) or tensorrt-rtx (RTX GPUs; builds engines "
    "without a GPU)"
)
_OLD_DRIVER = re.compile(r"driver version is insufficient|initialization failure with error: 35\b")
_WRONG_GPU = re.compile(r"SM \w+ is not supported|compute capabilit|incompatible device", re.I)


class Refused(RuntimeError):
    """This build does not work with this GPU or its driver. The message ends with the remedy."""


def find_library(device: torch.device) -> tuple[Any, Probe]:
    """Return the build that can do most on the device, or None, and its probe."""
    # `tensorrt` is preferred, but only `tensorrt-rtx` builds without a GPU.
    order = ("tensorrt", RTX) if device.type == "cuda" else (RTX, "tensorrt")
    found = []
    for name in filter(importlib.util.find_spec, order):
        found.append(_examine(name, device))
        if not found[-1][1].problem:
            return found[-1]
    return found[0] if found else (None, Probe(problem=f"TensorRT is not installed: {_INSTALL}."))


def _examine(name: str, device: torch.device) -> tuple[Any, Probe]:
    try:
        trt = importlib.import_module(name)
        version = f"{name} {trt.__version__}"
    except (ImportError, OSError, AttributeError) as error:
        return None, Probe(problem=f"{name} does not load ({error}): install it again.")
    if name != RTX and int(trt.__version__.split(".")[0]) < 10:
        return None, Probe(version, "This TensorRT is too old: pip install --upgrade tensorrt.")
    if name != RTX and not torch.cuda.is_available():
        return None, Probe(version, "tensorrt needs a GPU even to build: pip install tensorrt-rtx.")
    return trt, Probe(version, builds_only=_why_it_cannot_run(trt, device))


def _why_it_cannot_run(trt: Any, device: torch.device) -> str:
    if device.type != "cuda":
        return "TensorRT builds engines here, but runs them only on an NVIDIA GPU."
    major, minor = torch.cuda.get_device_capability(device)
    # Turing is among the targets, but needs an engine of its own that has no float32 products.
    if trt.__name__ == RTX and (
        major < 8 or not hasattr(trt.ComputeCapability, f"SM{major}{minor}")
    ):
        return (
            "tensorrt-rtx builds engines here, but does not run them on compute capability "
            f"{major}.{minor}: pip install tensorrt."
        )
    return ""


@functools.cache
def shared_logger(trt: Any) -> Any:
    """Return the one logger, which keeps errors. TensorRT would ignore a second one."""

    class Logger(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                self.errors.append(message)

    logger = Logger()
    # The parser registers the plug-ins, but a saved engine that uses one is loaded without it.
    trt.init_libnvinfer_plugins(logger, "")
    return logger


def logged_errors(trt: Any) -> str:
    """Return and clear the logged errors. The first ones name the cause."""
    errors = shared_logger(trt).errors
    text = " ".join("; ".join(errors[:3]).split())[:600]
    errors.clear()
    return text or "nothing was logged"


def checked(trt: Any, result: Any, action: str) -> Any:
    if result is not None and result is not False:
        return result
    cause = logged_errors(trt)
    if _OLD_DRIVER.search(cause):
        raise Refused(old_driver(trt))
    if _WRONG_GPU.search(cause):
        raise Refused(wrong_gpu(trt, cause))
    raise RuntimeError(f"TensorRT could not {action}: {cause}")


def create(trt: Any, kind: str) -> Any:
    """Create a `Builder` or a `Runtime`. The bindings raise a bare TypeError if that fails."""
    logged_errors(trt)
    try:
        made = getattr(trt, kind)(shared_logger(trt))
    except TypeError:
        made = None
    return checked(trt, made, f"create a {kind.lower()}")


def old_driver(trt: Any) -> str:
    package = trt.__name__.replace("_", "-")
    return (
        f"The NVIDIA driver is too old for this build of {package}: update it, or install the "
        f"build for its CUDA version, such as {package}-cu12."
    )


def wrong_gpu(trt: Any, cause: str) -> str:
    remedy = "pip install tensorrt" if trt.__name__ == RTX else "install a release that lists it"
    return f"{trt.__name__} {trt.__version__} refuses this GPU ({cause}): {remedy}."
