"""From what a trial found to its row and detail records."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from toolkit.backends.contract import Evidence
from toolkit.base.precisions import Precision
from toolkit.base.rows import Outcome, Record, worst_status
from toolkit.cases.frozen import InputSet
from toolkit.judge.accuracy import Finding, Verdict
from toolkit.judge.modes import Observation
from toolkit.judge.training import loss_name
from toolkit.timing.paired import Timing
from toolkit.trial.eager_run import EagerRun

_STALE = "Other inputs gave the same result, so the output is stale or the input is ignored."
_LOST_WRITE = "Eager changes its inputs and this backend does not."
_NO_BASELINE = "Eager fp32 fails, so there is no speed-up."
# TF32's rounding is 8192 times float32's, and a healthy float32 kernel has an excess under 40.
_FP32_EXCESS_UNDER_TF32 = 40 / 8192
_DIVERGED = 1000
_WEAK = "A wrong answer would have passed too: try other inputs or a wider type."


@dataclass(frozen=True)
class Facts:
    first: Observation
    verdicts: dict[InputSet, Verdict]
    """The given inputs' first."""
    after_timing: Verdict
    stale: bool
    timings: dict[InputSet, Timing]
    """Empty for a trial that is only judged."""
    evidence: Evidence
    eager: EagerRun


def failure(status: str, stage: str, message: str, traceback: str = "") -> Outcome:
    """The outcome of a trial that has no measurements, such as one whose worker died."""
    row = {"status": status, "stage": stage, "message": message}
    return Outcome(row | {"traceback": traceback} if traceback else row)


def evidence_record(evidence: Evidence, compile_s: float) -> Record:
    return {
        "kernels": _listing(evidence.kernels),
        "compiles": evidence.compiles,
        "recompiles": max(0, evidence.compiles - 1),
        "graph_breaks": evidence.graph_breaks,
        "fallbacks": sum(evidence.fallback.values()),
        "compile_s": compile_s if evidence.compile_s is None else evidence.compile_s,
        "cache_hit": evidence.cache_hit,
        "artifact": evidence.artifact,
        "exporter": evidence.exporter,
        "opset": evidence.opset,
    }


def fill(outcome: Outcome, facts: Facts, precision: Precision) -> None:
    given = next(iter(facts.verdicts))
    before = Verdict([finding for v in facts.verdicts.values() for finding in v.findings])
    verdict = Verdict(before.findings + facts.after_timing.findings)
    fallback = facts.evidence.fallback
    status = worst_status(
        verdict.status, "inaccurate" if facts.stale else "ok", "fallback" if fallback else "ok"
    )
    emulation = _emulation(facts, precision) or _unused_tf32(outcome.row, verdict)
    sentences = [
        f"{_listing(fallback, most=5)} ran eagerly, so there is no speed-up." if fallback else "",
        facts.evidence.note,
        _failure(facts, verdict, before),
        facts.eager.hint if verdict.status == "inaccurate" else "",
        _STALE if facts.stale else "",
        _training_hint(facts.verdicts[given]) if facts.first.loss_scales and status != "ok" else "",
        _LOST_WRITE if facts.eager.mutates_inputs and not facts.first.mutates_inputs else "",
        emulation,
        _WEAK if outcome.row["weak_check"] and status == "ok" else "",
        _NO_BASELINE if facts.timings and not facts.timings[given].baseline else "",
    ]
    outcome.row |= verdict.record() | _speed(facts, given)
    outcome.row |= {
        "status": status,
        "stage": {"ok": "", "fallback": "run"}.get(status, "accuracy"),
        "message": " ".join(filter(None, sentences)),
        "error_vs_eager": _error_vs_eager(facts, outcome.row.get("error")),
        "nonfinite_count": max(
            sum(f.nonfinite for f in v.findings)
            for v in (*facts.verdicts.values(), facts.after_timing)
        ),
        "top1_agreement": _top1_agreement(facts, facts.verdicts[given]),
        "mutates_inputs": facts.first.mutates_inputs,
        "emulated": bool(emulation),
    }
    outcome.details = _details(facts)


def _failure(facts: Facts, verdict: Verdict, before: Verdict) -> str:
    explanation = verdict.explanation(facts.eager.judged_as)
    if verdict.status != before.status:
        return f"The result changed during timing: {explanation}"
    given, *others = facts.verdicts
    failing = [
        input_set for input_set in others if facts.verdicts[input_set].status == verdict.status
    ]
    if failing and facts.verdicts[given].status != verdict.status:
        explanation = facts.verdicts[failing[0]].explanation(facts.eager.judged_as)
        return f"At shape {failing[0].shape}: {explanation}"
    return explanation


