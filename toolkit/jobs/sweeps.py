"""The dashboard's sweep, and as `python -m toolkit.jobs.sweeps` the process that runs it."""

import json
import sys
from pathlib import Path

import toolkit
from toolkit.base.errors import UsageError
from toolkit.cli.streams import INTERRUPTED, WRONG_CALL, tell
from toolkit.jobs.access import require_harmless
from toolkit.jobs.job import Job, Slot
from toolkit.jobs.request import Request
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
        super().__init__(__name__, json.dumps(arguments), *request.targets)


SWEEPS: Slot[Sweep] = Slot("sweep")


def start_sweep(request: Request, store: Path, *, local: bool) -> Sweep:
    if not local:
        require_harmless(request.targets, request.backends or ())
    return SWEEPS.start(lambda: Sweep(request, store))


def _announce(done: int, total: int, label: str) -> None:
    if done < total:
        tell(f"{done + 1}/{total} {label}")


def _main(arguments: str, *targets: str) -> int:
    try:
        toolkit.sweep(list(targets), **json.loads(arguments), progress=_announce)
    except UsageError as error:
        tell(str(error))
        return WRONG_CALL
    except KeyboardInterrupt:
        return INTERRUPTED
    return 0


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
