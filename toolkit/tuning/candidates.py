"""The ways to run a case that `tune` may try, and what it has learnt of each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from toolkit.analysis.ranking import is_baseline
from toolkit.analysis.wording import Row, counted
from toolkit.backends.availability import probe
from toolkit.backends.contract import Backend, Unsupported
from toolkit.backends.registry import TUNING_ORDER, find_backend
from toolkit.base.errors import UsageError
from toolkit.base.precisions import Precision
from toolkit.base.specs import format_spec
from toolkit.diagnose.mixes import Mix
from toolkit.runner.machine import native_precisions
from toolkit.runner.progress import Progress
from toolkit.trial.case_cache import CaseCache


@dataclass(frozen=True)
class Candidate:
    backend: Backend = field(compare=False)
    precision: Precision
    mix: Mix | None = None
    """The layers that stay in float32, if some do."""
    spec: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "spec", format_spec(self.backend.name, self.backend.options))

    @property
    def label(self) -> str:
        kept = f" with {counted(len(self.mix.kept), 'layer')} in fp32" if self.mix else ""
        return f"{self.spec} {self.precision.name}{kept}"


@dataclass(frozen=True)
class Result:
    candidate: Candidate
    row: Row
    cost: float
    """The figure that the budget binds."""
    seconds: float
    """How long its trial took, or would take."""

    @property
    def speedup(self) -> float:
        """It is 0 for a trial that was not timed."""
        if is_baseline(self.row):
            return 1.0
        return 0.0 if math.isnan(self.row["speedup"]) else float(self.row["speedup"])

    @property
    def is_usable(self) -> bool:
        return self.row["status"] == "ok" and not self.row["emulated"] and self.speedup > 0


@dataclass(frozen=True)
class Menu:
    groups: list[list[Candidate]]
    """Each is one backend in one precision, with its options. The likeliest winner comes first."""
    unavailable: list[str]
    """The backends that do not run on the machine."""


def list_candidates(
    case: CaseCache,
    report: Progress,
    backends: Sequence[Backend] | None,
    precisions: Sequence[Precision] | None,
) -> Menu:
    """This runs in a worker, since only its machine knows what it has. Named ones are all tried."""
    device, frozen = case.device, case.frozen
    usable, unavailable = [], []
    for backend in backends or map(find_backend, TUNING_ORDER):
        found = probe(backend, device)
        if (problem := found.problem or found.builds_only) and backends:
            raise UsageError(problem)
        unavailable += [backend.name] if problem else []
        usable += [] if problem else [backend]
    # Ranges from the one input that the error is measured on would flatter that error.
    can_calibrate = bool(frozen.calibration or frozen.data)
    native = [p for p in native_precisions(device) if can_calibrate or not p.calibrator]
    groups = []
    for precision in precisions or native:
        for backend in usable:
            variants = backend.variants(precision, device)
            if (variants or precisions) and _takes(case, backend, precision):
                chosen = variants if variants and not backend.options else [backend]
                groups.append([Candidate(variant, precision) for variant in chosen])
    return Menu(groups, unavailable)


def _takes(case: CaseCache, backend: Backend, precision: Precision) -> bool:
    try:
        case.require(backend, precision)
    except Unsupported:
        return False
    return True
