"""What a worker can be asked, and how it answers."""

import contextlib
import gc
import os
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from toolkit.backends.inductor.cache import CACHE_VARIABLE, cache_folder
from toolkit.base.errors import UsageError, summarise
from toolkit.base.precisions import Precision
from toolkit.base.rows import Outcome
from toolkit.base.settings import Settings
from toolkit.cases.pickling import Saver, import_sources
from toolkit.trial.health import is_sound
from toolkit.trial.stages import CaseRunner


@dataclass(frozen=True)
class Parcel:
    """A pickled value with the files of the modules that it needs."""

    data: bytes
    sources: dict[str, str]

    @classmethod
    def of(cls, value: Any) -> "Parcel":
        saver = Saver()
        saver.dump(value)
        return cls(saver.stream.getvalue(), saver.sources)

    def open(self) -> Any:
        import_sources(self.sources)
        return pickle.loads(self.data)


@dataclass(frozen=True)
class RunTrial:
    backend: Parcel
    precision: Precision
    timed: bool = True
    without_eager: bool = False


@dataclass(frozen=True)
class CallFunction:
    function_and_args: Parcel


@dataclass(frozen=True)
class Request:
    subject_file: Path
    settings: Settings
    task: RunTrial | CallFunction
    import_paths: list[str]
    cores: tuple[int, ...] = ()
    """The cores to keep to; any if empty."""


@dataclass(frozen=True)
class Answer:
    outcome: Outcome | None = None
    """A trial's, or that of a call that failed."""
    value: Any = None
    refusal: str = ""
    """The message of a call's `UsageError`."""
    needs_restart: bool = False
    """The worker is no longer fit for another trial."""


def failure(status: str, stage: str, message: str) -> Outcome:
    return Outcome({"status": status, "stage": stage, "message": message})


class Server:
    """Sends `("stage", name)` and `("progress", report)` as it works, then `("answer", ...)`."""

    def __init__(self, send: Callable[[str, Any], None]) -> None:
        self._send = send
        self._file: Path | None = None
        self._bench: CaseRunner | None = None
        self._warm: set[str] = set()
        os.environ[CACHE_VARIABLE] = cache_folder()
        torch.compiler.reset()  # The first one imports Dynamo, off any trial's clock.

    def serve(self, request: Request) -> None:
        task = request.task
        try:
            runner = self._load(request)
            content = (
                task.backend if isinstance(task, RunTrial) else task.function_and_args
            ).open()
        except (Exception, SystemExit) as error:
            self._file = None
            message = f"The worker cannot load the trial ({summarise(error)}): check its imports."
            self._send("answer", Answer(failure("error", "setup", message)))
            return
        if isinstance(task, RunTrial):
            outcome = self._run(runner, content, task)
            needs_restart = outcome.row["status"] == "crash" or not is_sound(runner.device)
            self._send("answer", Answer(outcome, needs_restart=needs_restart))
        else:
            self._send("answer", self._call(runner, *content))

    def _load(self, request: Request) -> CaseRunner:
        sys.path += [path for path in request.import_paths if path not in sys.path]
        if request.cores:
            for thread in Path("/proc/self/task").iterdir():
                with contextlib.suppress(OSError):
                    os.sched_setaffinity(int(thread.name), request.cores)
        if (device := torch.device(request.settings.device)).type == "cuda":
            torch.cuda.set_device(device)
        if self._bench is None or request.subject_file != self._file:
            self._bench = None  # Free the last case's references before loading the next.
            gc.collect()
            with request.subject_file.open("rb") as file:
                frozen = pickle.load(file)
            import_sources(frozen.snapshot.sources)
            self._bench, self._file = CaseRunner(frozen, device), request.subject_file
        return self._bench

    def _run(self, runner: CaseRunner, backend: Any, task: RunTrial) -> Outcome:
        if backend.name not in self._warm:
            self._warm.add(backend.name)
            with contextlib.suppress(Exception):  # The trial will meet it again, and report it.
                backend.warm_up(runner.device)
            torch.compiler.reset()
            gc.collect()
            gc.freeze()
        if task.without_eager:
            runner.forgo_eager(task.precision)
        torch.compiler.reset()
        gc.collect()
        return runner.run(backend, task.precision, lambda s: self._send("stage", s), task.timed)

    def _call(
        self, runner: CaseRunner, function: Callable[..., Any], args: tuple[Any, ...]
    ) -> Answer:
        def report(done: int, total: int, label: str) -> None:
            self._send("progress", (done, total, label))

        self._send("stage", "run")
        try:
            value = Parcel.of(function(runner.frozen, runner.device, report, *args))
        except UsageError as error:
            return Answer(refusal=str(error), needs_restart=not is_sound(runner.device))
        except (Exception, SystemExit) as error:
            message = f"Running it failed ({summarise(error)}): check the model in a sweep."
            return Answer(failure("error", "run", message), needs_restart=True)
        return Answer(value=value, needs_restart=not is_sound(runner.device))
