"""A run: the columns that it adds to each trial's row, and the stored rows that it can reuse."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

from toolkit.backends.contract import Backend
from toolkit.base.rows import Outcome, Record
from toolkit.base.settings import Settings
from toolkit.cases.sources import code_behind, own_digest
from toolkit.model.fingerprint import fingerprint, short_hash
from toolkit.runner.executors import Executor
from toolkit.runner.messages import Payload, as_outcome
from toolkit.runner.plan import Trial
from toolkit.store import load
from toolkit.trial.row import failure

_RECORDED_SETTINGS = ("timeout", "timing_budget", "rtol", "atol")
_RESUMING = ("sweep", "tune")


def refusal(trial: Trial, executor: Executor) -> Outcome | None:
    """The outcome of a trial that need not start, or None."""
    if trial.case.failure:
        return as_outcome(trial.case.failure)
    if trial.case.settings.mode != "forward" and not trial.backend.differentiable:
        message = f"{trial.backend.name} is inference-only: use eager or inductor for gradients."
        return failure("unsupported", "setup", message)
    if trial.case.settings.mode != "forward" and trial.precision.quantised:
        message = f"{trial.precision.name} is inference-only: use the forward mode."
        return failure("unsupported", "setup", message)
    if problem := executor.probe(trial.backend).problem:
        return failure("unavailable", "setup", problem)
    return None


@dataclass(frozen=True)
class Run:
    run_id: str
    tool: str
    settings: Settings
    _digests: dict[int, tuple[Backend, str]] = field(default_factory=dict)

    def complete(self, outcome: Outcome, trial: Trial, executor: Executor) -> Outcome:
        """The outcome with the columns that say which trial it is, and where and when it ran."""
        status = outcome.row["status"]
        # A trial that could not even be loaded says nothing about itself, so it is tried again.
        never_ran = outcome.row.get("stage") == "setup" and status in ("error", "crash", "timeout")
        reusable = self.tool in _RESUMING and not never_ran and not outcome.retry
        columns = {
            "run_id": self.run_id,
            "tool": self.tool,
            "settings": self._recorded_settings(),
            "machine": executor.host.machine,
            "host": executor.host.name,
            "device": executor.host.device,
            "versions": _versions(trial, executor),
            "created_at": datetime.now(UTC),
            "resume_key": self._keys(trial, executor)[status == "timeout"] if reusable else "",
        }
        return replace(outcome, row=outcome.row | trial.identity | columns)

    def finished(
        self, store: Path, trials: Sequence[Trial], executors: Sequence[Executor]
    ) -> dict[str, str]:
        """Map the key of each trial that need not run again to the run with its latest row."""
        rows = load(store, columns=["run_id", "resume_key"])
        latest = {key: place for place, key in enumerate(rows["resume_key"])}
        found = {}
        for trial in trials:
            keys = {key for executor in executors for key in self._keys(trial, executor)}
            if places := [latest[key] for key in keys if key in latest]:
                found[trial.key] = rows["run_id"].iloc[max(places)]
        return found

    def _recorded_settings(self) -> Record:
        values = {name: getattr(self.settings, name) for name in _RECORDED_SETTINGS}
        return {name: None if value is None else float(value) for name, value in values.items()}

    def _keys(self, trial: Trial, executor: Executor) -> tuple[str, str]:
        """The resume key of a row that ended by itself, and that of one which timed out.

        Only the second depends on the timeout.
        """
        case, host = trial.case.description, executor.host
        key = short_hash(
            [trial.key, case.content, case.code.digest],
            [executor.probe(trial.backend), self._digest(trial.backend), own_digest()],
            [host.machine, host.name, host.device.partition(":")[0], _versions(trial, executor)],
            self._recorded_settings() | {"timeout": None},
        )
        return key, short_hash(key, float(self.settings.timeout))

    def _digest(self, backend: Backend) -> str:
        """Each run hashes a backend again, since a notebook outlives an edit to a plug-in."""
        if id(backend) not in self._digests:
            code = code_behind(Payload.of(backend).sources).digest
            digest = short_hash(fingerprint(backend), code)
            self._digests[id(backend)] = backend, digest
        return self._digests[id(backend)][1]


def _versions(trial: Trial, executor: Executor) -> dict[str, str]:
    backend = {"backend": executor.probe(trial.backend).version}
    return executor.host.versions | trial.case.description.code.libraries | backend
