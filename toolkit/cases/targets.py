"""From what a user names (a family, suite, file, `Case` or a list of them) to cases."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from toolkit.base.errors import UsageError, unknown
from toolkit.base.limits import USUAL, Limits
from toolkit.base.specs import parse_spec, parse_value
from toolkit.cases.case import Case, input_tensors, with_distribution
from toolkit.cases.catalog import (
    FAMILIES,
    SUITES,
    Grid,
    Maker,
    case_maker,
    family_kinds,
    grid_makers,
    suite_makers,
)
from toolkit.cases.distributions import DISTRIBUTIONS, SMALL_ACTIVATIONS, is_signal
from toolkit.cases.files import CaseFile
from toolkit.cases.footprint import require_fit
from toolkit.cases.snapshot import freeze

Target = Case | str | os.PathLike[str] | Iterable[Any]


def resolve(target: Target, seed: int = 0, training: bool = False) -> list[Case]:
    return [make() for make in makers(target, seed, training)]


def makers(
    target: Target | Grid, seed: int = 0, training: bool = False, limits: Limits = USUAL
) -> list[Maker]:
    """A function for each case that makes it, so that a sweep can count first and hold one."""
    if isinstance(target, Case):
        require_fit(target, limits)
        return [lambda: target]
    if isinstance(target, Grid):
        return grid_makers(target.family, dict(target.params), limits, seed)
    if isinstance(target, os.PathLike):
        return [_file_maker(target, seed, training, limits)]
    if isinstance(target, str):
        return _named_makers(target, seed, training, limits)
    if is_list(target):
        return [make for item in target for make in makers(item, seed, training, limits)]
    raise UsageError(
        f"Cannot run a {type(target).__name__}: pass a family, a suite, a case file, or a model "
        "with its inputs as Case(model, (x,))."
    )


def is_list(target: Any) -> bool:
    many = isinstance(target, Iterable) and not isinstance(target, str)
    return many and not callable(target) and not hasattr(target, "shape")


def variants(make: Maker, stress: bool) -> Iterator[tuple[Maker, Case]]:
    """The case and, with `stress`, each redrawing of it, beside what makes that one again."""
    case = make()
    yield make, case
    for distribution in _stresses(case) if stress else ():
        yield _under(make, distribution), with_distribution(case, distribution)


def stressed(case: Case) -> list[Case]:
    return [variant for _, variant in variants(lambda: case, stress=True)]


def _stresses(case: Case) -> list[str]:
    """The distributions other than the case's own, if it has data to redraw."""
    if not any(is_signal(tensor) for tensor in input_tensors(case)):
        return []
    others = (*DISTRIBUTIONS, SMALL_ACTIVATIONS) if freeze(case).biases else DISTRIBUTIONS
    return [name for name in others if name != case._origin.distribution]


def _under(make: Maker, distribution: str) -> Maker:
    if isinstance(make, CaseFile):
        return replace(make, distributions=(*make.distributions, distribution))
    return lambda: with_distribution(make(), distribution)


def _named_makers(text: str, seed: int, training: bool, limits: Limits) -> list[Maker]:
    if text in SUITES:
        return list(suite_makers(text, FAMILIES, seed, limits).values())
    if text in FAMILIES:
        return list(suite_makers("core", (text,), seed, limits).values())
    if _is_file(text) or text.endswith(".py"):
        return [_file_maker(text, seed, training, limits)]
    plain, at, distribution = text.rpartition("@")
    if at and distribution in (*DISTRIBUTIONS, SMALL_ACTIVATIONS):
        return [_under(make, distribution) for make in _named_makers(plain, seed, training, limits)]
    family, slash, _ = text.partition("/")
    if slash and family in FAMILIES:
        named = {k: v for s in SUITES for k, v in suite_makers(s, (family,), seed, limits).items()}
        if text not in named:
            raise unknown("case", text, named)
        return [named[text]]
    if os.path.isdir(text):  # noqa: PTH112  Path's own raises for a long name.
        raise UsageError(f"{text} is a folder: name the case files in it, as {Path(text)}/*.py.")
    family, options = parse_spec(text)
    if family not in FAMILIES:
        if family in SUITES:
            raise UsageError(f"The suite {family} takes no parameters: give them to a family.")
        raise unknown("family or suite", family, FAMILIES + SUITES)
    kinds = family_kinds(family)
    params = {"seed": seed} | {k: parse_value(t, kinds.get(k, ())) for k, t in options.items()}
    return [case_maker(family, text, params, limits, text)]


def _is_file(text: str) -> bool:
    try:
        return Path(text).expanduser().is_file()
    except OSError:  # A family with many parameters is too long for a file's name.
        return False


def _file_maker(path: str | os.PathLike[str], seed: int, training: bool, limits: Limits) -> Maker:
    file = Path(path).expanduser().absolute()  # An earlier file may change the working directory.
    return CaseFile(file, seed, training, limits)
