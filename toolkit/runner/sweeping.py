"""`sweep`: check the call, plan the trials, run each one and store its row."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import pandas as pd
import torch

from toolkit.backends.contract import Backend
from toolkit.backends.registry import find_backend
from toolkit.base.errors import UsageError
from toolkit.base.limits import MAX_CASE_BYTES, MAX_TRIALS, Limits
from toolkit.base.precisions import ONNX_PRECISIONS, PRECISIONS, find_precision
from toolkit.base.rows import Record
from toolkit.base.settings import Settings
from toolkit.cases.targets import Target
from toolkit.runner import machine
from toolkit.runner.dispatch import Dispatcher
from toolkit.runner.executors import LocalPool, Pool
from toolkit.runner.plan import Trial, plan_cases, plan_trials, require_loadable
from toolkit.runner.progress import Progress, reporter
from toolkit.runner.request import SweepRequest, read_request
from toolkit.runner.runs import Run
from toolkit.runner.timing_lock import TimingLock
from toolkit.store import database, load


def sweep(
    target: Target,
    backends: str | Backend | Iterable[str | Backend] | None = None,
    precisions: str | Iterable[str] | None = None,
    *,
    data: str | os.PathLike[str] | None = None,
    metric: str | None = None,
    reference: str | os.PathLike[str] | None = None,
    mode: str | None = None,
    device: str | torch.device | None = None,
    store: database.StorePath = None,
    timeout: float | None = None,
    threads: int | Iterable[int] | None = None,
    stress: bool | None = None,
    seed: int | None = None,
    steps: int | None = None,
    lr: float | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    timing_budget: float | None = None,
    resume: bool = False,
    ray: str | None = None,
    run_id: str | None = None,
    max_trials: int = MAX_TRIALS,
    max_case_bytes: int = MAX_CASE_BYTES,
    progress: bool | Progress = True,
    on_row: Callable[[Record], None] | None = None,
    keep_going: bool = False,
) -> pd.DataFrame:
    """Run every case under every backend and precision, and return one row for each trial.

        sweep(Case(model, (x,)), ["eager", "inductor:mode=max-autotune"], ["fp32", "bf16"])

    An option left at None takes its value from a `.toml` target, or else the one in brackets.

    Args:
        target: a family, a suite, a case file, an `.onnx` or `.pt2` file, `hf:NAME`, a `.toml`
            sweep, a `Case`, or a list of them.
        backends, precisions: (those that this machine can usefully run, and for a case with data
            `int8`, `int8-dynamic` and `fp8` too).
        data, metric: a file or folder of examples to score each file's or hub model's trials on,
            and the name of the scorer.
        reference: a case file whose `Model` is the original that a case file's model must match.
        mode: `forward`, `backward`, or `train` (forward).
        device: `cpu`, `cuda` for every GPU, or some as `cuda:0,cuda:2` (the GPUs, if any).
        store: the SQLite file that gets each row as it finishes (the user's own).
        timeout: seconds after which a trial is stopped (300). A case file gets longer to load.
        threads: CPU threads for the backend and the baseline alike, or a list of counts (1).
        stress: also run each case under every other input distribution (False).
        seed: for the cases that are named rather than passed in (0).
        steps, lr: of SGD in `train` mode (5 and 0.1).
        rtol, atol: a tolerance of your own, checked into the column `within_tolerance`.
        timing_budget: the most seconds spent on narrowing one speed-up's interval (the trials of
            a case race: about 2, up to 10 for one that may be the fastest, and less for a loser).
        resume: reuse the store's rows for unchanged trials, and run only the others.
        ray: the address of a Ray cluster to run the trials on.
        run_id: a name for the run, in place of a random one.
        max_trials, max_case_bytes: the limits on the sweep's size and on each case's.
        progress: False for none, or a function of (done, total, label).
        on_row: called with each row, as a dict, once it is stored.
        keep_going: give `error` rows to a case file that raises or is too large, and sweep the
            other targets.

    Raises:
        UsageError: for a wrong call, before anything runs; or at the end, for a case whose outputs
            took it over `max_case_bytes`. A trial that fails is a row, and so is each trial of a
            case file that crashes or hangs as it loads.
    """
    given: Record = {"backends": backends, "precisions": precisions, "mode": mode, "device": device}
    given |= {"timeout": timeout, "threads": threads, "stress": stress, "seed": seed}
    given |= {"steps": steps, "lr": lr, "rtol": rtol, "atol": atol, "timing_budget": timing_budget}
    given |= {"data": data, "metric": metric, "reference": reference}
    request = read_request(target, given, Limits(max_trials, max_case_bytes))
    path = database.store_path(store)
    require_run_id(run_id)
    with contextlib.closing(open_pool(request.settings, ray)) as pool:
        trials = _plan(request, pool, keep_going)
        lock = None if ray else TimingLock()
        database.prepare(path)
        pool.widen(len(trials), wait=resume)
        run = Run(run_id or database.new_run_id(), "sweep", request.settings)
        finished = run.finished(path, trials, pool.executors()) if resume else {}
        waiting = [trial for trial in trials if trial.key not in finished]
        run = _settle_id(run, path, waiting, finished, named=run_id is not None)
        too_large: dict[str, str] = {}
        with reporter(progress, len(trials)) as report:

            def say(label: str) -> None:
                report(len(finished), len(trials), label)

            with contextlib.closing(Dispatcher(pool, waiting, lock, say).outcomes()) as outcomes:
                for outcome, trial, executor in outcomes:
                    try:
                        database.append(path, whole := run.complete(outcome, trial, executor))
                    except database.AlreadyStored:  # Another sweep is filling the same run.
                        run = replace(run, run_id=database.new_run_id())
                        database.append(path, whole := run.complete(outcome, trial, executor))
                    finished[trial.key] = run.run_id
                    if outcome.cause and outcome.cause.kind == "too large":
                        too_large[whole.row["case"]] = whole.row["message"]
                    if on_row:
                        on_row(whole.row)
            say("")
    if too_large and not keep_going:
        named = " ".join(f"{name}: {message}" for name, message in too_large.items())
        raise UsageError(f"{named} The sweep's rows are stored, as run {run.run_id}.")
    return _rows(path, trials, finished)


def require_run_id(run_id: str | None) -> None:
    if run_id is not None and not (isinstance(run_id, str) and re.fullmatch(r"[\w.-]+", run_id)):
        raise UsageError(f"run_id must be letters, digits, dots and dashes, not {run_id!r}.")


def open_pool(settings: Settings, ray: str | None) -> Pool:
    if ray is None:
        return LocalPool(machine.find_devices(settings.device))
    from toolkit.runner.cluster import RayPool

    return RayPool(ray, settings)


def _plan(request: SweepRequest, pool: Pool, keep_going: bool) -> list[Trial]:
    first, settings = pool.executors()[0], request.settings
    backends = [find_backend(b) for b in request.backends or first.default_backends(settings.mode)]
    names = request.precisions or first.default_precisions(settings.mode)
    precisions = [find_precision(name) for name in names]
    per_case = len(backends) * len(precisions) * len(request.threads)
    cases = plan_cases(request.cases, settings, pool.worker.describe, per_case)
    if not keep_going:
        require_loadable(cases)
    cases = [
        replace(case, settings=replace(settings, threads=count))
        for case in cases
        for count in request.threads
    ]
    quantised = [] if request.precisions else [p for p in PRECISIONS.values() if p.quantised]
    trials = plan_trials(cases, backends, precisions, with_data=quantised)
    trials = [trial for trial in trials if _is_wanted(trial, request)] or trials
    settings.limits.require_trials(len(trials))
    return trials


def _is_wanted(trial: Trial, request: SweepRequest) -> bool:
    """An ONNX file gets only those of the default backends and precisions that can take it."""
    backend = request.backends or trial.backend.reads_onnx
    precision = request.precisions or trial.precision.name in ONNX_PRECISIONS
    return not trial.case.description.is_onnx or bool(backend and precision)


def _settle_id(
    run: Run, store: Path, waiting: list[Trial], finished: dict[str, str], named: bool
) -> Run:
    """A resumed sweep continues its run, unless that has rows of the trials that run again."""
    runs = {run.run_id} if named else set(finished.values())
    if len(runs) != 1:
        return run
    (earlier,) = runs
    taken = set(load(store, run_id=earlier, columns=["trial_key"])["trial_key"])
    if not any(trial.key in taken for trial in waiting):
        return replace(run, run_id=earlier)
    if named:
        raise UsageError(f"The run {earlier} already has some of these trials: name another.")
    return run


def _rows(store: Path, trials: list[Trial], finished: dict[str, str]) -> pd.DataFrame:
    """Each trial's row, in the order of the plan."""
    wanted = [(finished[trial.key], trial.key) for trial in trials]
    runs = [load(store, run_id=run) for run in dict.fromkeys(run for run, _ in wanted)]
    rows = pd.concat(runs, ignore_index=True)
    places = {pair: n for n, pair in enumerate(zip(rows["run_id"], rows["trial_key"], strict=True))}
    return rows.iloc[[places[pair] for pair in wanted]].reset_index(drop=True)
