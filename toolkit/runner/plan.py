"""The trials of a sweep, each with the columns that say what it is."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from toolkit.backends.contract import Backend
from toolkit.base.errors import UsageError
from toolkit.base.limits import USUAL, Limits
from toolkit.base.precisions import Precision
from toolkit.base.rows import Record
from toolkit.base.settings import Settings
from toolkit.base.specs import format_spec
from toolkit.cases.case import Case, Origin, content_hash, contents, input_names, input_tensors
from toolkit.cases.catalog import Maker
from toolkit.cases.files import CaseFile
from toolkit.cases.frozen import FrozenCase
from toolkit.cases.sources import Code, code_behind
from toolkit.cases.targets import variants
from toolkit.model.fingerprint import particulars, short_hash
from toolkit.runner.processes import WorkerFailed


@dataclass(frozen=True, eq=False)
class PlannedCase:
    """A case without its tensors, which are made again when its turn comes."""

    make: Maker
    settings: Settings
    columns: Record
    content: str
    code: Code
    fault: tuple[str, str] | None = None
    """The status and message of all its trials, for a file that died or hung as it loaded."""

    def frozen(self) -> FrozenCase:
        case = self.make()
        if any(
            self.columns[name] != value for name, value in _described(case, self.settings).items()
        ):
            raise UsageError(f"{case.name} changed while the sweep ran: run it again.")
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


def plan(
    makers: Sequence[Maker],
    backends: Sequence[Backend],
    precisions: Sequence[Precision],
    settings: Settings,
    stress: bool = False,
    limits: Limits = USUAL,
    try_loading: Callable[[CaseFile], None] = lambda file: None,
) -> list[Trial]:
    """Case by case, so that a worker needs one reference at a time. Repeats are dropped.

    A file for which `try_loading` raises `WorkerFailed` is never run in this process.
    """
    cases: list[PlannedCase] = []
    names, per_case = _Names(), len(backends) * len(precisions)
    limits.require_trials(len(makers) * per_case)
    for make in makers:
        if isinstance(make, CaseFile):
            try:
                try_loading(make)
            except WorkerFailed as failed:
                cases.append(_unloadable(make, failed, settings, names))
                continue
        # A lone model is kept, since loading it can be slow.
        for again, case in variants(functools.cache(make) if len(makers) == 1 else make, stress):
            limits.require_trials((len(cases) + 1) * per_case)
            cases.append(_planned(again, case, settings, names))
            del case
    limits.require_trials(len(cases) * per_case)
    trials: dict[str, Trial] = {}
    for planned, precision, backend in itertools.product(cases, precisions, backends):
        trial = Trial(planned, backend, precision)
        trials.setdefault(trial.key, trial)
    return list(trials.values())


def _planned(make: Maker, case: Case, settings: Settings, names: "_Names") -> PlannedCase:
    frozen = FrozenCase.of(case, settings)
    described, content = _described(case, settings), content_hash(case)
    # Seeded draws differ in the last bit between processors, so a recipe stands for its data. It
    # does so only while the case is as it was made: its user may have changed the weights since.
    as_made = content == case._origin.content
    exact = short_hash(content, particulars(contents(case)))
    key = names.key(short_hash(described, "" if as_made else content), "" if as_made else exact)
    named = {"case": names.unique(case.name, case._origin, key), "case_key": key}
    columns = described | named | {"target": case._origin.target if as_made else ""}
    return PlannedCase(make, settings, columns, exact, code_behind(frozen.snapshot.sources))


def _unloadable(
    file: CaseFile, failed: WorkerFailed, settings: Settings, names: "_Names"
) -> PlannedCase:
    """Its inputs are unknown, so its key is not the one that it has when it loads."""
    origin = file.origin()
    described = _origin_columns(origin, {}, settings)
    key = names.key(short_hash(described), str(file.path.resolve()))
    named = {"case": names.unique(file.path.stem, origin, key), "case_key": key}
    columns = described | named | {"target": origin.target}
    return PlannedCase(
        file, settings, columns, "", code_behind([]), (failed.status, failed.message)
    )


def _described(case: Case, settings: Settings) -> Record:
    shapes = zip(input_names(case), input_tensors(case), strict=True)
    inputs: Record = {"inputs": {name: list(tensor.shape) for name, tensor in shapes}}
    if case.dynamic:
        inputs["dynamic"] = {name: vars(span) for name, span in case.dynamic.items()}
    return _origin_columns(case._origin, inputs, settings)


def _origin_columns(origin: Origin, inputs: Record, settings: Settings) -> Record:
    training = {"steps": settings.steps, "lr": settings.lr} if settings.mode == "train" else {}
    return {
        "family": origin.family,
        "params": {**origin.params, **inputs, **training},
        "distribution": origin.distribution,
        "seed": origin.seed,
    }


class _Names:
    """Numbers different cases that share a name, so that a table tells them apart."""

    def __init__(self) -> None:
        self._given: dict[str, str] = {}
        self._uses: Counter[tuple[str, str]] = Counter()
        self._first: dict[str, str] = {}

    def key(self, usual: str, exact: str) -> str:
        """A case that differs from an earlier one only in its particulars is no repeat of it."""
        return usual if self._first.setdefault(usual, exact) == exact else short_hash(usual, exact)

    def unique(self, name: str, origin: Origin, key: str) -> str:
        if key not in self._given:
            self._uses[use := (name, origin.distribution)] += 1
            self._given[key] = name + (f" #{n}" if (n := self._uses[use]) > 1 else "")
        return self._given[key]
