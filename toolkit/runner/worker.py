"""The sweep's side of a worker: send a trial, and get an outcome whatever becomes of it."""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import psutil

import toolkit
from toolkit.backends.inductor import CACHE_VARIABLE, cache_folder
from toolkit.cases.pickling import Saver
from toolkit.measure.subject import Subject
from toolkit.measure.trial import Settings
from toolkit.precisions import Precision
from toolkit.runner.plan import Trial
from toolkit.runner.serve import IN_WORKER
from toolkit.store.schema import Outcome

# Starting Python and a backend's first compile are not the trial's doing, so not on its clock.
_START_UP_S = 600.0


@dataclass(frozen=True)
class Request:
    subject_file: Path
    backend: bytes
    sources: dict[str, str]
    precision: Precision
    settings: Settings
    without_eager: bool


class Worker:
    """One process, reused until it fails, since its first compiles are the slow ones."""

    def __init__(self, settings: Settings, timeout: float) -> None:
        self._settings, self._timeout = settings, timeout
        self._scratch = tempfile.TemporaryDirectory(prefix="opgauge-")
        self._log = Path(self._scratch.name) / "worker.log"
        self._process: subprocess.Popen[bytes] | None = None
        self._events: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        self._subject: Subject | None = None
        self._subject_file = Path(self._scratch.name) / "none"
        self._fatal_in_eager: set[Precision] = set()

    def run(self, trial: Trial) -> Outcome:
        self._offer(trial.subject)
        outcome = self._attempt(trial)
        if outcome.row.get("stage") != "eager":
            return outcome
        # The eager run that all backends share took the worker down. Only eager is to blame.
        self._fatal_in_eager.add(trial.precision)
        if trial.backend.name != "eager":
            return self._attempt(trial)
        outcome.row["stage"] = "run"
        return outcome

    def close(self) -> None:
        self._stop()
        self._scratch.cleanup()

    def _offer(self, subject: Subject) -> None:
        if subject is not self._subject:
            self._subject_file.unlink(missing_ok=True)
            self._subject_file = self._log.with_name(f"{time.monotonic_ns()}.pickle")
            with self._subject_file.open("wb") as file:
                pickle.dump(subject, file)
            self._subject, self._fatal_in_eager = subject, set()

    def _attempt(self, trial: Trial) -> Outcome:
        process = self._process or self._start()
        saver = Saver()
        saver.dump(trial.backend)
        request = Request(
            self._subject_file,
            saver.stream.getvalue(),
            saver.sources,
            trial.precision,
            self._settings,
            trial.precision in self._fatal_in_eager,
        )
        log_start = self._log.stat().st_size
        assert process.stdin
        with contextlib.suppress(OSError):  # It died; its exit status says how.
            process.stdin.write(pickle.dumps(request))
            process.stdin.flush()
        stage, deadline = "setup", time.monotonic() + _START_UP_S
        while time.monotonic() < deadline:
            try:
                kind, value = self._events.get(timeout=0.1)
            except queue.Empty:
                if process.poll() is None:
                    continue
                self._stop()
                return _failure("crash", stage, self._obituary(process.returncode, log_start))
            if kind == "outcome":
                if value.row["status"] == "error" and self._settings.device != "cpu":
                    self._stop()  # A CUDA error poisons its process.
                outcome: Outcome = value
                return outcome
            if stage == "setup":
                deadline = time.monotonic() + self._timeout
            stage = value
        self._stop()
        limit = _START_UP_S if stage == "setup" else self._timeout
        advice = "raise the timeout or shrink the case"
        return _failure("timeout", stage, f"It was stopped after {limit:g} s: {advice}.")

    def _start(self) -> subprocess.Popen[bytes]:
        paths = [
            *(str(Path(p).absolute()) for p in sys.path),
            str(Path(toolkit.__file__).parents[1]),
        ]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), IN_WORKER: "1"}
        environment[CACHE_VARIABLE] = cache_folder()
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "toolkit.runner.serve"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=environment,
                start_new_session=True,
            )
        self._events = queue.SimpleQueue()
        pipe = self._process.stdout
        threading.Thread(target=_forward, args=(pipe, self._events), daemon=True).start()
        return self._process

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process is None:
            return
        with contextlib.suppress(OSError, psutil.Error):
            if hasattr(os, "killpg"):
                os.killpg(process.pid, signal.SIGKILL)
            else:
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
        process.kill()
        process.wait()
        with contextlib.suppress(OSError):
            assert process.stdin
            process.stdin.close()

    def _obituary(self, code: int, log_start: int) -> str:
        with self._log.open("rb") as log:
            log.seek(max(log_start, self._log.stat().st_size - 2000))
            lines = log.read().decode(errors="replace").strip().splitlines()
        last = f" Its last output: {lines[-1][:300]}" if lines else ""
        if code >= 0:
            return f"The worker exited with status {code}: look for an exit in the model.{last}"
        name = signal.Signals(-code).name if -code in list(signal.Signals) else f"signal {-code}"
        if name == "SIGKILL":
            return f"The worker got SIGKILL, most likely out of memory: shrink the case.{last}"
        return f"The worker died of {name}: try another backend or precision.{last}"


def _forward(pipe: IO[bytes], events: "queue.SimpleQueue[tuple[str, Any]]") -> None:
    with pipe, contextlib.suppress(EOFError, pickle.UnpicklingError, OSError):
        while True:
            events.put(pickle.load(pipe))


def _failure(status: str, stage: str, message: str) -> Outcome:
    return Outcome({"status": status, "stage": stage, "message": message})
