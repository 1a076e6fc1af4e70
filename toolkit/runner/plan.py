"""The trials of a sweep, each with the columns that say what it is."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from toolkit.backends.contract import Backend
from toolkit.cases.case import (
    Case,
    content_hash,
    contents,
    input_names,
    input_tensors,
    with_distribution,
)
from toolkit.cases.catalog import Maker
from toolkit.cases.fingerprint import particulars, short_hash
from toolkit.cases.sources import Code, code_behind
from toolkit.cases.targets import stresses, under
from toolkit.errors import UsageError
from toolkit.limits import USUAL, Limits
from toolkit.measure.subject import Subject
from toolkit.precisions import Precision
from toolkit.specs import format_spec
from toolkit.store.schema import Record


@dataclass(frozen=True)
class Recipe:
    """How every case of a sweep is run."""

    mode: str
    steps: int
    lr: float
    threads: int


@dataclass(frozen=True, eq=False)
class PlannedCase:
    """A case without its tensors, which are made again when its turn comes."""

    make: Maker
    recipe: Recipe
    columns: Record
    content: str
    code: Code

    def subject(self) -> Subject:
        case = self.make()
        if _described(case, self.recipe) != {k: self.columns[k] for k in _DESCRIBING}:
            raise UsageError(f"{case.name} changed while the sweep ran: run it again.")
        return Subject.of(case, self.recipe.mode, self.recipe.steps, self.recipe.lr)


@dataclass(frozen=True, eq=False)
class Trial:
    case: PlannedCase
    backend: Backend
    precision: Precision

    @property
    def identity(self) -> Record:
        how = {
            "backend": self.backend.name,
            "options": self.backend.options,
            "precision": self.precision.name,
            "mode": self.case.recipe.mode,
            "threads": self.case.recipe.threads,
        }
        key = short_hash(self.case.columns["case_key"], how)
        return self.case.columns | how | {"trial_key": key}

    @property
    def label(self) -> str:
        backend = format_spec(self.backend.name, self.backend.options)
        return f"{self.case.columns['case']} {backend} {self.precision.name}"


_DESCRIBING = ("family", "params", "distribution", "seed")


def plan(
    makers: Sequence[Maker],
    backends: Sequence[Backend],
    precisions: Sequence[Precision],
    recipe: Recipe,
    stress: bool = False,
    limits: Limits = USUAL,
) -> list[Trial]:
    """Case by case, so that a worker needs one reference at a time. Repeats are dropped."""
    trials: dict[str, Trial] = {}
    names, per_case = _Names(), len(backends) * len(precisions)
    limits.require_trials(len(makers) * per_case)
    for count, (make, case) in enumerate(_cases(makers, stress), start=1):
        limits.require_trials(count * per_case)
        planned = _planned(make, case, recipe, names)
        del case
        for precision in precisions:
            for backend in backends:
                trial = Trial(planned, backend, precision)
                trials.setdefault(trial.identity["trial_key"], trial)
    return list(trials.values())


def _cases(makers: Sequence[Maker], stress: bool) -> Iterator[tuple[Maker, Case]]:
    for make in makers:
        if len(makers) == 1:  # A lone model is kept, since loading it can be slow.
            make = functools.cache(make)
        case = make()
        yield make, case
        for distribution in stresses(case) if stress else ():
            yield under(make, distribution), with_distribution(case, distribution)
        del case


def _planned(make: Maker, case: Case, recipe: Recipe, names: "_Names") -> PlannedCase:
    subject = Subject.of(case, recipe.mode, recipe.steps, recipe.lr)
    described, content = _described(case, recipe), content_hash(case)
    # Seeded draws differ in the last bit between processors, so a recipe stands for its data. It
    # does so only while the case is as it was made: its user may have changed the weights since.
    as_made = content == case._origin.content
    exact = short_hash(content, particulars(contents(case)))
    key = names.key(short_hash(described, "" if as_made else content), "" if as_made else exact)
    named = {"case": names.unique(case, key), "case_key": key}
    columns = described | named | {"target": case._origin.target if as_made else ""}
    return PlannedCase(make, recipe, columns, exact, code_behind(subject.snapshot.sources))


def _described(case: Case, recipe: Recipe) -> Record:
    origin = case._origin
    training = {"steps": recipe.steps, "lr": recipe.lr} if recipe.mode == "train" else {}
    return {
        "family": origin.family,
        "params": {**origin.params, **_input_description(case), **training},
        "distribution": origin.distribution,
        "seed": origin.seed,
    }


def _input_description(case: Case) -> dict[str, Any]:
    shapes = zip(input_names(case), input_tensors(case), strict=True)
    described: dict[str, Any] = {"inputs": {name: list(t.shape) for name, t in shapes}}
    if case.dynamic:
        described["dynamic"] = {name: vars(span) for name, span in case.dynamic.items()}
    return described


class _Names:
    """Numbers different cases that share a name, so that a table tells them apart."""

    def __init__(self) -> None:
        self._given: dict[str, str] = {}
        self._uses: Counter[tuple[str, str]] = Counter()
        self._first: dict[str, str] = {}

    def key(self, usual: str, exact: str) -> str:
        """A case that differs from an earlier one only in its particulars is no repeat of it."""
        return usual if self._first.setdefault(usual, exact) == exact else short_hash(usual, exact)

    def unique(self, case: Case, key: str) -> str:
        if key not in self._given:
            self._uses[use := (case.name, case._origin.distribution)] += 1
            self._given[key] = case.name + (f" #{n}" if (n := self._uses[use]) > 1 else "")
        return self._given[key]
