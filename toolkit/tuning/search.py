"""The loop of `tune`: try candidates, confirm the leader, and go on if that refutes it."""

import contextlib
import json
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from toolkit.analysis.ranking import is_baseline
from toolkit.backends.cache import cached
from toolkit.backends.contract import Backend
from toolkit.backends.registry import BASELINE, ONNX_BASELINE, find_backend
from toolkit.base.errors import UsageError
from toolkit.base.precisions import FP32, Precision
from toolkit.cases.case import Case, batches, input_tensors
from toolkit.diagnose.mixes import Mix, find_mixes, model_of
from toolkit.diagnose.progress import StagedProgress
from toolkit.model.fingerprint import short_hash
from toolkit.runner.messages import WorkerFailed
from toolkit.runner.plan import Trial
from toolkit.tuning.budget import Budget
from toolkit.tuning.candidates import Candidate, Result, list_candidates
from toolkit.tuning.clock import Clock, OutOfTime
from toolkit.tuning.finals import Pairing, time_finalists
from toolkit.tuning.policy import LayerSearch, Standings, Step
from toolkit.tuning.split import Split, count, origin_of
from toolkit.tuning.trials import Stored, Tick, TrialRunner

_SEARCH_PERCENT, _FINALS_PERCENT = 80, 85
_MIXES_FILE = "mixes.json"
_UNRUNNABLE = ("unsupported", "unavailable", "error")
_DEATHS = ("crash", "timeout")


@dataclass
class Findings:
    """All that the search has learnt. It is complete enough to report at any moment."""

    standings: Standings
    split: Split
    confirmed: Result | None = None
    pairing: tuple[Pairing, Candidate] | None = None
    """How the confirmed choice did against the last finalist that it met."""
    cases: dict[str, Case] = field(default_factory=dict)
    """The case of each row, by its `case_key`."""
    rows: list[Result] = field(default_factory=list)
    stopped: str = ""
    """Why the search ended early: `time` or `interrupt`."""
    notes: list[str] = field(default_factory=list)


