"""A run: what completes each outcome to a stored row, and which stored rows it can reuse."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from toolkit.backends.contract import Backend
from toolkit.base.rows import Outcome, Record
from toolkit.cases.sources import code_behind, own_digest
from toolkit.model.fingerprint import fingerprint, particulars, short_hash
from toolkit.runner.executors import Executor
from toolkit.runner.plan import Trial
from toolkit.runner.requests import Parcel, failure
from toolkit.store import load

_FULL_DISK = re.compile("No space left on device|Disk quota exceeded")


def refusal(trial: Trial, lane: Executor) -> Outcome | None:
    """The outcome of a trial that need not start."""
    if trial.case.fault:
        status, message = trial.case.fault
        return failure(status, "setup", message)
    if trial.case.settings.mode != "forward" and not trial.backend.differentiable:
        message = f"{trial.backend.name} is inference-only: use eager or inductor for gradients."
        return failure("unsupported", "setup", message)
    if problem := lane.probe(trial.backend).problem:
        return failure("unavailable", "setup", problem)
    return None


@dataclass(frozen=True)
class Run:
    run_id: str
    tool: str
    settings: Record
    _digests: dict[int, tuple[Backend, str]] = field(default_factory=dict)

    def complete(self, outcome: Outcome, trial: Trial, lane: Executor) -> Outcome:
        site, row = lane.site, outcome.row
        # A trial that could not even be loaded says nothing about itself, so it is tried again.
        # So is one that met a full disk.
        never_ran = row.get("stage") == "setup" and row["status"] in ("error", "crash", "timeout")
        no_room = row["status"] != "ok" and _FULL_DISK.search(row.get("message") or "")
        reusable = self.tool == "sweep" and not never_ran and not no_room
        row |= trial.identity | {
            "run_id": self.run_id,
            "tool": self.tool,
            "settings": self.settings,
            "machine": site.machine,
            "device": site.device,
            "versions": _versions(trial, lane),
            "created_at": datetime.now(UTC),
            "resume_key": self._keys(trial, lane)[row["status"] == "timeout"] if reusable else "",
        }
        return outcome

    def finished(
        self, store: Path, trials: Sequence[Trial], lanes: Sequence[Executor]
    ) -> dict[str, str]:
        """For each trial that need not run again, by its key, the run that has its latest row."""
        rows = load(store, columns=["run_id", "resume_key"])
        latest = {key: place for place, key in enumerate(rows["resume_key"])}
        found = {}
        for trial in trials:
            keys = {key for lane in lanes for key in self._keys(trial, lane)}
            if places := [latest[key] for key in keys if key in latest]:
                found[trial.key] = rows["run_id"].iloc[max(places)]
        return found

    def _keys(self, trial: Trial, lane: Executor) -> tuple[str, str]:
        """For a row that ended by itself, and for one that timed out: only that needs `timeout`."""
        case = trial.case
        key = short_hash(
            [trial.key, case.content, case.code.digest],
            [lane.probe(trial.backend), self._digest(trial.backend), own_digest()],
            [lane.site.machine, lane.site.device.partition(":")[0], _versions(trial, lane)],
            self.settings | {"timeout": None},
        )
        return key, short_hash(key, self.settings["timeout"])

    def _digest(self, backend: Backend) -> str:
        """Anew for each run, since a notebook outlives an edit to a plug-in."""
        if id(backend) not in self._digests:
            code = code_behind(Parcel.of(backend).sources).digest
            digest = short_hash(fingerprint(backend), particulars(backend), code)
            self._digests[id(backend)] = backend, digest
        return self._digests[id(backend)][1]


def _versions(trial: Trial, lane: Executor) -> dict[str, str]:
    backend = {"backend": lane.probe(trial.backend).version}
    return lane.site.versions | trial.case.code.libraries | backend
