"""The trials of a sweep, each with the columns that say what it is."""

import hashlib
import json
from collections import Counter
from dataclasses import dataclass
from typing import Any

from toolkit.backends.contract import Backend
from toolkit.cases.case import Case, content_hash, input_names, input_tensors
from toolkit.measure.subject import Subject
from toolkit.precisions import Precision
from toolkit.specs import format_spec
from toolkit.store.schema import Record


@dataclass(frozen=True, eq=False)
class Trial:
    subject: Subject
    backend: Backend
    precision: Precision
    identity: Record

    @property
    def label(self) -> str:
        backend = format_spec(self.backend.name, self.backend.options)
        return f"{self.identity['case']} {backend} {self.precision.name}"


@dataclass(frozen=True)
class Recipe:
    """How every case of a sweep is run."""

    mode: str
    steps: int
    lr: float
    threads: int


def plan(
    cases: list[Case], backends: list[Backend], precisions: list[Precision], recipe: Recipe
) -> list[Trial]:
    """Case by case, so that a worker needs one reference at a time. Repeats are dropped."""
    trials: dict[str, Trial] = {}
    names = _Names()
    training = {"steps": recipe.steps, "lr": recipe.lr} if recipe.mode == "train" else {}
    for case in cases:
        subject = Subject.of(case, recipe.mode, recipe.steps, recipe.lr)
        origin = case._origin
        described = {
            "family": origin.family,
            "params": {**origin.params, **_input_description(case), **training},
            "distribution": origin.distribution,
            "seed": origin.seed,
        }
        case_key = _hash(described, _content(case))
        named = {"case": names.unique(case, case_key), "case_key": case_key}
        for precision in precisions:
            for backend in backends:
                how = {
                    "backend": backend.name,
                    "options": backend.options,
                    "precision": precision.name,
                    "mode": recipe.mode,
                    "threads": recipe.threads,
                }
                key = _hash(case_key, how)
                identity = described | named | how | {"trial_key": key}
                trials.setdefault(key, Trial(subject, backend, precision, identity))
    return list(trials.values())


class _Names:
    """Numbers different cases that share a name, so that a table tells them apart."""

    def __init__(self) -> None:
        self._given: dict[str, str] = {}
        self._uses: Counter[tuple[str, str]] = Counter()

    def unique(self, case: Case, key: str) -> str:
        if key not in self._given:
            self._uses[use := (case.name, case._origin.distribution)] += 1
            self._given[key] = case.name + (f" #{n}" if (n := self._uses[use]) > 1 else "")
        return self._given[key]


def _input_description(case: Case) -> dict[str, Any]:
    shapes = zip(input_names(case), input_tensors(case), strict=True)
    described: dict[str, Any] = {"inputs": {name: list(t.shape) for name, t in shapes}}
    if case.dynamic:
        described["dynamic"] = {name: vars(span) for name, span in case.dynamic.items()}
    return described


def _content(case: Case) -> str:
    """Seeded draws differ in the last bit between processors, so a recipe stands for its data.

    It does so only while the case is as it was made: its user may have changed the weights since.
    """
    content = content_hash(case)
    return "" if content == case._origin.content else content


def _hash(*parts: Any) -> str:
    text = json.dumps(parts, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:20]