class Search:
    def __init__(
        self,
        runner: TrialRunner,
        split: Split,
        budget: Budget,
        clock: Clock,
        progress: StagedProgress,
        resume: bool,
    ) -> None:
        self._runner, self._clock, self._progress, self._resume = runner, clock, progress, resume
        self._description = runner.plan(split.search).description
        has_modules = not (self._description.is_onnx or self._description.is_rewrite)
        self._standings, self._split = Standings(budget, has_modules), split
        self.findings = Findings(self._standings, split)
        self._mixed: dict[tuple[Precision, Mix], Case] = {}
        self._confirming: dict[Case, Case] = {}

    def run(
        self, backends: Sequence[Backend] | None, precisions: Sequence[Precision] | None
    ) -> Findings:
        """The first Ctrl-C ends the search, and the second ends the confirmation."""
        self._run_baseline()
        with self._until_stopped():
            tick = self._limited_tick(0, "listing the candidates")
            self._standings.menu = self._runner.call(
                list_candidates, self._split.search, backends, precisions, tick=tick
            )
        while self._search_and_confirm():
            pass
        return self.findings

    def _search_and_confirm(self) -> bool:
        """Return whether the leader was refuted, so that the search must go on."""
        refuted = len(self._standings.refuted)
        with self._until_stopped():
            while not self.findings.stopped and (steps := self._standings.next_steps()):
                self._take(steps)
        with self._until_stopped():
            if finalists := self._standings.finalists():
                self._confirm(finalists)
        return len(self._standings.refuted) > refuted

    @contextlib.contextmanager
    def _until_stopped(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            self.findings.stopped = "interrupt"
        except OutOfTime:
            self.findings.stopped = self.findings.stopped or "time"

    def _run_baseline(self) -> None:
        """It always runs to its end, since every other figure is relative to it."""
        backend = find_backend(ONNX_BASELINE if self._description.is_onnx else BASELINE)
        candidate = Candidate(backend, FP32)
        self._try([candidate], self._tick(0, candidate.label))
        result, search = self._standings.results[candidate], self._split.search
        _require_timed(result)
        batch = next((len(tensor) for tensor in input_tensors(search) if tensor.dim()), 1)
        searched = count(data.examples()) if (data := batches(search.data)) else 0
        self._clock.learn(result, max(1, batch), searched, count(self._split.held_out))

    def _take(self, steps: list[Step]) -> None:
        first, done = steps[0], len(self._standings.results)
        percent, started = _SEARCH_PERCENT * done // (done + len(steps)), time.monotonic()
        show, to_confirm = self._tick(percent, first.label), self._to_confirm()

        def tick(detail: str) -> None:
            running_s = 0 if isinstance(first, LayerSearch) else time.monotonic() - started
            self._clock.require_time_to_search(to_confirm, running_s)
            show(detail)

        tick("")
        if isinstance(first, LayerSearch):
            self._standings.mixes[first.parent] = self._find_mixes(first.parent, tick)
        else:
            self._try([s for s in steps if isinstance(s, Candidate)][: self._runner.width], tick)

    def _to_confirm(self) -> list[Result]:
        """The finalists, and one to fall back on if the data leaves the leader in doubt."""
        finalists, budget = self._standings.finalists(), self._standings.budget
        if not finalists or is_baseline(finalists[0].row):
            return []
        met_in_finals = finalists if len(finalists) > 1 else []
        return [*met_in_finals, *finalists[:1] * (1 + budget.is_unsettled(finalists[0].row))]

    def _try(self, candidates: Sequence[Candidate], tick: Tick) -> None:
        cases = {candidate: self._case_of(candidate) for candidate in candidates}
        for result in self._run(cases, tick, self._resume):
            self._standings.results[result.candidate] = result

    def _run(self, cases: dict[Candidate, Case], tick: Tick, resume: bool) -> Iterator[Result]:
        trials = {
            Trial(self._runner.plan(case), candidate.backend, candidate.precision): candidate
            for candidate, case in cases.items()
        }
        for trial, stored in self._runner.run(list(trials), tick, resume):
            self.findings.cases[stored.row["case_key"]] = cases[trials[trial]]
            self.findings.rows.append(result := self._result(trials[trial], stored))
            yield result

    def _result(self, candidate: Candidate, stored: Stored) -> Result:
        budget, row = self._standings.budget, stored.row
        cost = budget.cost({**row, "error": stored.worst_error})
        if stored.seconds is not None:
            return Result(candidate, row, cost, stored.seconds)
        return Result(candidate, row, cost, self._clock.estimate(row))

    def _case_of(self, candidate: Candidate) -> Case:
        case, mix, precision = self._split.search, candidate.mix, candidate.precision
        if mix and (precision, mix) not in self._mixed:
            name = f"{case.name} ({len(mix.kept)} in fp32)"
            origin = replace(origin_of(case), params={"tune": "search"})
            model = model_of(case, precision, mix)
            self._mixed[precision, mix] = replace(case, model=model, name=name, _origin=origin)
        return self._mixed[precision, mix] if mix else case

    def _find_mixes(self, parent: Candidate, tick: Tick) -> list[Mix]:
        """They are cached, so that a rerun goes straight to their rows."""
        row, aim = self._standings.results[parent].row, self._standings.aim_for(parent)
        how = parent.backend, parent.precision, aim

        def build(folder: Path) -> None:
            found = self._runner.call(find_mixes, self._split.search, *how, tick=tick)
            (folder / _MIXES_FILE).write_text(json.dumps([vars(mix) for mix in found]))

        name = "mixes-" + short_hash(row["resume_key"], row["trial_key"], vars(aim))
        try:
            entry = cached(name, build, rebuild=not (self._resume and row["resume_key"]))
        except (UsageError, WorkerFailed) as error:
            self.findings.notes.append(f"The search for layers failed for {parent.label}: {error}")
            return []
        return [Mix.read(saved) for saved in json.loads((entry.folder / _MIXES_FILE).read_text())]

    def _confirm(self, finalists: list[Result]) -> None:
        if self.findings.stopped and is_baseline(finalists[0].row):
            self.findings.confirmed = finalists[0]  # It cannot differ from itself.
            return
        candidate, pairing = self._winner(finalists)
        searched = self._case_of(candidate)
        if searched not in self._confirming:
            most = self._clock.most_to_confirm
            self._confirming[searched] = self._split.confirming(searched, most)
        tick = self._limited_tick(_FINALS_PERCENT, f"confirming {candidate.label}")
        (result,) = self._run({candidate: self._confirming[searched]}, tick, resume=False)
        if is_baseline(result.row):  # The held-out data may hold a batch that the model refuses.
            _require_timed(result)
        if self._standings.passes(result):
            self.findings.confirmed, self.findings.pairing = result, pairing
        else:
            self._standings.refuted[candidate] = result

    def _winner(
        self, finalists: list[Result]
    ) -> tuple[Candidate, tuple[Pairing, Candidate] | None]:
        fastest = finalists[0].candidate
        if len(finalists) == 1 or self.findings.stopped == "interrupt":
            return fastest, None
        # A tie goes to the earlier, so the more accurate come first.
        order = sorted(finalists, key=lambda r: (max(r.cost, 0), r.row["error"]))
        candidates = [result.candidate for result in order]
        entrants = [
            (c.backend, c.precision, c.mix and self._runner.plan(self._case_of(c)).freeze())
            for c in candidates
        ]
        tick = self._limited_tick(_SEARCH_PERCENT, "timing the finalists against each other")
        try:
            *_, last = self._runner.call(time_finalists, self._split.search, entrants, tick=tick)
        except (UsageError, WorkerFailed) as error:
            self.findings.notes.append(f"The finalists could not be timed together: {error}")
            return fastest, None
        return candidates[last.winner], (last, candidates[last.loser])

    def _limited_tick(self, percent: int, label: str) -> Tick:
        """For a step that may use all of the time that is left."""
        hint = " (Ctrl-C again to skip that)" * (self.findings.stopped == "interrupt")
        self._clock.require_time_to_confirm()
        show = self._tick(percent, label + hint)

        def tick(detail: str) -> None:
            self._clock.require_time_to_confirm()
            show(detail)

        return tick

    def _tick(self, percent: int, label: str) -> Tick:
        """Show the label now, and again whenever the step's own account of itself changes."""
        self._progress.at(percent, label)
        shown = [""]

        def show(detail: str) -> None:
            if detail != shown[-1]:
                shown.append(detail)
                self._progress.at(percent, f"{label}: {detail}")

        return show


def _require_timed(baseline: Result) -> None:
    """Every other trial runs the baseline too, so each would fail, or hang, in the same way."""
    status, message = baseline.row["status"], baseline.row["message"]
    if status in _UNRUNNABLE:
        raise UsageError(message)
    if status in _DEATHS or math.isnan(baseline.row["latency_ms"]):
        raise WorkerFailed(status, message)
