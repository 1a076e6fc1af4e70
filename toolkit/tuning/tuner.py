"""`tune`: check the call, search, and report the choice."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import replace

import pandas as pd
import torch

from toolkit.analysis.ranking import is_baseline
from toolkit.backends.contract import Backend
from toolkit.backends.registry import find_backend
from toolkit.base.errors import UsageError, require_number
from toolkit.base.precisions import FP32, find_precision
from toolkit.base.rows import Record
from toolkit.base.settings import Settings
from toolkit.cases.files import CaseFile
from toolkit.cases.targets import Target
from toolkit.diagnose.progress import staged_progress
from toolkit.diagnose.targets import loaded, single_case
from toolkit.runner.progress import Progress
from toolkit.runner.request import listed, require_outside_worker
from toolkit.runner.runs import Run
from toolkit.runner.sweeping import require_run_id
from toolkit.store import database, load
from toolkit.tuning.budget import Budget, require_budget
from toolkit.tuning.candidates import Result
from toolkit.tuning.clock import Clock
from toolkit.tuning.result import Tuned
from toolkit.tuning.search import Findings, Search
from toolkit.tuning.split import split_data
from toolkit.tuning.summary import summarise
from toolkit.tuning.trials import TrialRunner


def tune(
    case: Target,
    budget: float = 0.01,
    metric: str | None = None,
    *,
    time_limit: float = 600,
    backends: str | Backend | Iterable[str | Backend] | None = None,
    precisions: str | Iterable[str] | None = None,
    device: str | torch.device | None = None,
    threads: int = 1,
    seed: int = 0,
    timeout: float = 300,
    timing_budget: float | None = None,
    store: database.StorePath = None,
    resume: bool = True,
    ray: str | None = None,
    run_id: str | None = None,
    progress: bool | Progress = True,
    on_row: Callable[[Record], None] | None = None,
) -> Tuned:
    """Find the fastest backend, precision and mix of layers whose cost is within `budget`.

        tuned = tk.tune(tk.Case(model, (x,), data=loader), budget=0.01)
        tuned.save("bundle")

    It searches on half of the case's data at most, and confirms its choice on the rest. Ctrl-C ends
    the search, and gives the best so far. The case is left unchanged.

    Args:
        metric: the column that the budget binds: `score_drop` with data, and else `error`.
        time_limit: seconds for the search and the confirmation. The baseline's trial always ends.
        backends, precisions: try these, in place of all that this machine really has.
        resume: reuse the store's rows of unchanged candidates. The confirmation always runs.

    The other arguments are those of `sweep`.

    Raises:
        UsageError: for a wrong call, or a model or data that cannot run in eager fp32.
        WorkerFailed: if the model crashes or hangs there.
    """
    require_outside_worker("tune")
    require_budget(budget, metric)
    require_number("time_limit", time_limit)
    require_run_id(run_id)
    clock, path = Clock(time_limit), database.store_path(store)
    only_backends = None if backends is None else [*map(find_backend, listed("backend", backends))]
    only_precisions = (
        None if precisions is None else [*map(find_precision, listed("precision", precisions))]
    )
    settings = Settings(
        device=device, threads=threads, timeout=timeout, timing_budget=timing_budget
    )
    if run_id and len(load(path, run_id=run_id, columns=["run_id"]) if path.exists() else ()):
        raise UsageError(f"The store already has a run {run_id}: name another.")
    runner = TrialRunner(Run(run_id or database.new_run_id(), "tune", settings), path, ray, on_row)
    with contextlib.closing(runner), staged_progress(progress) as stage:
        source = single_case(case, "tune", seed)
        stage.at(0, f"loading {source.name}")
        if isinstance(source, CaseFile):
            runner.plan(source)  # A worker shows first that the file neither crashes nor hangs.
        live = loaded(source)
        allowed = Budget.of(budget, metric, has_data=live.data is not None)
        database.prepare(path)
        search = Search(
            runner, split_data(live, allowed.examples_to_search), allowed, clock, stage, resume
        )
        findings = search.run(only_backends, only_precisions)
    return _tuned(findings, runner)


def _tuned(findings: Findings, runner: TrialRunner) -> Tuned:
    standings, choice = findings.standings, _choice(findings)
    # An error is measured on the example inputs, and the baseline cannot differ from itself.
    needs_data = standings.budget.is_on_score and not is_baseline(choice.row)
    met = standings.passes(choice) and (choice is findings.confirmed or not needs_data)
    keys = [(result.row["run_id"], result.row["trial_key"]) for result in findings.rows]
    rows = pd.concat(
        [load(runner.store, run_id=run, trial_key=key) for run, key in keys], ignore_index=True
    )
    place = keys.index((choice.row["run_id"], choice.row["trial_key"]))
    case, message = findings.cases[choice.row["case_key"]], summarise(findings, choice, met)
    tuned = Tuned(
        met,
        rows.iloc[place],
        rows,
        message,
        case,
        _choice=choice.candidate,
        _budget=standings.budget,
    )
    is_as_given = choice.candidate.backend.is_baseline and choice.candidate.precision == FP32
    if met and not tuned.can_bundle and not is_as_given:
        return replace(tuned, message=f"{message}\nIt cannot be bundled. To run it: {tuned.code}")
    return tuned


def _choice(findings: Findings) -> Result:
    """The confirmed result, or else the search's leader, or else the most accurate."""
    standings = findings.standings
    if choice := findings.confirmed or next(iter(standings.finalists()), None):
        return choice
    latest = (standings.results | standings.refuted).values()
    return min(latest, key=lambda result: (not result.is_usable, result.cost))
