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
    notes: list[str]
    """Sentences on what is left out, and why."""


def list_candidates(
    case: CaseCache,
    report: Progress,
    backends: Sequence[Backend] | None,
    precisions: Sequence[Precision] | None,
) -> Menu:
    """This runs in a worker, since only its machine knows what it has."""
    device, frozen = case.device, case.frozen
    usable, unavailable = [], []
    for backend in backends or map(find_backend, TUNING_ORDER):
        found = probe(backend, device)
        if (problem := found.problem or found.builds_only) and backends:
            raise UsageError(problem)
        if problem:
            unavailable.append(backend.name)
        else:
            usable.append(backend)
    # Ranges from the one input that the error is measured on would flatter that error.
    can_calibrate = bool(frozen.calibration or frozen.data)
    native = [p for p in native_precisions(device) if can_calibrate or not p.calibrator]
    groups, refusals = [], []
    for precision in precisions or native:
        for backend in usable:
            variants = backend.variants(precision, device)
            if not (variants or precisions):  # A precision that the user names is tried anyway.
                continue
            try:
                case.require(backend, precision)
            except Unsupported as refusal:
                refusals.append(str(refusal))
                continue
            chosen = variants if variants and not backend.options else [backend]
            groups.append([Candidate(variant, precision) for variant in chosen])
    if refusals and not groups:
        raise UsageError(refusals[0])
    notes = []
    if unavailable:
        notes.append(f"Not available here: {', '.join(unavailable)} (see opgauge doctor).")
    if not (can_calibrate or precisions):
        notes.append("Calibrated int8 was not tried: give the case data or calibration.")
    return Menu(groups, notes)
