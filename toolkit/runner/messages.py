"""What a sweep and its workers send each other."""

import itertools
import pickle
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from toolkit.base.errors import UsageError
from toolkit.base.precisions import Precision
from toolkit.base.rows import Outcome
from toolkit.base.settings import Settings
from toolkit.base.spool import Spool
from toolkit.cases.files import CaseFile
from toolkit.cases.frozen import FrozenCase
from toolkit.cases.pickling import Saver, import_sources
from toolkit.trial.records import Failure
from toolkit.trial.row import failure

_BATCHES = ("data", "calibration")


class WorkerFailed(Exception):
    """The user's code raised in a worker, killed it or hung it. `status` is as in a row."""

    def __init__(self, status: str, message: str) -> None:
        super().__init__(message)
        self.status, self.message = status, message

    def __reduce__(self) -> Any:
        return type(self), (self.status, self.message)


@dataclass(frozen=True)
class Payload:
    """A pickled value, with the file of each module that unpickling it imports."""

    data: bytes
    sources: dict[str, str]

    @classmethod
    def of(cls, value: Any) -> "Payload":
        saver = Saver()
        saver.dump(value)
        return cls(saver.stream.getvalue(), saver.sources)

    def open(self) -> Any:
        import_sources(self.sources)
        return pickle.loads(self.data)


@dataclass(frozen=True)
class CasePayload:
    """A pickled `FrozenCase`. It goes through a file, so that no process holds it twice.

    Each weight and each batch has a pickle of its own, because a pickler keeps all its bytes until
    it is done.
    """

    path: Path
    sources: dict[str, str]

    @classmethod
    def save(cls, frozen: FrozenCase, path: Path) -> "CasePayload":
        tensors = frozen.snapshot.tensors
        rest = replace(frozen, snapshot=replace(frozen.snapshot, tensors=[]))
        held = {name: batches for name in _BATCHES if (batches := getattr(frozen, name))}
        emptied: dict[str, Any] = {name: replace(b, spool=Spool()) for name, b in held.items()}
        records = (record for batches in held.values() for record in batches.spool.records())
        try:
            with path.open("wb") as file:
                for part in itertools.chain([replace(rest, **emptied)], records, tensors):
                    pickle.dump(part, file)
        except OSError as error:
            raise UsageError(
                f"Cannot hand the case to the worker through {path.parents[1]} ({error}): free "
                "some space there, or set TMPDIR."
            ) from error
        return cls(path, frozen.snapshot.sources)

    def open(self) -> FrozenCase:
        import_sources(self.sources)
        with self.path.open("rb") as file:
            frozen: FrozenCase = pickle.load(file)
            for batches in filter(None, (getattr(frozen, name) for name in _BATCHES)):
                for _ in range(len(batches)):
                    batches.spool.append_record(pickle.load(file))
            while file.peek(1):
                frozen.snapshot.tensors.append(pickle.load(file))
        return frozen


@dataclass(frozen=True)
class LoadCase:
    """Make this the case that later requests are about. A file is answered with its description."""

    case: CaseFile | CasePayload
    settings: Settings
    device: str
    cores: tuple[int, ...]
    """The CPU cores to run on; any if it is empty."""
    stack_file: Path
    """Where the worker writes its Python stack if a signal kills it."""


@dataclass(frozen=True)
class RunTrial:
    """It is answered with the trial's `Outcome`.

    A bare `Outcome` may come first. That one stands if the worker dies or hangs afterwards.
    """

    backend: Payload
    precision: Precision
    runs_eagerly: bool
    """Whether the backend does."""
    timed: bool = True
    without_eager: bool = False
    """Skip the eager run that all backends share, because it kills or hangs a worker."""


@dataclass(frozen=True)
class CallFunction:
    """It is answered with a `Payload` of `function(frozen, device, report, *args)`."""

    function_and_args: Payload


class CallOnCache(CallFunction):
    """The call is `function(cache, report, *args)`, with the `CaseCache` of the case's trials."""


@dataclass(frozen=True)
class StageStarted:
    name: str


class WrongCall(Failure):
    """The request raised a `UsageError`."""


@dataclass(frozen=True)
class Answer:
    """A worker's last message for each request."""

    value: Any
    """A `Failure` if there is no result."""
    needs_restart: bool
    patched: bool = False
    """The model changed its process, which can serve the rest of this case but no other."""


def as_error(cause: Failure) -> Exception:
    """What to raise where the failure cannot become a row."""
    if isinstance(cause, WrongCall):
        return UsageError(cause.message)
    return WorkerFailed(cause.status, cause.message)


def as_outcome(failed: Failure) -> Outcome:
    outcome = failure(failed.status, failed.stage, failed.message, failed.traceback)
    return replace(outcome, cause=failed.cause)
