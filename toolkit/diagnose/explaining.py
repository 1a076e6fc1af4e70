"""`explain` finds the submodule that causes a trial's error, and the op at which it starts."""

import math
from dataclasses import replace

import pandas as pd
import torch

from toolkit.analysis.wording import error_text
from toolkit.backends.contract import Backend
from toolkit.backends.registry import BASELINE, find_backend
from toolkit.base.precisions import find_precision
from toolkit.base.rows import FAILURES, STATUSES, Outcome, Record
from toolkit.base.settings import DEFAULT_SETTINGS, Settings
from toolkit.cases.targets import Target
from toolkit.diagnose.bisection import Bisection, bisect
from toolkit.diagnose.blame import Blame, examine
from toolkit.diagnose.progress import staged_progress
from toolkit.diagnose.quantised import examine_layers
from toolkit.diagnose.targets import (
    require_judgeable,
    require_own_modules,
    single_case,
    usable_backend,
)
from toolkit.model.names import ROOT
from toolkit.runner.messages import WorkerFailed
from toolkit.runner.progress import Progress
from toolkit.runner.request import require_outside_worker
from toolkit.runner.session import Session
from toolkit.store import database

_WRONG = (*FAILURES, "unsupported")
_MOST_NAMED = 3
_FAR_WORSE = 10
_UNPLACED = (
    "The forward pass has an error of only {}, so the rest arises in the gradients or the updates, "
    "and no module is blamed for it. The table `outputs` has the error of each."
)
_VERBS = {"overflow": "overflow", "underflow": "underflow", "nan": "give a NaN"}


def explain(
    case: Target,
    precision: str = "fp16",
    *,
    backend: str | Backend = BASELINE,
    mode: str = DEFAULT_SETTINGS.mode,
    steps: int = DEFAULT_SETTINGS.steps,
    lr: float = DEFAULT_SETTINGS.lr,
    threads: int = DEFAULT_SETTINGS.threads,
    seed: int = 0,
    device: str | torch.device | None = None,
    store: database.StorePath = None,
    timeout: float = 300,
    progress: bool | Progress = True,
) -> pd.DataFrame:
    """Find the module that causes the error or the first NaN or Inf. Rows are worst first.

        df = tk.explain("case.py", precision="amp-fp16")
        df.iloc[0][["module", "cause", "event", "source"]]
        print(df.attrs["summary"])

    Rows are ranked by `cause`, the output's error with only that module in the precision. If a
    compiled `backend` fails where eager does not, the smallest submodule that still fails when
    compiled alone comes first. The trial's row and these records go into the store. `seed` is
    for a case that is named rather than passed in, as in `sweep`. In int8 and fp8 the rows are
    the modules that have a linear layer or a convolution, quantised as `backend` does it.

    `mode`, `steps`, `lr` and `threads` are as in `sweep`. If only a gradient has a NaN or Inf, the
    module in whose backward pass it starts comes first.

    Raises:
        UsageError: for a wrong call, or a model that is random or cannot run in the precision.
        WorkerFailed: if the model crashes as it loads or runs eagerly, or outlasts `timeout`.
    """
    require_outside_worker("explain")
    chosen, compiler = find_precision(precision), usable_backend(backend, device)
    source = single_case(case, "explain", seed)
    settings = Settings(
        mode=mode, steps=steps, lr=lr, threads=threads, device=device, timeout=timeout
    )
    session = Session("explain", settings, store)
    with session, staged_progress(progress) as stage:
        require_own_modules(session.describe(source), "explain")
        stage.at(0, f"judging {source.name} on {compiler.name} in {chosen.name}")
        outcome = session.trial(source, compiler, chosen, timed=False)
        require_judgeable(outcome)
        row, label = outcome.row, _worst_input_set(outcome)
        suspected = not compiler.runs_eagerly and row["status"] in _WRONG
        suspected &= not chosen.quantised  # The row's step check names the layer already.
        try:
            if row["status"] in ("crash", "timeout") and compiler.runs_eagerly:
                raise WorkerFailed(row["status"], row["message"])
            stage.at(10, "following the error from module to module")
            watch = stage.until(50 if suspected else 100)
            blame: Blame = (
                session.call(examine_layers, source, chosen, compiler, label, progress=watch)
                if chosen.quantised
                else session.call(examine, source, chosen, label, progress=watch)
            )
            records = [record | {"source": str(record["source"])} for record in blame.records]
            sentences = _describe_blame(blame, records, chosen.name)
            if mode != "forward" and _arises_after_the_forward_pass(row, blame):
                records = [record | {"responsible": False} for record in records]
                sentences = [_UNPLACED.format(error_text(blame.error))]
            if suspected:
                baseline = find_backend(BASELINE)
                eager = session.trial(source, baseline, chosen, timed=False).row["status"]
                at_fault, watch = eager not in _WRONG, stage.until(100)
                status = row["status"]
                found = bisect(session, source, compiler, chosen, label, status, at_fault, watch)
                records = _with_bisection(records, found, at_fault)
                about = _describe_bisection(found, compiler.name, eager)
                sentences = [about] if at_fault else [*sentences, about]
            elif chosen.quantised:
                sentences.append(f"The ranking simulates the scheme of {compiler.name}.")
            elif not compiler.runs_eagerly:
                sentences.append("The ranking is that of eager PyTorch; nothing was bisected.")
            outcome = replace(outcome, details=outcome.details | {"blame": records})
        finally:
            session.keep(outcome)
    frame = pd.DataFrame(records)
    summary = "\n".join([_describe_row(row, compiler.name), *sentences])
    frame.attrs = {"summary": summary, "status": row["status"], "run_id": session.run_id}
    return frame


