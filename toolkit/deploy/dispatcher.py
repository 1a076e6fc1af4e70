"""Sending each call to an artifact that is right for it, and compiling one when there is none."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from toolkit.base.errors import UsageError
from toolkit.deploy import internals
from toolkit.deploy.artifact import Artifact, Route, process_lock
from toolkit.deploy.building import Builder
from toolkit.deploy.reach import CapturedState
from toolkit.deploy.request import Request, route_key
from toolkit.deploy.settings import Settings, Traits
from toolkit.deploy.sizes import Sizes
from toolkit.deploy.source import Original, Replica, needs_casts
from toolkit.model import trees
from toolkit.model.shapes import align_ranges

_MOST_ROUTES = 4096
# Flags, dtypes and sizes seldom add up to this many, so something changes on every call.
_SUSPICIOUS_COMPILES = 16


class _Thread(threading.local):
    runs_plainly = False


this_thread = _Thread()


@contextlib.contextmanager
def plainly() -> Iterator[None]:
    """Run whatever is decorated as plain PyTorch, in this thread."""
    before, this_thread.runs_plainly = this_thread.runs_plainly, True
    try:
        yield
    finally:
        this_thread.runs_plainly = before


class Dispatcher:
    def __init__(self, function: Callable[..., Any], settings: Settings) -> None:
        self._function, self.settings = function, settings
        self.name = getattr(function, "__qualname__", type(function).__name__)
        self.compiles = 0
        # One call at a time: TensorRT contexts and CUDA graphs each have one set of buffers.
        self._lock = threading.RLock()
        self._sizes: dict[Hashable, Sizes] = {}
        self._sources: dict[Traits, Original | Replica] = {}
        self._artifacts: dict[Hashable, list[Artifact]] = {}
        self._routes: dict[Hashable, Route] = {}
        self._cause = ""

    def refresh(self) -> None:
        with self._lock:
            self._sources, self._artifacts, self._routes = {}, {}, {}

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors, spec = trees.flatten((args, kwargs))
        key = route_key(spec, tensors)
        with self._lock:
            this_thread.runs_plainly, grad = True, torch.is_grad_enabled()
            internals.set_grad_enabled(False)
            try:
                for source in self._sources.values():
                    if not source.is_current():
                        self._catch_up(source)
                if route := self._routes.get(key):
                    return self._follow(route, args, kwargs, tensors)
                with process_lock, internals.shared_inductor_cache():
                    before = self.compiles
                    route = self._find_route(key, spec, tensors, args, kwargs)
                    return self._follow(route, args, kwargs, tensors, self.compiles > before)
            finally:
                this_thread.runs_plainly = False
                internals.set_grad_enabled(grad)

    def _follow(
        self, route: Route, args: Any, kwargs: Any, tensors: list[Tensor], counted: bool = False
    ) -> Any:
        artifact = route.artifact
        graphs = internals.graphs_compiled() if artifact.may_recompile else None
        if route.guarded:
            with artifact.context():
                result = artifact.call(args, kwargs, tensors, route.prepares)
        else:
            result = artifact.call(args, kwargs, tensors, route.prepares)
        if graphs is not None and internals.graphs_compiled() != graphs:
            self._note_recompile(artifact, counted)
        return result

    def _note_recompile(self, artifact: Artifact, counted: bool) -> None:
        artifact.spare_compiles -= 1
        if not counted:
            self._count("something that the model reads (TORCH_LOGS=recompiles names it)")
        if artifact.spare_compiles <= 0:  # Dynamo is about to give up on it and run eagerly.
            self._routes = {k: r for k, r in self._routes.items() if r.artifact is not artifact}

    def _catch_up(self, source: Original | Replica) -> None:
        with torch.inference_mode(False), torch.no_grad():
            if cause := source.catch_up():
                self._cause = cause
                self.refresh()

    def _find_route(
        self, key: Hashable, spec: trees.Spec, tensors: list[Tensor], args: Any, kwargs: Any
    ) -> Route:
        names = trees.argument_names(self._function, args, kwargs)
        declared = align_ranges(self.settings.dynamic, names, tensors)
        known = next(iter(self._sources.values()), None)
        reach = known.watch.reach if known else CapturedState(self._function)
        request = Request(spec, tensors, _device(tensors, reach))
        kind = request.kind()
        sizes = self._sizes.setdefault(kind, Sizes(request.shapes, declared))
        built = self._artifacts.setdefault(kind, [])
        # The last spare compile is kept for the calls that already lead to an artifact.
        usable = (a for a in built if a.spare_compiles > 1 and a.serves(request))
        if (artifact := next(usable, None)) is None:
            try:
                artifact = self._compile(request, reach, sizes, first=not built)
            except BaseException:
                if not built:  # Inputs that the model rejects say nothing about which axes vary.
                    del self._sizes[kind]
                raise
            built.append(artifact)
            self._count(self._cause or "an argument")
            self._cause = ""
        if len(self._routes) >= _MOST_ROUTES:
            self._routes.clear()
        route = self._routes[key] = artifact.route(request)
        return route

    def _compile(
        self, request: Request, reach: CapturedState, sizes: Sizes, first: bool
    ) -> Artifact:
        backend, precision = self.settings.backend_on(request.device), self.settings.precision
        traits = Traits.of(backend, request.device)
        if traits not in self._sources:
            with torch.inference_mode(False), torch.no_grad():
                self._sources[traits] = (
                    Original(self._function, precision)
                    if traits.follows_python and not needs_casts(reach, precision)
                    else Replica(self._function, precision, traits.live_weights)
                )
        builder = Builder(self._sources[traits], backend, traits, precision, request)
        sizes.note(request.shapes)
        *dynamic, static = sizes.candidates(request.shapes, traits.reserves_for_range, first)
        for ranges in dynamic:
            # Failing for a range is no reason to fail the call, whose own shape may compile.
            with contextlib.suppress(UsageError, RuntimeError):
                if (artifact := builder.build(ranges)).serves(request):
                    return artifact
        artifact = builder.build(static)
        sizes.stays_static |= bool(dynamic) and not any(1 in shape for shape in request.shapes)
        return artifact

    def _count(self, cause: str) -> None:
        self.compiles += 1
        if self.compiles == _SUSPICIOUS_COMPILES:
            warnings.warn(
                f"{self.name} has been compiled {self.compiles} times, now because {cause} "
                "changed: keep that fixed, or pass it in as a tensor.",
                stacklevel=2,
            )


def _device(tensors: list[Tensor], reach: CapturedState) -> torch.device:
    """Where the call computes, once its weights are known to be real."""
    if any(map(is_lazy, reach.tensors)):
        raise UsageError("The model has lazy layers: call it once before decorating it.")
    devices = [tensor.device for tensor in (*tensors, *reach.tensors)]
    if any(device.type == "meta" for device in devices):
        raise UsageError("There are tensors on the meta device: load their data first.")
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