def _training_hint(verdict: Verdict) -> str:
    losses = [f for f in verdict.findings if f.name.endswith("loss")]
    if losses[0].status == "ill_conditioned":
        return "The mean of a normalised output is constant: if that is the loss, pass another."
    last = losses[-1].expected
    if not last.comparable or last.size.peak > _DIVERGED * losses[0].expected.size.peak:
        return "Training diverges in float64 too: lower lr."
    return ""


def _emulation(facts: Facts, precision: Precision) -> str:
    if facts.evidence.emulated or facts.eager.emulated:
        return facts.evidence.emulated or facts.eager.emulated
    pairs = zip(facts.first.outputs.values(), facts.eager.output_dtypes, strict=False)
    wider = [t.dtype.itemsize > dtype.itemsize for t, dtype in pairs if dtype.is_floating_point]
    if precision.is_16_bit and not precision.autocast and wider and all(wider):
        return f"It returned a wider type than {precision.compute}, so it computed in one."
    return ""


def _unused_tf32(row: Record, verdict: Verdict) -> str:
    """TF32 is only a permission, which depthwise and small convolutions do not take up."""
    if row["tf32"] and verdict.record().get("excess", 1) < _FP32_EXCESS_UNDER_TF32:
        return "Its error is float32's, so no kernel used TF32."
    return ""


def _speed(facts: Facts, input_set: InputSet) -> Record:
    record = facts.timings[input_set].record() if facts.timings else {}
    if not facts.evidence.fallback:
        return record
    return {key: value for key, value in record.items() if key.endswith("_ms")}


def _error_vs_eager(facts: Facts, error: float | None) -> float | None:
    errors = facts.eager.errors
    if errors is None or error is None:
        return None
    pairs = [
        (input_set, f) for input_set, verdict in facts.verdicts.items() for f in verdict.findings
    ]
    judged = [pair for pair in pairs if pair[1].status != "ill_conditioned"] or pairs
    eager = max(errors[input_set.label, finding.name] for input_set, finding in judged)
    if not math.isfinite(eager) or not math.isfinite(error):
        return None
    return error / eager if eager else None if error else 1.0


def _top1_agreement(facts: Facts, verdict: Verdict) -> float | None:
    """For an output that is named logits, or a lone one that a linear layer gives."""
    outputs = [finding for finding in verdict.findings if finding.is_output]
    unnamed = len(outputs) == 1 and facts.eager.ends_in_matmul
    for finding, actual in zip(outputs, facts.first.outputs.values(), strict=False):
        wanted = finding.expected.values
        scores = wanted.is_floating_point() and wanted.dim() > 1 and wanted.shape[-1] > 1
        if (unnamed or "logit" in finding.name.lower()) and scores and not finding.mismatch:
            same = actual.argmax(-1).to(wanted.device) == wanted.argmax(-1)
            return float(same.to(torch.float64).mean())
    return None


def _details(facts: Facts) -> dict[str, list[Record]]:
    details: dict[str, list[Record]] = {"outputs": [], "shapes": [], "samples": []}
    for input_set, verdict in facts.verdicts.items():
        place = {"shape": input_set.shape}
        details["outputs"] += [
            place
            | {"tensor": f.name, "status": f.status, "nonfinite_count": f.nonfinite}
            | f.record()
            for f in verdict.findings
        ]
        summary = {"point": input_set.label, "status": verdict.status}
        details["shapes"].append(place | summary | verdict.record() | _speed(facts, input_set))
        if facts.timings:
            details["samples"] += [place | sample for sample in facts.timings[input_set].samples()]
    if facts.first.loss_scales:
        details["steps"] = _steps(facts.first, next(iter(facts.verdicts.values())).findings)
    return details


def _steps(observed: Observation, findings: list[Finding]) -> list[Record]:
    def worst(prefix: str) -> float | None:
        judged = (f for f in findings if f.status != "ill_conditioned")
        return max((f.error for f in judged if f.name.startswith(prefix)), default=None)

    by_name, tensors = {finding.name: finding for finding in findings}, observed.tensors
    return [
        {
            "step": step,
            "loss": float(tensors[loss_name(step)]),
            "reference_loss": float(by_name[loss_name(step)].expected.values),
            "loss_error": by_name[loss_name(step)].error,
            "grad_error": worst(f"step {step} grad "),
            "update_error": worst(f"step {step} update "),
            "loss_scale": scale,
        }
        for step, scale in enumerate([*observed.loss_scales, None], start=1)
    ]


def _listing(counts: Mapping[str, int], most: int | None = None) -> str:
    names = [name if count == 1 else f"{name} x{count}" for name, count in counts.items()]
    return ", ".join(names[:most]) + (" and more" if most and len(names) > most else "")
