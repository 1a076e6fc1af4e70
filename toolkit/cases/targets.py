"""From what a user names (a family, suite, file, `Case` or a list of them) to cases."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import nn

from toolkit.cases.case import Case, input_tensors, made_from, with_distribution
from toolkit.cases.catalog import FAMILIES, SUITES, build_case, suite_cases
from toolkit.cases.distributions import DISTRIBUTIONS, SMALL_ACTIVATIONS, is_signal
from toolkit.cases.files import load_case
from toolkit.cases.snapshot import freeze
from toolkit.errors import UsageError, unknown
from toolkit.specs import parse_spec, parse_value

Target = Case | str | os.PathLike[str] | Iterable[Any]


def resolve(target: Target, seed: int = 0, training: bool = False) -> list[Case]:
    if isinstance(target, Case):
        return [target]
    if isinstance(target, os.PathLike):
        return [_file_case(target, seed, training)]
    if isinstance(target, str):
        return _named_cases(target, seed, training)
    if isinstance(target, Iterable) and not callable(target) and not hasattr(target, "shape"):
        return [case for item in target for case in resolve(item, seed, training)]
    raise UsageError(
        f"Cannot run a {type(target).__name__}: pass a family, a suite, a case file, or a model "
        "with its inputs as Case(model, (x,))."
    )


def stressed(case: Case) -> list[Case]:
    """The case as given, then under each other distribution, if it has data to redraw."""
    if not any(is_signal(tensor) for tensor in input_tensors(case)):
        return [case]
    others = [name for name in DISTRIBUTIONS if name != case._origin.distribution]
    if freeze(case).biases:
        others.append(SMALL_ACTIVATIONS)
    return [case, *(with_distribution(case, name) for name in others)]


def _named_cases(text: str, seed: int, training: bool) -> list[Case]:
    if text in SUITES:
        return suite_cases(text, seed=seed)
    if text in FAMILIES:
        return suite_cases("core", (text,), seed)
    family, slash, _ = text.partition("/")
    if Path(text).expanduser().is_file() or text.endswith(".py"):
        return [_file_case(text, seed, training)]
    if slash and family in FAMILIES:
        named = {case.name: case for s in SUITES for case in suite_cases(s, (family,), seed)}
        if text not in named:
            raise unknown("case", text, named)
        return [named[text]]
    if Path(text).is_dir():
        raise UsageError(f"{text} is a folder: name the case files in it, as {Path(text)}/*.py.")
    family, options = parse_spec(text)
    if family not in FAMILIES:
        if family in SUITES:
            raise UsageError(f"The suite {family} takes no parameters: give them to a family.")
        raise unknown("family or suite", family, FAMILIES + SUITES)
    params = {"seed": seed} | {key: parse_value(value) for key, value in options.items()}
    return [build_case(family, text, **params)]


def _file_case(path: str | os.PathLike[str], seed: int, training: bool) -> Case:
    case = load_case(path, seed=seed)
    if training and isinstance(case.model, nn.Module):
        # A file cannot choose its mode. Batch norm must train; dropout stays off to be judged.
        for module in case.model.modules():
            if hasattr(module, "track_running_stats"):
                module.train()
        return made_from(case, case._origin)
    return case
