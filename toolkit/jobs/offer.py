"""What a form can offer on this machine: families, backends and their parameters."""

import math
import pickle
import threading
from dataclasses import dataclass
from typing import Any

from toolkit.base.errors import UsageError
from toolkit.base.specs import format_value, parse_value
from toolkit.jobs.job import Job

KINDS = {bool: "bool", int: "int", float: "float", tuple: "shape", str: "text", type(None): "none"}
_NOUNS = {
    "bool": "true or false",
    "int": "a whole number",
    "float": "a number",
    "shape": "sizes such as 2x3x4",
    "text": "a word",
}


@dataclass(frozen=True)
class Parameter:
    """An argument of a family's `build`, or an option of a backend."""

    name: str
    kinds: tuple[str, ...]
    """What it takes, of bool, int, float, shape, text and none."""
    default: Any
    examples: tuple[Any, ...] = ()
    closed: bool = False
    """It takes nothing but its examples."""

    @property
    def takes(self) -> str:
        return ", or ".join(_NOUNS[kind] for kind in self.kinds if kind in _NOUNS)

    def read(self, text: str) -> Any:
        """The value that a sweep would make of `text`."""
        text = text.strip()
        if not text and "none" in self.kinds:
            return None
        value = text if self.kinds == ("text",) else parse_value(text)
        if type(value) is int and "int" not in self.kinds:
            value = (value,) if "shape" in self.kinds else float(value)
        if kind_of(value) not in self.kinds or (self.closed and value not in self.examples):
            wanted = f"one of {', '.join(map(spell, self.examples))}" if self.closed else self.takes
            raise UsageError(f"{self.name} must be {wanted}, not {text!r}.")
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
class BackendOffer:
    options: tuple[Parameter, ...] = ()
    differentiable: bool = False
    problem: str = ""
    """Why it is unavailable and how to get it."""
    builds_only: str = ""


@dataclass(frozen=True)
class Device:
    backends: dict[str, BackendOffer]
    default_backends: dict[str, list[str]]
    default_precisions: dict[str, list[str]]
    """Both by mode."""


@dataclass(frozen=True)
class Offer:
    families: dict[str, Family]
    suites: tuple[str, ...]
    devices: dict[str, Device]
    """The default one first."""
    settings: dict[str, Any]
    """The defaults of `sweep`."""


def kind_of(value: Any) -> str:
    if isinstance(value, tuple):
        return "shape" if value and all(type(size) in (int, float) for size in value) else "other"
    if isinstance(value, float) and not math.isfinite(value):
        return "other"
    return KINDS.get(type(value), "other")


def spell(value: Any) -> str:
    """The text that `parse_value` turns back into the value."""
    text = "none" if value is None else format_value(value)
    if isinstance(value, tuple) and parse_value(text) != value:
        return ",".join(map(str, value)) + "," * (len(value) == 1)
    return text


_lock = threading.Lock()
_known: list[Offer] = []


def offer(again: bool = False) -> Offer:
    """Asks a subprocess once, since finding out takes torch and every backend's library."""
    with _lock:
        if again or not _known:
            job = Job("toolkit.jobs.survey")
            if job.wait() != "finished":
                last = f" Its last output: {job.log[-1]}" if job.log else ""
                raise UsageError(
                    f"Cannot list the backends; run `opgauge doctor`. {job.problem}{last}"
                )
            _known[:] = [pickle.loads(job.output)]
        return _known[0]
