"""The job that finds what this machine can run. Unlike the dashboard, it imports torch."""

import importlib
import inspect
import types
import typing
from typing import Any

import torch

from toolkit.backends.availability import gpu_count, probe
from toolkit.backends.contract import option_choices, option_defaults, option_kinds
from toolkit.backends.registry import backend_names, find_backend
from toolkit.base.errors import UsageError
from toolkit.base.limits import DEFAULT_LIMITS
from toolkit.base.settings import DEFAULTS, MODES
from toolkit.base.specs import kind_of, parameter_kinds
from toolkit.cases import catalog, families, models
from toolkit.cases.data import METRICS
from toolkit.cases.distributions import DISTRIBUTIONS
from toolkit.jobs.capabilities import BackendCapabilities, Capabilities, Device, Family, Parameter
from toolkit.runner import machine
from toolkit.runner.progress import Progress


def survey(report: Progress | None = None) -> Capabilities:
    modules = {n: importlib.import_module(f"{families.__name__}.{n}") for n in catalog.FAMILIES}
    names = [*(f"cuda:{index}" for index in range(gpu_count())), "cpu"]
    devices = {name: _device(torch.device(name)) for name in names}
    if "cuda:1" in devices:  # A sweep then uses every GPU unless it is told otherwise.
        devices = {"cuda": devices["cuda:0"]} | devices
    return Capabilities(
        {name: describe_family(module) for name, module in modules.items()},
        tuple(s for s in catalog.SUITES if any(s in module.SUITES for module in modules.values())),
        devices,
        dict(DEFAULTS),
        tuple(models.model_factories(0, DEFAULT_LIMITS)),
        METRICS,
    )


def describe_family(module: types.ModuleType) -> Family:
    named = [params for suite in module.SUITES.values() for params in suite.values()]
    parameters = []
    for name, argument in inspect.signature(module.build, eval_str=True).parameters.items():
        default = argument.default
        seen = [default, *(params[name] for params in named if name in params)]
        listed = DISTRIBUTIONS if name == "distribution" else _literals(argument.annotation)
        examples = tuple(dict.fromkeys(listed or seen))
        kinds = parameter_kinds(argument.annotation, default)
        parameters.append(Parameter(name, kinds, default, examples, closed=bool(listed)))
    # Every family takes the distribution first; a form is better begun with its own parameters.
    parameters.sort(key=lambda parameter: parameter.name == "distribution")
    summary = (inspect.getdoc(module) or "").partition("\n")[0]
    return Family(summary, tuple(parameters), module.SUITES)


def _literals(annotation: Any) -> tuple[Any, ...]:
    return typing.get_args(annotation) if typing.get_origin(annotation) is typing.Literal else ()


def _device(device: torch.device) -> Device:
    return Device(
        {name: _backend(name, device) for name in backend_names()},
        {mode: machine.default_backends(device, mode) for mode in MODES},
        {mode: machine.default_precisions(device, mode) for mode in MODES},
    )


def _backend(name: str, device: torch.device) -> BackendCapabilities:
    try:
        backend = find_backend(name)
    except UsageError as error:
        return BackendCapabilities(problem=str(error))
    options, kinds = [], option_kinds(type(backend))
    choices = option_choices(type(backend))
    for option, default in option_defaults(type(backend)).items():
        kind = kind_of(default)
        if kind == "none":  # The default does not say what else it takes.
            options.append(Parameter(option, kinds[option], None))
        elif kind != "other":
            listed = choices.get(option, ())
            examples = listed or (default,)
            options.append(Parameter(option, kinds[option], default, examples, bool(listed)))
    found = probe(backend, device)
    return BackendCapabilities(
        tuple(options), backend.differentiable, found.problem, found.builds_only, backend.reads_onnx
    )
