"""The dashboard's `tune`, which runs in the background in a sweep's place."""

import io
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import toolkit
from toolkit.base.errors import UsageError
from toolkit.base.home import default_store
from toolkit.jobs.job import Job
from toolkit.jobs.request import Request
from toolkit.runner.progress import Progress
from toolkit.store.database import new_run_id


@dataclass(frozen=True)
class Choice:
    """What a page needs of `Tuned`, whose model would bring torch into the server."""

    met: bool
    message: str
    trial: tuple[str, str]
    """Its `run_id` and `trial_key`."""
    tried: list[tuple[str, str]]
    """The same of every candidate, with those that an earlier tuning measured."""
    bundle: Path | None = None
    problem: str = ""
    """Why a choice that could be bundled was not."""


class Tuning(Job):
    result: Choice | None

    def __init__(self, request: Request, store: Path, *, bundles: bool) -> None:
        if len(request.targets) != 1:
            raise UsageError("Tuning takes one case: choose one.")
        self.request, self.store, self.run_id = request, store, new_run_id()
        folder = default_store().with_name("bundles") / self.run_id if bundles else None
        arguments = request.settings | {"store": str(store), "run_id": self.run_id}
        super().__init__(f"{__name__}:run", request.targets[0], arguments, folder)


def zipped(bundle: Path) -> bytes:
    """Return a zip that unpacks into one folder. Weights hardly compress, so none is tried."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for path in sorted(bundle.rglob("*")):
            archive.write(path, Path("bundle", path.relative_to(bundle)))
    return buffer.getvalue()


def run(report: Progress, target: str, arguments: dict[str, Any], folder: Path | None) -> Choice:
    from toolkit.runner.messages import WorkerFailed

    try:
        tuned = toolkit.tune(target, **arguments, progress=report)
    except WorkerFailed as failure:
        raise UsageError(f"{failure.status}: {failure.message}") from None
    tried = list(zip(tuned.rows["run_id"], tuned.rows["trial_key"], strict=True))
    found = tuned.met, tuned.message, (tuned.row["run_id"], tuned.row["trial_key"]), tried
    if not (folder and tuned.met and tuned.can_bundle):
        return Choice(*found)
    report(99, 100, "saving the bundle")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        return Choice(*found, bundle=tuned.save(folder))
    except (UsageError, OSError) as error:  # The choice still stands.
        return Choice(*found, problem=str(error))
    except KeyboardInterrupt:
        return Choice(*found, problem="It was stopped while it saved: tune again.")
