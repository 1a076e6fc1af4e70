"""From what a user names (a family, suite, file, `Case` or a list of them) to cases."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram

from toolkit.base.errors import UsageError, unknown
from toolkit.base.limits import DEFAULT_LIMITS, MAX_CASE_BYTES, Limits
from toolkit.base.specs import parse_spec, parse_value
from toolkit.cases import models
from toolkit.cases.case import Case, with_distribution
from toolkit.cases.catalog import (
    FAMILIES,
    SUITES,
    CaseFactory,
    Grid,
    case_factory,
    family_kinds,
    grid_factories,
    suite_factories,
)
from toolkit.cases.description import stresses
from toolkit.cases.distributions import DISTRIBUTIONS, SMALL_ACTIVATIONS
from toolkit.cases.files import CaseFile
from toolkit.cases.footprint import require_fit
from toolkit.cases.frozen import FrozenCase
from toolkit.cases.model_target import ModelTarget
from toolkit.cases.named_model import PathLike, read_named_model
from toolkit.model.exported import is_exported

Target = Case | ExportedProgram | str | os.PathLike[str] | Iterable[Any]


def load_case(
    path: PathLike,
    *,
    seed: int = 0,
    max_case_bytes: int = MAX_CASE_BYTES,
    data: PathLike | None = None,
    metric: str | None = None,
) -> Case:
    """Load a case file, an `.onnx` or `.pt2` file, `hf:NAME` or a row's `target`, in this process.

        load_case("hf:microsoft/resnet-50:batch=4", data="photos/", metric="accuracy")

    A case file's code runs, seeded. The model comes back in eval mode. `data` and `metric` are
    as `--data` and `--metric` of `opgauge sweep`.
    """
    limits = Limits(case_bytes=max_case_bytes)
    if isinstance(path, str) and _names_one_case(path):
        (make,) = _named_factories(path, seed, False, limits)
        return using(make, data, metric, None)()
    model = read_named_model(path) or read_named_model(Path(path))
    assert model
    return ModelTarget.of(model.using(data, metric), seed, False, limits)()


def _names_one_case(text: str) -> bool:
    """Whether the text is a built-in case, or a case under another distribution."""
    plain, _, distribution = text.rpartition("@")
    if os.path.isfile(text):  # noqa: PTH113  Path's own raises for a long name.
        return False
    if plain and distribution in (*DISTRIBUTIONS, SMALL_ACTIVATIONS):
        return plain not in (*FAMILIES, *SUITES)
    built_in = (*(f"{family}{mark}" for family in FAMILIES for mark in "/:"), f"{models.SUITE}/")
    return text.startswith(built_in) and not read_named_model(text)


def using(
    make: CaseFactory, data: PathLike | None, metric: str | None, reference: PathLike | None
) -> CaseFactory:
    """The factory of the same model with this data, metric and reference."""
    given = {"data": data, "metric": metric, "reference": reference}
    if not (names := [name for name, value in given.items() if value is not None]):
        return make
    if not isinstance(make, ModelTarget):
        raise UsageError(
            f"--{names[0]} is for a case file, an .onnx or .pt2 file, or hf:NAME: sweep other "
            f"targets without it. In Python, write tk.Case(model, (x,), {names[0]}=...)."
        )
    return replace(make, model=make.model.using(data, metric, reference))


def resolve(target: Target, seed: int = 0, training: bool = False) -> list[Case]:
    return [make() for make in factories(target, seed, training)]


def factories(
    target: Target | Grid, seed: int = 0, training: bool = False, limits: Limits = DEFAULT_LIMITS
) -> list[CaseFactory]:
    """One function for each case, so that a sweep can count its cases and hold one at a time."""
    if is_exported(target):
        target = Case(target)  # type: ignore[arg-type]
    if isinstance(target, Case):
        require_fit(target, limits)
        return [lambda: target]
    if isinstance(target, Grid):
        return grid_factories(target.family, dict(target.params), limits, seed)
    if isinstance(target, os.PathLike) and (model := read_named_model(target)):
        return [ModelTarget.of(model, seed, training, limits)]
    if isinstance(target, str):
        return _named_factories(target, seed, training, limits)
    if isinstance(target, Iterable) and is_list(target):
        return [make for item in target for make in factories(item, seed, training, limits)]
    raise UsageError(
        f"Cannot run a {type(target).__name__}: pass a family, a suite, a model's file, hf:NAME, "
        "or a model with its inputs as Case(model, (x,))."
    )


def is_list(target: Any) -> bool:
    many = isinstance(target, Iterable) and not isinstance(target, str)
    return many and not callable(target) and not hasattr(target, "shape")


def redrawn(make: CaseFactory, distribution: str) -> CaseFactory:
    """The factory of the same case with its inputs drawn from this distribution."""
    if isinstance(make, CaseFile):
        return replace(make, distributions=(*make.distributions, distribution))
    return lambda: with_distribution(make(), distribution)


def stressed(case: Case) -> list[Case]:
    """The case, and then each variant of it that `stress` adds."""
    return [case, *(with_distribution(case, d) for d in stresses(case, FrozenCase.of(case)))]


def _named_factories(text: str, seed: int, training: bool, limits: Limits) -> list[CaseFactory]:
    if text in SUITES:
        return list(suite_factories(text, FAMILIES, seed, limits).values())
    if text in FAMILIES:
        return list(suite_factories("core", (text,), seed, limits).values())
    plain, at, distribution = text.rpartition("@")
    is_redrawn = at and distribution in (*DISTRIBUTIONS, SMALL_ACTIVATIONS)
    if is_redrawn and not os.path.isfile(text):  # noqa: PTH113  Path's own raises for a long name.
        return [
            redrawn(make, distribution) for make in _named_factories(plain, seed, training, limits)
        ]
    if model := read_named_model(text):
        return [ModelTarget.of(model, seed, training, limits)]
    family, slash, _ = text.partition("/")
    if slash and family in (*FAMILIES, models.SUITE):
        suites = (suite_factories(suite, FAMILIES, seed, limits) for suite in SUITES)
        named = {k: v for suite in suites for k, v in suite.items() if k.startswith(f"{family}/")}
        if text not in named:
            raise unknown("case", text, named)
        return [named[text]]
    if os.path.isdir(text):  # noqa: PTH112
        if Path(text, "config.json").is_file():
            raise UsageError(f"{text} is a folder with a Hugging Face model: name it as hf:{text}.")
        raise UsageError(f"{text} is a folder: name the case files in it, as {Path(text)}/*.py.")
    family, options = parse_spec(text)
    if family not in FAMILIES:
        if family in SUITES:
            raise UsageError(f"The suite {family} takes no parameters: give them to a family.")
        raise unknown("family or suite", family, FAMILIES + SUITES)
    kinds = family_kinds(family)
    params = {"seed": seed} | {k: parse_value(t, kinds.get(k, ())) for k, t in options.items()}
    return [case_factory(family, text, params, limits, text)]
