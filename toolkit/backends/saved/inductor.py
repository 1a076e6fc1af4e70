"""Load a bundle's AOTInductor package. It is machine code, for one processor and one torch."""

import platform
from collections.abc import Collection
from pathlib import Path
from typing import Any

from toolkit.backends.saved import Loaded, Ports, Saved, current_gpu, imported
from toolkit.base.errors import UsageError
from toolkit.base.precisions import PRECISIONS

# The compiler may use any other instruction of the processor that it runs on.
_NEVER_EMITTED = ("aes", "sha", "clflush", "clwb")


def built_for(device: Any) -> dict[str, Any]:
    """What a library that is built in this process needs of the process that loads it."""
    torch = imported("torch")
    features = [name for name, value in torch.cpu.get_capabilities().items() if value is True]
    on_gpu = device.type == "cuda"
    return {
        "torch": ".".join(torch.__version__.split(".")[:2]),
        "platform": f"{platform.system()} on {platform.machine()}",
        "gpu": list(torch.cuda.get_device_capability(device)) if on_gpu else None,
        "instructions": sorted(name for name in features if not name.startswith(_NEVER_EMITTED)),
        "threads": torch.get_num_threads(),
    }


def open_package(path: Path, device: Any) -> Any:
    """Return a function of a list of dense tensors. The package's own parses pytrees each time."""
    import torch._inductor

    index = -1 if device.index is None else device.index
    return torch._inductor.aoti_load_package(path, device_index=index).loader.run


def load(folder: Path, saved: Saved, ports: Ports, files: Collection[str]) -> Loaded:
    torch, settings = imported("torch"), saved.settings
    from toolkit.precision.tf32 import tf32_flags
    from toolkit.timing.threads import thread_count

    device = current_gpu() if settings["gpu"] else torch.device("cpu")
    _require_fit(settings, built_for(device))
    library, threads = open_package(folder / saved.file, device), settings["threads"]
    precision = PRECISIONS["tf32" if settings["tf32"] else "fp32"]

    def run(tensors: list[Any]) -> Any:
        if settings["gpu"]:
            with tf32_flags(precision):
                return library(tensors)
        if torch.get_num_threads() == threads:
            return library(tensors)
        with thread_count(threads):
            return library(tensors)

    return Loaded(run, str(device))


def script(saved: Saved) -> str:
    return ""


def _require_fit(built: dict[str, Any], here: dict[str, Any]) -> None:
    """An instruction that the processor lacks would kill the process."""
    remedy = "tune and save the model on this machine"
    for key, words in (("platform", ""), ("torch", "torch "), ("gpu", "compute capability ")):
        if built[key] != here[key]:
            raise UsageError(
                f"This bundle was compiled for {words}{built[key]}, and this is {here[key]}: "
                f"{remedy}."
            )
    if missing := sorted(set(built["instructions"]) - set(here["instructions"])):
        raise UsageError(
            f"This bundle was compiled for a processor with {', '.join(missing)}, which this one "
            f"lacks: {remedy}."
        )
