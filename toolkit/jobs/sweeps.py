"""The dashboard's sweep, which runs in the background."""

from pathlib import Path
from typing import Any

import toolkit
from toolkit.jobs.access import require_harmless
from toolkit.jobs.checks import CHECKER
from toolkit.jobs.job import Job, Slot
from toolkit.jobs.request import Request
from toolkit.jobs.tunings import Tuning
from toolkit.runner.progress import Progress
from toolkit.store.database import new_run_id

# A first look should not take long. Noisier timings show as wider intervals.
QUICK = Request(("quick",), settings={"timing_budget": 0.5})


class Sweep(Job):
    def __init__(self, request: Request, store: Path) -> None:
        self.request, self.store, self.run_id = request, store, new_run_id()
        arguments = request.settings | {
            "backends": request.backends,
            "precisions": request.precisions,
            "store": str(store),
            "run_id": self.run_id,
        }
        super().__init__(f"{__name__}:run", list(request.targets), arguments)


SWEEPS: Slot[Sweep | Tuning] = Slot("sweep")
"""A tuning takes the same slot, since each would disturb the other's timings."""


def start_sweep(request: Request, store: Path, *, local: bool) -> Sweep | Tuning:
    if not local:
        require_harmless(request.targets, request.backends or (), request.settings)
    CHECKER.close()
    if request.tunes:
        return SWEEPS.start(lambda: Tuning(request, store, bundles=local))
    return SWEEPS.start(lambda: Sweep(request, store))


def run(report: Progress, targets: list[str], arguments: dict[str, Any]) -> None:
    toolkit.sweep(targets, **arguments, progress=report)
