"""`repair` finds the least work to keep in float32 so that an error budget holds."""

import math
import warnings
from dataclasses import dataclass, replace

import pandas as pd
import torch
from torch import nn

from toolkit.analysis.wording import counted, error_text
from toolkit.backends.contract import Backend
from toolkit.backends.registry import BASELINE
from toolkit.base.errors import require_number
from toolkit.base.precisions import Precision
from toolkit.base.rows import Outcome, Record
from toolkit.base.settings import Settings
from toolkit.cases.case import Case, Origin, content_hash
from toolkit.cases.targets import Target
from toolkit.diagnose.mixing import mixed_model
from toolkit.diagnose.progress import StagedProgress, staged_progress
from toolkit.diagnose.quantised import search_layers
from toolkit.diagnose.search import SearchResult, search
from toolkit.diagnose.targets import (
    loaded,
    narrow_precision,
    require_judgeable,
    require_own_modules,
    single_case,
    usable_backend,
)
from toolkit.model.names import ROOT
from toolkit.runner.messages import WorkerFailed
from toolkit.runner.progress import Progress
from toolkit.runner.request import require_outside_worker
from toolkit.runner.session import Session
from toolkit.store import database, load

# A backend that misses by less than this factor only rounds differently, and a smaller budget for
# the eager search will do. One that misses by more has a fault, and the search must compile.
_NEAR_MISS, _MARGIN = 2.0, 0.9


@dataclass(frozen=True, eq=False, repr=False)
class Repair:
    keep_fp32: list[str]
    """The modules kept in float32. Each includes its submodules, except those in `keep_low`."""
    keep_low: list[str]
    """Modules that stay in the precision, inside one that is kept for its own ops."""
    model: nn.Module
    case: Case
    """The model with the original inputs, for `sweep`."""
    error: float
    """The error on the backend, or in eager PyTorch if the backend gave no reliable result."""
    met: bool
    confirmed: bool
    """Whether the backend compiled and ran the model."""
    fp32_share: float
    """The share of the model's floating-point operations that run in float32."""
    latency_ms: float
    latency_cost: float
    """The latency over that of the unrepaired model, in the same precision on the same backend."""
    message: str
    code: str
    """A line of Python that makes `model` again, given `case` unless that was a file or a name."""
    passes: int
    """How many candidates were run."""
    rows: pd.DataFrame
    """The trials before and after, as stored."""

    def __repr__(self) -> str:
        return self.message


def repair(
    case: Target,
    precision: str = "fp16",
    budget: float = 1e-2,
    *,
    backend: str | Backend = BASELINE,
    seed: int = 0,
    device: str | torch.device | None = None,
    store: database.StorePath = None,
    timeout: float = 300,
    threads: int = 1,
    timing_budget: float = 2.0,
    progress: bool | Progress = True,
) -> Repair:
    """Keep the least work in float32 that brings the relative L2 error within `budget`.

        fixed = tk.repair(case, "fp16", budget=1e-2, backend="inductor")
        fast = tk.inference(fixed.model, backend="inductor")

    The set is found in eager PyTorch, then confirmed and timed on `backend`. The case is left
    unchanged. If no set meets the budget there is a warning, `met` is False, and the model is the
    one that came closest. The other arguments are those of `sweep`.

    In int8 and fp8, the model stays in float32 until a sweep or `tk.inference` compiles it. It
    carries its precision, its kept layers and its calibration with it.

    Raises:
        UsageError: for a wrong call, or a model that is random or cannot run in float32.
        WorkerFailed: if the model crashes as it loads or runs eagerly, or outlasts `timeout`.
    """
    require_outside_worker("repair")
    chosen, compiler = narrow_precision(precision), usable_backend(backend, device)
    require_number("budget", budget)
    source = single_case(case, "repair", seed)
    settings = Settings(
        device=device, timeout=timeout, threads=threads, timing_budget=timing_budget
    )
    with Session("repair", settings, store) as session, staged_progress(progress) as stage:
        require_own_modules(session.describe(source), "repair")
        stage.at(0, f"judging and timing {source.name} on {compiler.name} in {chosen.name}")
        before = session.trial(source, compiler, chosen)
        require_judgeable(before)
        session.keep(before)
        if before.row["status"] in ("crash", "timeout") and compiler.runs_eagerly:
            raise WorkerFailed(before.row["status"], before.row["message"])
        stage.at(20, "searching")
        case = loaded(source)  # The worker has shown that the file neither crashes nor hangs.
        attempt = _Search(session, case, compiler, chosen, stage).within(budget)
        session.keep(attempt.outcome)
    rows = load(session.store, run_id=session.run_id)
    result = _result(case, compiler, before, attempt, budget, rows)
    if not result.met:
        warnings.warn(result.message, stacklevel=2)
    return result


