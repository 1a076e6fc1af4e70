"""Runs an ONNX file for `inference`, converted and compiled as in a sweep."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from toolkit.backends.contract import Unsupported
from toolkit.backends.registry import ONNX_BASELINE, find_backend
from toolkit.base.errors import UsageError
from toolkit.base.precisions import FP32, Precision
from toolkit.cases.case import Case
from toolkit.cases.frozen import FrozenCase
from toolkit.deploy.settings import InferenceSettings
from toolkit.model import trees
from toolkit.model.onnx_graph import OnnxGraph
from toolkit.precision.cast import stored_dtype
from toolkit.trial.onnx_cache import OnnxCache


def compiled_graph(graph: OnnxGraph, settings: InferenceSettings) -> Callable[..., Any]:
    """Return a function that compiles the graph for each new set of input shapes."""
    precision, lock = settings.precision or FP32, threading.Lock()
    if precision.calibrator and settings.calibration is None:
        raise UsageError(f"{precision.name} needs some typical batches: pass calibration=.")
    runs: dict[object, Callable[..., Any]] = {}

    def run(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(graph.names_in(args, kwargs), (*args, *kwargs.values()), strict=True))
        inputs = {name: given[name] for name in graph.inputs}
        key = tuple((tensor.shape, tensor.dtype, tensor.device) for tensor in inputs.values())
        held = {n: t.to(stored_dtype(t.dtype, precision.storage)) for n, t in inputs.items()}
        with lock:
            if key not in runs:
                case = Case(graph, kwargs=inputs, calibration=settings.calibration)
                runs[key] = _compile(case, settings, precision)
            # A runtime may write its next result over this one.
            tensors, spec = trees.flatten(runs[key](**held))
            return trees.unflatten(spec, [tensor.clone() for tensor in tensors])

    return run


def _compile(case: Case, settings: InferenceSettings, precision: Precision) -> Callable[..., Any]:
    device: torch.device = trees.flatten(case.kwargs)[0][0].device
    backend = settings.backend_on(device) if settings.backend else find_backend(ONNX_BASELINE)
    cache = OnnxCache(FrozenCase.of(case), device)
    try:
        cache.require(backend, precision)
        if precision.quantised:
            cache.calibrate(backend, precision, lambda: None)
        run = cache.compile(backend, cache.oracle(precision).prepare(precision).program()).run
    except Unsupported as error:
        raise UsageError(str(error)) from error
    assert run  # `backend_on` refuses a backend that only builds.
    return run
