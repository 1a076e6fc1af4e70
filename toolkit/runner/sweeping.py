"""`sweep`: check the call, plan the trials, run each one and store its row."""

import contextlib
import functools
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from typing import Any

import pandas as pd
import torch
from filelock import FileLock, Timeout

from toolkit.backends.contract import Backend, Probe
from toolkit.backends.registry import find_backend
from toolkit.cases.targets import Target, resolve, stressed
from toolkit.errors import UsageError, require_count, require_number, unknown
from toolkit.home import cache_directory
from toolkit.measure.trial import Settings
from toolkit.precisions import find_precision
from toolkit.runner import machine
from toolkit.runner.plan import Recipe, Trial, plan
from toolkit.runner.progress import Progress, reporter
from toolkit.runner.serve import IN_WORKER
from toolkit.runner.worker import Worker
from toolkit.store import database, load
from toolkit.store.schema import MODES, Outcome


def sweep(
    target: Target,
    backends: str | Backend | Iterable[str | Backend] | None = None,
    precisions: str | Iterable[str] | None = None,
    *,
    mode: str = "forward",
    device: str | torch.device | None = None,
    store: database.StorePath = None,
    timeout: float = 300,
    threads: int = 1,
    stress: bool = False,
    seed: int = 0,
    steps: int = 5,
    lr: float = 0.1,
    rtol: float | None = None,
    atol: float | None = None,
    timing_budget: float = 2.0,
    progress: bool | Progress = True,
) -> pd.DataFrame:
    """Run every case under every backend and precision, and return one row for each trial.

        sweep(Case(model, (x,)), ["eager", "inductor:mode=max-autotune"], ["fp32", "bf16"])

    Args:
        target: a family, a suite, a case file, a `Case`, or a list of them.
        backends, precisions: by default, those that this machine can usefully run.
        mode: `forward`, `backward`, or `train` for `steps` steps of SGD at the rate `lr`.
        device: `cpu` or `cuda`; by default the GPU if there is one.
        store: the SQLite file that gets each row as it finishes; by default the user's own.
        timeout: seconds after which a trial is stopped.
        threads: CPU threads for the backend and the baseline alike.
        stress: also run each case under every other input distribution.
        seed: for the cases that are named rather than passed in.
        rtol, atol: a tolerance of your own, checked into the column `within_tolerance`.
        timing_budget: the most seconds spent on narrowing one speed-up's interval.
        progress: False for none, or a function of (done, total, label).

    Raises:
        UsageError: for a wrong call, before anything runs. A trial that fails is a row.
    """
    if IN_WORKER in os.environ:
        raise UsageError("A module starts a sweep when imported: guard it with `if __name__`.")
    if mode not in MODES:
        raise unknown("mode", mode, MODES)
    for name, count, least in (("threads", threads, 1), ("steps", steps, 1), ("seed", seed, 0)):
        require_count(name, count, least)
    for name, number in (("timeout", timeout), ("lr", lr), ("timing_budget", timing_budget)):
        require_number(name, number)
    for name, tolerance in (("rtol", rtol), ("atol", atol)):
        require_number(name, tolerance or 0, zero_too=True)
    where = machine.find_device(device)
    if backends is None:
        backends = machine.default_backends(where, mode)
    if precisions is None:
        precisions = machine.default_precisions(where, mode)
    chosen = [find_backend(spec) for spec in _listed("backend", backends)]
    formats = [find_precision(name) for name in _listed("precision", precisions)]
    path = database.store_path(store)
    cases = _listed("case", resolve(target, seed, training=mode == "train"))
    if stress:
        cases = [variant for case in cases for variant in stressed(case)]
    trials = plan(cases, chosen, formats, Recipe(mode, steps, lr, threads))
    turn = _turn_lock()
    database.prepare(path)

    probes = {id(backend): machine.probe(backend, where) for backend in chosen}
    run = {"run_id": uuid.uuid4().hex[:12], "machine": machine.machine_name(where), "device": where}
    worker = Worker(Settings(str(where), threads, timing_budget, rtol, atol), timeout)
    with contextlib.closing(worker), reporter(progress, len(trials)) as report:
        for done, trial in enumerate(trials):
            report(done, len(trials), trial.label)
            probe = probes[id(trial.backend)]
            with _in_turn(turn, functools.partial(report, done, len(trials)), trial.label):
                outcome = _refusal(trial, probe) or worker.run(trial)
            versions = machine.versions() | {"backend": probe.version}
            outcome.row |= trial.identity | run
            outcome.row |= {"versions": versions, "created_at": datetime.now(UTC)}
            database.append(path, outcome)
        report(len(trials), len(trials), "")
    return load(path, run_id=str(run["run_id"]))


def _refusal(trial: Trial, probe: Probe) -> Outcome | None:
    """The outcome of a trial that need not start."""
    if trial.subject.mode != "forward" and not trial.backend.differentiable:
        message = f"{trial.backend.name} is inference-only: use eager or inductor for gradients."
        return Outcome({"status": "unsupported", "stage": "setup", "message": message})
    if probe.problem:
        return Outcome({"status": "unavailable", "stage": "setup", "message": probe.problem})
    return None


def _turn_lock() -> FileLock:
    """Sweeps take turns trial by trial, so that none times while another compiles or runs."""
    folder = cache_directory()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "turn.lock").touch()
    except OSError as error:
        raise UsageError(f"Cannot write to {folder} ({error}): set OPGAUGE_HOME.") from error
    return FileLock(folder / "turn.lock")


@contextlib.contextmanager
def _in_turn(turn: FileLock, announce: Callable[[str], None], label: str) -> Iterator[None]:
    try:
        turn.acquire(timeout=1)
    except Timeout:
        announce("waiting for another sweep")
        turn.acquire()
        announce(label)
    try:
        yield
    finally:
        turn.release()


def _listed(kind: str, value: Any) -> list[Any]:
    if isinstance(value, str):
        value = [part.strip() for part in value.split(",") if part.strip()]
    items = list(value) if isinstance(value, Iterable) else [value]
    if not items:
        raise UsageError(f"No {kind} was given: name at least one.")
    return items
