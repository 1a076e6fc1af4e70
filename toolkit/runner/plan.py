"""The trials of a sweep, each with the columns that say what it is."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from toolkit.backends.contract import Backend
from toolkit.base.errors import UsageError
from toolkit.base.precisions import Precision
from toolkit.base.rows import Record
from toolkit.base.settings import Settings
from toolkit.base.specs import format_spec
from toolkit.cases.catalog import CaseFactory
from toolkit.cases.description import Description, describe, input_params
from toolkit.cases.files import CaseFile
from toolkit.cases.frozen import FrozenCase
from toolkit.cases.sources import code_behind
from toolkit.cases.targets import redrawn
from toolkit.model.fingerprint import short_hash
from toolkit.runner.messages import WrongCall
from toolkit.trial.records import Failure

DescribeFile = Callable[[CaseFile, Settings], Description | Failure]
"""Loads a case file in a worker."""


@dataclass(frozen=True, eq=False)
class PlannedCase:
    """A case without its tensors, which are made again when its trials start."""

    make: CaseFactory
    settings: Settings
    description: Description
    columns: Record
    failure: Failure | None = None
    """Why its file did not load. Each of its trials gets this as its row."""

    def freeze(self) -> FrozenCase:
        """Make the case in this process, as must never be done for a case file."""
        case = self.make()
        if input_params(case) != self.description.inputs:
            raise UsageError(self.description.changed)
        return FrozenCase.of(case, self.settings)


@dataclass(frozen=True, eq=False)
class Trial:
    case: PlannedCase
    backend: Backend
    precision: Precision

    @functools.cached_property
    def key(self) -> str:
        return short_hash(self.case.columns["case_key"], self._how)

    @property
    def identity(self) -> Record:
        return self.case.columns | self._how | {"trial_key": self.key}

    @property
    def label(self) -> str:
        backend = format_spec(self.backend.name, self.backend.options)
        return f"{self.case.columns['case']} {backend} {self.precision.name}"

    @property
    def _how(self) -> Record:
        return {
            "backend": self.backend.name,
            "options": self.backend.options,
            "precision": self.precision.name,
            "mode": self.case.settings.mode,
            "threads": self.case.settings.threads,
        }


def plan_cases(
    factories: Sequence[CaseFactory],
    settings: Settings,
    describe_file: DescribeFile,
    trials_per_case: int = 1,
) -> list[PlannedCase]:
    """Describe and name each case, and with `stress` each variant of it."""
    cases: list[PlannedCase] = []
    names, limits = _Names(), settings.limits
    limits.require_trials(len(factories) * trials_per_case)
    for factory in factories:
        for make, found in _variants(factory, settings, describe_file):
            limits.require_trials((len(cases) + 1) * trials_per_case)
            failure = found if isinstance(found, Failure) else None
            description = _unloaded(make) if isinstance(found, Failure) else found
            columns = _columns(description, settings, names, loaded=not failure)
            cases.append(PlannedCase(make, settings, description, columns, failure))
    return cases


def plan_trials(
    cases: Sequence[PlannedCase],
    backends: Sequence[Backend],
    precisions: Sequence[Precision],
    with_data: Sequence[Precision] = (),
) -> list[Trial]:
    """The trials go case by case, so that a worker needs one reference. Repeats are dropped.

    A case that has data gets the precisions `with_data` too.
    """
    trials: dict[str, Trial] = {}
    for case in cases:
        own = [*precisions, *with_data] if case.description.can_calibrate else precisions
        for precision, backend in itertools.product(own, backends):
            trial = Trial(case, backend, precision)
            trials.setdefault(trial.key, trial)
    return list(trials.values())


def require_loadable(cases: Sequence[PlannedCase]) -> None:
    """Raise one `UsageError` that names every file that raised or is too large."""
    wrong = [case.failure for case in cases if isinstance(case.failure, WrongCall)]
    if not (messages := list(dict.fromkeys(failure.message for failure in wrong))):
        return
    count = [f"{len(messages)} case files cannot be swept."] if len(messages) > 1 else []
    offer = "To sweep the other targets anyway, pass --keep-going (keep_going=True)."
    raise UsageError(" ".join([*count, *messages, *[offer] * (len(wrong) < len(cases))]))


def _variants(
    factory: CaseFactory, settings: Settings, describe_file: DescribeFile
) -> Iterator[tuple[CaseFactory, Description | Failure]]:
    """A case is built once for all of its variants, and is not kept."""
    source = factory if isinstance(factory, CaseFile) else functools.cache(factory)

    def described(make: CaseFactory) -> Description | Failure:
        if isinstance(make, CaseFile):
            return describe_file(make, settings)
        case = make()
        return describe(case, FrozenCase.of(case, settings))

    yield factory, (plain := described(source))
    if settings.stress and isinstance(plain, Description):
        for distribution in plain.stresses:
            yield redrawn(factory, distribution), described(redrawn(source, distribution))


def _unloaded(file: CaseFactory) -> Description:
    """The inputs of a file that does not load are unknown, so its key is not its usual one."""
    assert isinstance(file, CaseFile)
    return Description(file.name, file.origin(), {}, code_behind([]), str(file.path.resolve()))


def _columns(description: Description, settings: Settings, names: "_Names", loaded: bool) -> Record:
    origin, is_as_made = description.origin, description.is_as_made
    training = {"steps": settings.steps, "lr": settings.lr} if settings.mode == "train" else {}
    columns = description.columns(training)
    key = description.key(training) if loaded else short_hash(columns)
    # Two files with the same name and text can still load different weights or modules.
    key = names.unique_key(key, description.detail)
    return columns | {
        "case": names.unique_name(description.name, origin.distribution, key),
        "case_key": key,
        "data_key": description.data,
        "target": origin.target if is_as_made else "",
        "repaired": description.is_repaired,
    }


class _Names:
    """Keeps different cases of one sweep apart, where their keys or names would be the same."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._uses: Counter[tuple[str, str]] = Counter()
        self._first: dict[str, str] = {}

    def unique_key(self, key: str, detail: str) -> str:
        return key if self._first.setdefault(key, detail) == detail else short_hash(key, detail)

    def unique_name(self, name: str, distribution: str, key: str) -> str:
        if key not in self._names:
            self._uses[use := (name, distribution)] += 1
            self._names[key] = name + (f" #{n}" if (n := self._uses[use]) > 1 else "")
        return self._names[key]
