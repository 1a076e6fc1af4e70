"""Describes the families, backends and parameters that the Run form can offer on this machine."""

import threading
from dataclasses import dataclass
from typing import Any

from toolkit.base.errors import UsageError
from toolkit.base.specs import checked_value, exact_text
from toolkit.jobs.job import Job


@dataclass(frozen=True)
class Parameter:
    """An argument of a family's `build`, or an option of a backend."""

    name: str
    kinds: tuple[str, ...]
    """The kinds of value that it takes, from `specs.KINDS`."""
    default: Any
    examples: tuple[Any, ...] = ()
    closed: bool = False
    """It takes nothing but its examples."""

    def read(self, text: str) -> Any:
        """Return the value that a sweep would make of `text`, or refuse the text."""
        value = checked_value(self.name, text, self.kinds)
        if self.closed and value not in self.examples:
            choices = ", ".join(map(exact_text, self.examples))
            raise UsageError(f"{self.name} must be one of {choices}, not {text!r}.")
        if ":" in text:
            raise UsageError(f"{self.name} cannot hold a colon, which separates parameters.")
        return value


@dataclass(frozen=True)
class Family:
    summary: str
    parameters: tuple[Parameter, ...]
    suites: dict[str, dict[str, dict[str, Any]]]
    """For each suite, the parameters of its named cases."""


@dataclass(frozen=True)
class BackendCapabilities:
    options: tuple[Parameter, ...] = ()
    differentiable: bool = False
    problem: str = ""
    """Why it is unavailable and how to get it."""
    builds_only: str = ""
    reads_onnx: bool = False


@dataclass(frozen=True)
class Device:
    backends: dict[str, BackendCapabilities]
    default_backends: dict[str, list[str]]
    default_precisions: dict[str, list[str]]
    """Both defaults are keyed by mode."""


@dataclass(frozen=True)
class Capabilities:
    families: dict[str, Family]
    suites: tuple[str, ...]
    devices: dict[str, Device]
    """The default device comes first."""
    settings: dict[str, Any]
    """The defaults of `sweep`."""
    models: tuple[str, ...]
    """The targets of the `models` suite. They download from the hub, so `suites` lacks it."""
    metrics: tuple[str, ...]


_lock = threading.Lock()
_known: list[Capabilities] = []


def capabilities(again: bool = False) -> Capabilities:
    """Ask a subprocess, once, since finding out imports torch and every backend's library."""
    with _lock:
        if again or not _known:
            job = Job("toolkit.jobs.survey:survey")
            if job.wait() != "finished":
                last = f" Its last output: {job.log[-1]}" if job.log else ""
                raise UsageError(
                    f"Cannot list the backends; run `opgauge doctor`. {job.problem}{last}"
                )
            _known[:] = [job.result]
        return _known[0]
