"""Artifacts in a bundle: what a backend says of one, and a file for each runtime that loads them.

Importing any of this loads no torch.
"""

import importlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, cast

from toolkit.base.errors import UsageError

# A manifest picks from these, and never names a module itself.
_RUNTIMES = ("inductor", "onnxruntime", "openvino", "tensorrt")


@dataclass(frozen=True)
class Port:
    """One tensor that the model takes or returns."""

    name: str
    dtype: str
    """The user's own, whatever the precision is."""


@dataclass(frozen=True)
class Ports:
    inputs: Sequence[Port]
    outputs: Sequence[Port]


@dataclass(frozen=True)
class Saved:
    """One artifact. It is all JSON, and goes into the manifest as it is."""

    runtime: str
    file: str
    settings: dict[str, Any]
    """All that the runtime was told in the trial."""
    takes: list[str]
    """The dtype in which the file takes each input. A real one for a complex input means pairs."""
    ranges: list[list[list[int]]]
    """The least and the largest shape of each input."""
    conditions: list[Any]
    """What else the shapes must meet, for `conditions.hold`."""

    @property
    def is_onnx(self) -> bool:
        return self.file.endswith(".onnx")


Save = Callable[[Path, Ports], Saved]
"""Writes an artifact to this path, to which it adds a suffix."""


@dataclass(frozen=True)
class Loaded:
    run: Callable[[list[Any]], Sequence[Any]]
    device: str = ""
    """The device of the torch tensors that it takes and returns. Empty if it works on NumPy's."""


class Runtime(Protocol):
    def load(self, folder: Path, saved: Saved, ports: Ports, files: Collection[str]) -> Loaded:
        """Raise `UsageError` if it cannot run here. It may read only `files`."""

    def script(self, saved: Saved) -> str:
        """The source of `load(path)`, which needs only the runtime, or "" if there is none.

        That function returns one that maps arrays by name to the arrays named in `OUTPUTS`.
        """


def find_runtime(name: str) -> Runtime:
    if name not in _RUNTIMES:
        raise UsageError(f"This opgauge cannot load a bundle for {name!r}: upgrade opgauge.")
    return cast(Runtime, importlib.import_module(f"{__name__}.{name}"))


def imported(package: str, load: Callable[[], Any] | None = None) -> Any:
    """Import a package that a bundle needs."""
    try:
        return load() if load else importlib.import_module(package)
    except ImportError as error:
        raise UsageError(
            f"This bundle needs {package}, which does not import ({error}): pip install {package}."
        ) from error


def current_gpu() -> Any:
    if not (torch := imported("torch")).cuda.is_available():
        raise UsageError(
            "This bundle was built for an NVIDIA GPU, and torch sees none: load it on a machine "
            "with that GPU, or save a row that ran on a CPU."
        )
    return torch.device("cuda", torch.cuda.current_device())
