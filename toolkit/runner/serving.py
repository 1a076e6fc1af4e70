"""The inside of a worker: it loads a case, and then runs trials of it."""

import contextlib
import faulthandler
import gc
import io
import os
import signal
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import torch

from toolkit.base.errors import UsageError, summarise
from toolkit.base.rows import Outcome
from toolkit.cases.case import Case
from toolkit.cases.description import Description, describe
from toolkit.cases.files import CaseFile
from toolkit.cases.frozen import FrozenCase
from toolkit.runner.messages import (
    Answer,
    CallFunction,
    CallOnCache,
    LoadCase,
    Payload,
    RunTrial,
    StageStarted,
    WrongCall,
)
from toolkit.runner.progress import Step
from toolkit.runner.torch_settings import global_settings, patchable_state
from toolkit.timing.profiler import is_profiler_attached
from toolkit.timing.threads import thread_count
from toolkit.trial.failures import format_traceback
from toolkit.trial.health import is_sound
from toolkit.trial.records import Failure
from toolkit.trial.stages import CaseRunner


def serve(channel: Connection) -> None:
    """Answer each request, until the supervisor kills this process."""
    with contextlib.suppress(OSError):  # Linux's out-of-memory killer then spares the sweep.
        Path("/proc/self/oom_score_adj").write_text("1000")
    sys.stdin = _NoKeyboard(sys.stdin.buffer)
    # A child that the user's code forks could otherwise answer too, in place of a later request.
    os.register_at_fork(after_in_child=channel.close)
    server = _Server(channel)
    while True:
        channel.send(server.answer(channel.recv()))


class InputRequested(EOFError):
    """The user's code called `input()`."""


class _NoKeyboard(io.TextIOWrapper):
    def readline(self, size: int | None = -1, /) -> NoReturn:
        raise InputRequested("it waits for typed input, and a worker has no keyboard")


class _Server:
    _runner: CaseRunner

    def __init__(self, channel: Connection) -> None:
        self._channel, self._device = channel, torch.device("cpu")
        self._settings = global_settings()
        self._as_written: Case | None = None  # A process serves at most one case file.
        self._warm: set[str] = set()
        self._was_patched = False

    def answer(self, request: LoadCase | RunTrial | CallFunction) -> Answer:
        value: Any
        try:
            if isinstance(request, LoadCase):
                return Answer(self._load(request), needs_restart=False)
            value = self._run(request) if isinstance(request, RunTrial) else self._call(request)
        except (Exception, SystemExit) as error:
            return Answer(_failure(request, error), needs_restart=True)
        ran_out_of_memory = isinstance(value, Outcome) and value.row["status"] == "crash"
        # A trial that switched one of torch's settings would change the rows after it.
        changed = global_settings() != self._settings or is_profiler_attached()
        needs_restart = ran_out_of_memory or changed or not is_sound(self._device)
        return Answer(value, needs_restart, self._was_patched)

    def _load(self, request: LoadCase) -> Description | None:
        self._set_up(request)
        vars(self).pop("_runner", None)  # Free the last case's references before the next loads.
        gc.collect()
        self._channel.send(StageStarted("load"))
        description = None
        if isinstance(source := request.case, CaseFile):
            self._as_written = self._as_written or source.as_written()
            case = source.redraw(self._as_written)
            frozen = FrozenCase.of(case, request.settings)
            description = describe(case, frozen)
        else:
            frozen = source.open()
        self._runner = CaseRunner(frozen, self._device)
        self._settings = global_settings()  # What a case sets as it loads holds for its trials.
        return description

    def _set_up(self, request: LoadCase) -> None:
        self._stack = request.stack_file.open("w")
        faulthandler.enable(self._stack, all_threads=False)
        faulthandler.register(signal.SIGTERM, self._stack, all_threads=False, chain=True)
        for thread in Path("/proc/self/task").iterdir() if request.cores else ():
            with contextlib.suppress(OSError):
                os.sched_setaffinity(int(thread.name), request.cores)
        device = torch.device(request.device)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        self._device = device

    def _run(self, request: RunTrial) -> Outcome:
        backend = request.backend.open()
        if backend.name not in self._warm:
            self._warm.add(backend.name)
            with contextlib.suppress(Exception):  # The trial will meet it again, and report it.
                backend.warm_up(self._device)
            torch.compiler.reset()
            gc.collect()
            gc.freeze()
        if request.without_eager:
            self._runner.forgo_eager(request.precision)
        torch.compiler.reset()
        gc.collect()
        states = [patchable_state()]

        def announce(stage: str) -> None:
            if stage == "compile":  # Only the model has run so far. Compilers patch torch too.
                states.append(patchable_state())
            self._announce(stage)

        send = self._channel.send
        outcome = self._runner.run(backend, request.precision, announce, request.timed, send)
        before, after, *_ = *states, patchable_state()
        self._was_patched |= before != after
        return outcome

    def _call(self, request: CallFunction) -> Payload:
        def report(done: int, total: int, label: str) -> None:
            self._channel.send(Step(done, total, label))

        function, args = request.function_and_args.open()
        self._announce("run")
        frozen = self._runner.frozen
        case = [self._runner.cache] if isinstance(request, CallOnCache) else [frozen, self._device]
        with thread_count(frozen.settings.threads):  # All cores would crawl on a busy machine.
            return Payload.of(function(*case, report, *args))

    def _announce(self, stage: str) -> None:
        self._channel.send(StageStarted(stage))


def _failure(request: LoadCase | RunTrial | CallFunction, error: BaseException) -> Failure:
    stage = "run" if isinstance(request, CallFunction) else "setup"
    trace = format_traceback(error)
    if isinstance(error, UsageError):
        # A file that asks for input is not wrong, and would run in a terminal.
        kind = Failure if isinstance(error.__cause__, InputRequested) else WrongCall
        return kind("error", stage, str(error), trace)
    if isinstance(request, CallFunction):
        message = f"Running it failed ({summarise(error)}): check the model in a sweep."
    else:
        message = f"The worker cannot load the trial ({summarise(error)}): check its imports."
    return Failure("error", stage, message, trace)
