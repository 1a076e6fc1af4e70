"""Cases by name: families, suites and parameter grids."""

import importlib
import inspect
import itertools
import pkgutil
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch

from toolkit import trees
from toolkit.cases import families
from toolkit.cases.case import Case, Origin, made_from
from toolkit.cases.files import seeded
from toolkit.errors import UsageError, require_count, unknown
from toolkit.specs import format_spec

FAMILIES = tuple(module.name for module in pkgutil.iter_modules(families.__path__))
SUITES = ("quick", "core")


def grid(family: str, **params: Any) -> list[Case]:
    """One case of `family` for each combination of the parameters given as lists.

        grid("conv3d", stride=[1, 2], padding=["SAME", (2, 3, 3)], shape=(1, 3, 8, 32, 32))

    A tuple is one value. Every family also takes `distribution` and `seed`.
    """
    axes = [value if isinstance(value, list | range) else [value] for value in params.values()]
    for name, axis in zip(params, axes, strict=True):
        if not axis:
            raise UsageError(f"The list for {name} is empty: give at least one value.")
    combinations = (dict(zip(params, values, strict=True)) for values in itertools.product(*axes))
    return [build_case(family, format_spec(family, values), **values) for values in combinations]


def suite_cases(suite: str, names: tuple[str, ...] = FAMILIES, seed: int = 0) -> list[Case]:
    return [
        build_case(family, f"{family}/{label}", seed=seed, **params)
        for family in names
        for label, params in _family(family).SUITES[suite].items()
    ]


def build_case(family: str, name: str, /, seed: int = 0, **params: Any) -> Case:
    build = _family(family).build
    defaults = {key: p.default for key, p in inspect.signature(build).parameters.items()}
    for key in params.keys() - defaults.keys():
        raise unknown(f"{family} parameter", key, [*defaults, "seed"])
    require_count("seed", seed, least=0)
    try:
        with seeded(seed):
            case = build(**params)
        _dry_run(case)
    except (ValueError, RuntimeError) as error:
        reason = " ".join(str(error).split())
        stop = "" if reason.endswith((".", "?")) else "."
        raise UsageError(f"Cannot build {name}: {reason}{stop}") from None
    settled = defaults | params
    distribution = settled.pop("distribution")
    return made_from(replace(case, name=name), Origin(family, settled, distribution, seed))


def _family(name: str) -> ModuleType:
    if name not in FAMILIES:
        raise unknown("family", name, FAMILIES)
    return importlib.import_module(f"{families.__name__}.{name}")


def _dry_run(case: Case) -> None:
    """Let the op check its arguments, on tensors that hold no data."""
    assert isinstance(case.model, torch.nn.Module)
    weights = {name: weight.to("meta") for name, weight in case.model.named_parameters()}
    args = trees.map_tensors(lambda tensor: tensor.to("meta"), case.args)
    with torch.no_grad():
        torch.func.functional_call(case.model, weights, args)
