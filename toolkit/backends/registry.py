"""Backends by name: the built-in ones, and those of the `opgauge.backends` entry-point group."""

import contextlib
import os
from collections.abc import Iterator
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from toolkit.backends.contract import Backend, option_defaults, option_kinds
from toolkit.backends.inductor.cache import CACHE_VARIABLE, cache_folder
from toolkit.base.errors import UsageError, summarise, unknown
from toolkit.base.specs import parse_spec, parse_value

GROUP = "opgauge.backends"

# Listed here rather than in the package's metadata, which a plain checkout does not have.
BUILT_IN = {
    "eager": "toolkit.backends.eager:Eager",
    "inductor": "toolkit.backends.inductor:Inductor",
    "onnxruntime": "toolkit.backends.onnxruntime:OnnxRuntime",
    "openvino": "toolkit.backends.openvino:OpenVINO",
    "tensorrt": "toolkit.backends.tensorrt:TensorRT",
    "fused": "toolkit.backends.fused:Fused",
}
BASELINE = "eager"
"""The backend that is plain PyTorch, and runs everywhere."""
ONNX_BASELINE = "onnxruntime"
"""Its fp32 is the baseline of an ONNX file, which PyTorch cannot run."""
SWEEP_DEFAULTS = (BASELINE, "inductor", "onnxruntime", "openvino", "tensorrt")
"""A sweep that names no backend takes those of these that can run."""
TUNING_ORDER = ("tensorrt", "openvino", "onnxruntime", "inductor", BASELINE)
"""`tune` tries these, the likeliest winner first."""
DEPLOYMENT_ORDER = ("inductor", "tensorrt", "onnxruntime")
"""`tk.inference` takes the first that can run. Only Inductor takes models that do not export."""
QUANTISED_ORDER = ("tensorrt", "openvino", "onnxruntime")
"""The same for int8 and fp8, which Inductor only simulates."""
BUNDLING = ("onnxruntime", "openvino", "tensorrt", "inductor:aot=true")
"""The plainest form of each backend that `can_bundle`."""


def backend_names() -> list[str]:
    return list(_entries())


def backend_options(spec: str) -> list[str]:
    return list(option_defaults(_load(parse_spec(spec)[0])))


def find_backend(spec: str | Backend, **overrides: Any) -> Backend:
    """Return the backend for `name:key=value`, after checking its options."""
    if isinstance(spec, Backend) and not overrides:
        return spec
    if not isinstance(spec, str):
        raise UsageError(f"A backend is a name such as 'inductor' or a Backend, not {spec!r}.")
    name, texts = parse_spec(spec)
    kind = _load(name)
    defaults = option_defaults(kind)
    for key in (texts | overrides).keys() - defaults.keys():
        raise unknown(f"{name} option", key, defaults)
    options = {key: parse_value(text, option_kinds(kind)[key]) for key, text in texts.items()}
    options |= overrides
    for key, value in options.items():
        if isinstance(defaults[key], bool) and not isinstance(value, bool):
            raise UsageError(f"The {name} option {key} must be true or false, not {value!r}.")
    try:
        backend = kind(**options)
    except UsageError:
        raise
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"Cannot set up {spec} ({summarise(error)}): check its options."
        ) from error
    if getattr(backend, "name", None) != name:
        raise UsageError(f"The backend registered as {name!r} must set `name = {name!r}`.")
    return backend


def cache_environment() -> dict[str, str]:
    """The variables that point compilers at the caches which sweeps and deployment share."""
    return {CACHE_VARIABLE: cache_folder()}


@contextlib.contextmanager
def shared_caches() -> Iterator[None]:
    """Apply `cache_environment` inside the block, for a process that belongs to the user."""
    shared = cache_environment()
    before = {name: os.environ[name] for name in shared if name in os.environ}
    os.environ.update(shared)
    try:
        yield
    finally:
        for name in shared:
            os.environ.pop(name, None)
        os.environ.update(before)


def _entries(plug_ins: bool = True) -> dict[str, EntryPoint]:
    entries = {name: EntryPoint(name, value, GROUP) for name, value in BUILT_IN.items()}
    for entry in entry_points(group=GROUP) if plug_ins else ():
        entries.setdefault(entry.name, entry)
    return entries


def _load(name: str) -> type[Backend]:
    entries = _entries(plug_ins=name not in BUILT_IN)  # Finding them reads every package.
    if name not in entries:
        raise unknown("backend", name, entries)
    try:
        kind = entries[name].load()
    except Exception as error:
        raise UsageError(
            f"The backend {name!r} does not load ({summarise(error)}): repair or uninstall the "
            f"package that provides {entries[name].value}."
        ) from error
    if not (isinstance(kind, type) and issubclass(kind, Backend)):
        raise UsageError(f"{entries[name].value} must be a subclass of toolkit.backends.Backend.")
    return kind