@dataclass(frozen=True)
class _Attempt:
    found: SearchResult
    case: Case
    outcome: Outcome

    @property
    def error(self) -> float | None:
        return _error(self.outcome)


def _error(outcome: Outcome) -> float | None:
    """Return the worst output error, or None if the backend did not run or it hides a fault."""
    row, outputs = outcome.row, outcome.details.get("outputs", [])
    status = row["status"]
    if status in ("inaccurate", "nonfinite") and all(r["status"] != status for r in outputs):
        return None  # The first result is right, and a later one is stale or wrong.
    # A row's own figure leaves out a tensor that the precision alone would have destroyed.
    errors = [row.get("error"), *(record["error"] for record in outputs)]
    return max((error for error in errors if error is not None), default=None)


class _Search:
    def __init__(
        self,
        session: Session,
        case: Case,
        backend: Backend,
        precision: Precision,
        stage: StagedProgress,
    ) -> None:
        self._session, self._case, self._stage = session, case, stage
        self._backend, self._precision, self._passes = backend, precision, 0

    def within(self, budget: float) -> _Attempt:
        attempt = self._attempt(budget, 75)
        if attempt.found.error > budget:
            return attempt
        if attempt.error is not None and budget < attempt.error < _NEAR_MISS * budget:
            tighter = self._attempt(_MARGIN * attempt.found.error * budget / attempt.error, 85)
            attempt = tighter if tighter.found.error < attempt.found.error else attempt
        if attempt.error is not None and attempt.error > budget and not self._precision.quantised:
            attempt = self._attempt(budget, 95, self._backend)
        return attempt

    def _attempt(self, budget: float, percent: int, compiling: Backend | None = None) -> _Attempt:
        session, case, precision = self._session, self._case, self._precision
        watch = self._stage.until(percent)
        find, backend = (
            (search_layers, self._backend) if precision.quantised else (search, compiling)
        )
        found: SearchResult = session.call(find, case, precision, budget, backend, progress=watch)
        self._passes += found.passes
        self._stage.at(percent, f"confirming and timing it on {self._backend.name}")
        model = mixed_model(case, precision, found.selection)
        origin = Origin(distribution=case._origin.distribution, seed=case._origin.seed)
        repaired = replace(case, model=model, name=f"{case.name} (repaired)", _origin=origin)
        outcome = session.trial(repaired, self._backend, precision)
        # From this, the row's deploy line makes the model again.
        recipe = {"of": _target(case), "precision": precision.name, **vars(found.selection)}
        outcome.row["params"] = outcome.row["params"] | {"repair": recipe}
        return _Attempt(replace(found, passes=self._passes), repaired, outcome)


