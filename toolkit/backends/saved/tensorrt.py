"""Load a bundle's TensorRT engine. This is unverified on a GPU."""

from collections.abc import Collection
from pathlib import Path

from toolkit.backends.saved import Loaded, Ports, Saved, current_gpu, imported
from toolkit.base.errors import UsageError


def load(folder: Path, saved: Saved, ports: Ports, files: Collection[str]) -> Loaded:
    device, settings = current_gpu(), saved.settings
    from toolkit.backends.tensorrt.engine import Engine
    from toolkit.backends.tensorrt.library import RTX

    trt = imported(RTX if settings["package"] == RTX else "tensorrt")
    try:
        return Loaded(Engine(trt, (folder / saved.file).read_bytes(), device).run, str(device))
    except RuntimeError as error:
        raise UsageError(
            f"The engine does not load ({error}). It needs {trt.__name__} {settings['version']} "
            f"and a GPU like the {settings['gpu']}: tune and save the model on this machine."
        ) from error


def script(saved: Saved) -> str:
    return ""
