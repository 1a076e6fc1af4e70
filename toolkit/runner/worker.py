"""The sweep's side of a worker: send a trial, and get an outcome whatever becomes of it."""

import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import IO

from toolkit.base.errors import UsageError
from toolkit.base.precisions import Precision
from toolkit.base.rows import Outcome
from toolkit.base.settings import Settings
from toolkit.runner.processes import START_UP_S, Ended, Process, import_paths, next_scratch
from toolkit.runner.progress import Progress
from toolkit.runner.requests import Answer, CallFunction, Request, RunTrial, failure

# Compiled code is never unloaded, so a process that has compiled this often is replaced.
_MOST_COMPILES = 200
_DEATHS = ("crash", "timeout")


class Worker:
    """One process, reused until it fails, since its first compiles are the slow ones."""

    def __init__(self, settings: Settings, timeout: float) -> None:
        self._settings, self._timeout = settings, timeout
        self._scratch, early = next_scratch()
        self.folder = Path(self._scratch.name)
        """Its own for as long as it lives. Modules under `code` come first in its imports."""
        self.cores: tuple[int, ...] = ()
        self._process: Process | None = None
        self._lock, self._closed, self._compiles = threading.Lock(), False, 0
        self._subject_file = self.folder / "none"
        self._fatal_in_eager: set[Precision] = set()
        self._fatal_reference: Outcome | None = None
        self._crashed: set[Precision | None] = set()
        self._unused = True
        if early:
            self.start(early)

    def start(self, early: Process | None = None) -> Process:
        """Optional: a worker that starts early imports torch while the sweep is planned."""
        with self._lock:
            if self._closed:
                raise RuntimeError("The worker is closed.")
            if self._process is None:
                self._process, self._compiles = early or Process(self.folder), 0
            return self._process

    def offer(self, write: Callable[[IO[bytes]], object]) -> None:
        """Make the subject that `write` pickles the one that later requests are about."""
        self._subject_file.unlink(missing_ok=True)
        self._subject_file = self.folder / f"{time.monotonic_ns()}.pickle"
        self._fatal_in_eager, self._fatal_reference, self._crashed = set(), None, set()
        try:
            with self._subject_file.open("wb") as file:
                write(file)
        except OSError as error:
            raise UsageError(
                f"Cannot hand the case to the worker through {self.folder.parent} ({error}): free "
                "some space there, or set TMPDIR."
            ) from error
        if self._compiles >= _MOST_COMPILES:
            self._stop()

    def run(self, task: RunTrial, is_eager: bool) -> Outcome:
        if self._fatal_reference:  # Every trial of the case would wait for the same end.
            return Outcome(dict(self._fatal_reference.row))
        self._compiles += not is_eager
        outcome = self.ask(
            replace(task, without_eager=task.precision in self._fatal_in_eager)
        ).outcome
        assert outcome
        status, stage = outcome.row["status"], outcome.row.get("stage")
        if stage == "reference" and status in _DEATHS and self._will_recur(status, None):
            self._fatal_reference = Outcome(dict(outcome.row))
        if stage != "eager":
            return outcome
        # The eager run that all backends share took the worker down. Only eager is to blame.
        blamed = is_eager or task.precision in self._fatal_in_eager
        if self._will_recur(status, task.precision):
            self._fatal_in_eager.add(task.precision)
        if not blamed:
            return self.run(task, is_eager)
        outcome.row["stage"] = "run"
        return outcome

    def _will_recur(self, status: str, precision: Precision | None) -> bool:
        """One crash may have come from outside, as the out-of-memory killer does. Two have not."""
        if status != "crash" or precision in self._crashed:
            return True
        self._crashed.add(precision)
        return False

    def ask(self, task: RunTrial | CallFunction, progress: Progress | None = None) -> Answer:
        if self._process and self._process.popen.poll() is not None:
            self._stop()  # It died between trials, which is not this one's doing.
        if self._unused and (early := self._process) and early.is_outdated():
            self._stop()  # A case file has prepared its surroundings since.
        self._unused, process = False, self.start()
        process.send(Request(self._subject_file, self._settings, task, import_paths(), self.cores))
        stage, deadline = "setup", time.monotonic() + START_UP_S
        try:
            while event := process.receive(deadline):
                kind, value = event
                if kind == "answer":
                    answer: Answer = value
                    if answer.needs_restart:
                        self._stop()
                    return answer
                if stage == "setup" or kind == "progress":
                    deadline = time.monotonic() + self._timeout
                if kind == "stage":
                    stage = value
                elif progress:
                    progress(*value)
        except Ended:
            remedies = "look for an exit in the model", "try another backend or precision"
            message = process.describe_exit("The worker", *remedies)
            self._stop()
            return Answer(failure("crash", stage, message))
        self._stop()
        limit = START_UP_S if stage == "setup" else self._timeout
        advice = "raise the timeout or shrink the case"
        return Answer(failure("timeout", stage, f"It was stopped after {limit:g} s: {advice}."))

    def close(self) -> None:
        """Safe from another thread, whose request then ends."""
        with self._lock:
            self._closed = True
        self._stop()
        self._scratch.cleanup()

    def _stop(self) -> None:
        with self._lock:
            process, self._process = self._process, None
            if process:
                process.kill()