def _result(
    case: Case,
    backend: Backend,
    plain: Outcome,
    attempt: _Attempt,
    budget: float,
    rows: pd.DataFrame,
) -> Repair:
    found, before, after = attempt.found, plain.row, attempt.outcome.row
    measured = attempt.error is not None
    confirmed = measured and after["status"] != "fallback"
    error = found.error if attempt.error is None else attempt.error
    met = max(error, found.error) <= budget and (measured or after["status"] == "built")
    cost = _latency_cost(before, after)
    sentences = [_describe_choice(found, after, budget, error, measured)]
    if not confirmed:
        sentences.append(
            f"That is not confirmed on {after['backend']}, whose row is {after['status']}: "
            f"{after['message']}"
        )
    elif after["status"] != "ok" or (after["emulated"] and found.share < 1):
        sentences.append(f"Its row is {after['status']}: {after['message']}")
    already_met = (unrepaired := _error(plain)) is not None and unrepaired <= budget
    if met and already_met and not backend.runs_eagerly and found.selection.keep_fp32:
        sentences.append(
            f"On {after['backend']} the unrepaired model meets the budget too; in eager PyTorch "
            "it does not."
        )
    if after.get("score") is not None and before.get("score") is not None:
        drops = (f"{row['score_drop']:.2g}" for row in (before, after))
        sentences.append(f"The drop in {after['metric']} goes from {' to '.join(drops)}.")
    if not math.isnan(cost):
        sentences.append(_describe_speed(before, after, cost))
    return Repair(
        keep_fp32=list(found.selection.keep_fp32),
        keep_low=list(found.selection.keep_low),
        model=attempt.case.model,  # type: ignore[arg-type]
        case=attempt.case,
        error=error,
        met=met,
        confirmed=confirmed,
        fp32_share=found.share,
        latency_ms=after.get("latency_ms") or math.nan,
        latency_cost=cost,
        message="\n".join(sentences),
        code=_code(case, after["precision"], found),
        passes=found.passes,
        rows=rows,
    )


def _latency_cost(before: Record, after: Record) -> float:
    """Prefer the ratio of speed-ups: each was timed in turns with eager fp32, so drift cancels."""
    if before.get("speedup") and after.get("speedup"):
        return float(before["speedup"] / after["speedup"])
    return float((after.get("latency_ms") or math.nan) / (before.get("latency_ms") or math.nan))


def _describe_choice(
    found: SearchResult, row: Record, budget: float, error: float, measured: bool
) -> str:
    keep, low, precision = found.selection.keep_fp32, found.selection.keep_low, row["precision"]
    where = f"on {row['backend']}" if measured else "in eager PyTorch"
    if max(error, found.error) > budget:
        state = "with everything in fp32" if found.share == 1 else "of the best one"
        return (
            f"No set of modules meets the budget of {budget:g}: the error {state} is "
            f"{error_text(max(error, found.error))}. Raise the budget, or try fp64."
        )
    result = f"The error {where} is {error_text(error)}, within the budget of {budget:g}."
    if not keep:
        return f"Nothing needs to be kept in fp32. {result}"
    if found.share == 1:
        whole = f"No part can stay in {precision}: keep the whole model in fp32"
        return (
            f"{whole} ({', '.join(keep)}).\n{result}" if keep != (ROOT,) else f"{whole}.\n{result}"
        )
    but = f", but for {', '.join(low)}" if low else ""
    share = f"{found.share:.1%}" if found.share >= 0.001 else "under 0.1%"
    return (
        f"Keep {counted(len(keep), 'module')} in fp32, {share} of the work: "
        f"{', '.join(keep)}{but}.\n{result}"
    )


def _describe_speed(before: Record, after: Record, cost: float) -> str:
    doubt = " (inconclusive: the timing was noisy)"
    doubt *= bool(before.get("inconclusive") or after.get("inconclusive"))
    baseline = f" and {1 / after['speedup']:.2f} times eager fp32's" if after.get("speedup") else ""
    return (
        f"It takes {after['latency_ms']:.3g} ms: {cost:.2f} times the latency of plain "
        f"{after['precision']}{baseline}{doubt}."
    )


def _target(case: Case) -> str:
    """Return the target that loads this very case, or an empty string."""
    return case._origin.target if content_hash(case) == case._origin.content else ""


def _code(case: Case, precision: str, found: SearchResult) -> str:
    origin, selection = case._origin, found.selection
    named = _target(case)
    low = f", keep_low={list(selection.keep_low)!r}" if selection.keep_low else ""
    seed = f", seed={origin.seed}" if named and origin.seed else ""
    return (
        "from toolkit.diagnose import mixed_precision; model = mixed_precision("
        f"{repr(origin.target) if named else 'case'}, {precision!r}, "
        f"keep_fp32={list(selection.keep_fp32)!r}{low}{seed})"
    )
