"""What the caller asked for, and what the chosen backend needs done for it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from toolkit.backends.availability import probe
from toolkit.backends.contract import Backend
from toolkit.backends.registry import built_in_name, find_backend
from toolkit.base.errors import UsageError, unknown
from toolkit.base.precisions import Precision, find_precision
from toolkit.deploy import internals
from toolkit.model.shapes import ShapeRange

# Inductor comes first because it takes every model, and the others only what exports whole.
_PREFERRED = ("inductor", "tensorrt", "onnxruntime")


@dataclass(frozen=True)
class Settings:
    backend: Backend | None
    """None for the best one on the device, which only the first call reveals."""
    precision: Precision | None
    """None to leave every dtype as it is."""
    dynamic: dict[str, ShapeRange]

    @classmethod
    def of(cls, backend: Any, precision: Any, dynamic: Any, options: dict[str, Any]) -> "Settings":
        if options and not isinstance(backend, str):
            error = unknown("option", next(iter(options)), ("backend", "precision", "dynamic"))
            raise UsageError(f"{error} A backend's own options need its name, as backend='...'.")
        ranges = {} if dynamic is None else dynamic
        if not isinstance(ranges, Mapping) or not all(
            isinstance(span, ShapeRange) for span in ranges.values()
        ):
            raise UsageError('dynamic must map input names to ranges, as {"x": ShapeRange(...)}.')
        return cls(
            None if backend is None else find_backend(backend, **options),
            None if precision is None else find_precision(precision),
            dict(ranges),
        )

    def backend_on(self, device: torch.device) -> Backend:
        """A backend that really runs on the device; eager never stands in for one."""
        problems = []
        for backend in [self.backend] if self.backend else map(find_backend, _PREFERRED):
            found = probe(backend, device)
            if not (found.problem or found.builds_only):
                return backend
            problems.append(
                f"{backend.name} is unavailable on {device}. {found.problem}"
                if found.problem
                else cannot_run(backend, device, found.builds_only)
            )
        raise UsageError(" ".join(problems))


def cannot_run(backend: Backend, device: torch.device, reason: str) -> str:
    return (
        f"{backend.name} can build but not run on {device} ({reason.rstrip('.')}): move the model "
        "and its inputs to a device that it runs on, or choose another backend."
    )


@dataclass(frozen=True)
class Traits:
    """What may be relied on. Of a plug-in, nothing is assumed beyond the contract."""

    live_weights: bool
    """It reads the module's tensors on each call."""
    follows_python: bool
    """It also notices replaced tensors and attributes, and carries out the model's side effects."""
    fresh_results: bool
    """A later call never overwrites a result."""
    reserves_for_range: bool
    """It sets memory aside for the largest shape of a range."""

    @classmethod
    def of(cls, backend: Backend, device: torch.device) -> "Traits":
        name, live = built_in_name(backend), backend.live_weights
        fresh = built_in = bool(name)
        if name == "inductor":
            mode = backend.options.get("mode", "default")
            fresh = device.type != "cuda" or not internals.inductor_uses_cuda_graphs(mode)
        return cls(live, live and built_in, fresh, reserves_for_range=name == "tensorrt")