def _arises_after_the_forward_pass(row: Record, blame: Blame) -> bool:
    """Whether neither the forward pass's error nor an event explains the row's error."""
    if blame.first_event or blame.error == math.inf:
        return False
    return row["status"] == "nonfinite" or (row.get("error") or 0) > _FAR_WORSE * blame.error


def _worst_input_set(outcome: Outcome) -> str:
    """Return the label of the input set with the worst status. The given inputs win a tie."""
    input_sets = outcome.details.get("shapes") or [{"point": "given", "status": "ok"}]
    return str(max(input_sets, key=lambda record: list(STATUSES).index(record["status"]))["point"])


def _with_bisection(records: list[Record], found: Bisection, at_fault: bool) -> list[Record]:
    records = [r | {"status": found.statuses.get(r["module"], "")} for r in records]
    if not at_fault:
        return records
    records = [record | {"responsible": record["module"] == found.smallest} for record in records]
    return sorted(records, key=lambda record: not record["responsible"])


def _describe_row(row: Record, backend: str) -> str:
    error = row.get("error")
    measured = f", with error {error_text(error)}" if error is not None and error < math.inf else ""
    verdict = f"{row['case']} on {backend} in {row['precision']} is {row['status']}{measured}."
    names_a_layer = row.get("quantisation") and row["status"] != "ok"
    is_complete = error is not None and not row.get("emulated") and not names_a_layer
    return verdict if is_complete else f"{verdict} {row['message']}".strip()


def _describe_blame(blame: Blame, records: list[Record], precision: str) -> list[str]:
    blamed = [record["module"] for record in records if record["responsible"]]
    if not blamed:
        return [f"No module causes any error in {precision}."]
    named = ", ".join(blamed[:_MOST_NAMED])
    noun = "module" if len(blamed) == 1 else "modules"
    spread = f"The error is spread over {len(blamed)} modules or more, led by {named}."
    sentences = [
        spread if len(blamed) > _MOST_NAMED else f"The error comes most of all from {noun} {named}."
    ]
    if event := blame.first_event:
        op = f"the {event.op}" if event.site.on_entry else event.op
        where = f", at {event.site.source}" if event.site.source.file else "."
        first = f"The first op to {_VERBS[event.kind]} is {op} in {event.site.module}{where}"
        sentences.append(first)
    return sentences


def _describe_bisection(found: Bisection, backend: str, eager: str) -> str:
    status = found.statuses[found.smallest]
    beside = f"Eager is {eager} too." if eager in _WRONG else f"Eager is {eager}."
    if found.smallest != ROOT:
        return (
            f"{beside} The smallest submodule that is still {status} when {backend} compiles it "
            f"alone is {found.smallest}."
        )
    if len(found.statuses) == 1:
        return f"{beside} The model has no submodule to compile alone."
    if unclear := [(n, s) for n, s in found.statuses.items() if n != ROOT and s != "ok"]:
        named = ", ".join(f"{name} is {verdict}" for name, verdict in unclear[:_MOST_NAMED])
        return (
            f"{beside} No submodule could be singled out as {status} on {backend}, but not all "
            f"are cleared: compiled alone, {named}{', and so on' * (len(unclear) > _MOST_NAMED)}."
        )
    return (
        f"{beside} Only the whole model is {status} on {backend}: no submodule shows that fault "
        "when compiled alone, so look at the model's own ops and at what is fused across modules."
    )
