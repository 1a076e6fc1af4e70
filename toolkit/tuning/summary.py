"""Says what `tune` chose, how sure that is, and what it left untried."""

import math
from collections.abc import Iterator

from toolkit.analysis.ranking import baseline_of, is_baseline
from toolkit.analysis.score_wording import drop_phrase, is_scored, score_phrase
from toolkit.analysis.wording import counted, error_text, interval_text, latency_text, speedup_text
from toolkit.cases.case import batches
from toolkit.tuning.budget import Budget
from toolkit.tuning.candidates import Result
from toolkit.tuning.policy import Standings
from toolkit.tuning.search import Findings
from toolkit.tuning.split import count

_MOST_LAYERS_NAMED = 8
_MOST_FAILURES_NAMED = 3
_NEAR = 0.8


def summarise(findings: Findings, choice: Result, met: bool) -> str:
    sentences = [
        *_verdict(findings, choice, met),
        *_evidence(findings, choice),
        *_rivals(findings, choice),
        *_closest_miss(findings.standings, choice),
        *_failures(findings),
        *_omissions(findings),
    ]
    return "\n".join(sentences)


def _verdict(findings: Findings, choice: Result, met: bool) -> Iterator[str]:
    row, standings = choice.row, findings.standings
    budget, label, baseline = standings.budget, choice.candidate.label, baseline_of(row)
    limit = f"the budget of {budget.value:g} on {budget.metric}"
    nothing = "Nothing tried" if findings.stopped else "Nothing"
    if not standings.passes(choice):
        yield f"{nothing} meets {limit}. The closest is {label}, {_miss(choice, budget)}."
        return
    if not met:
        yield f"Not confirmed: the fastest so far within {limit} is {label}, at {_speed(choice)}."
    elif is_baseline(row):
        if sum(result.is_usable for result in standings.results.values()) > 1:
            yield f"{nothing} beats {baseline} within {limit}: it takes {latency_text(row)} ms."
        else:
            yield f"Nothing but {baseline} gave a usable result: it takes {latency_text(row)} ms."
    elif _faster_unbundled(findings, choice):
        yield f"The fastest that can be bundled within {limit} is {label}, at {_speed(choice)}."
    elif _is_faster(choice):
        yield f"The fastest within {limit} is {label}, at {_speed(choice)}."
    else:
        beats = "surely beats" if row["speedup_high"] > 1 else "beats"
        yield f"{nothing} {beats} {baseline} within {limit}."
        yield f"The choice is {label}, at {_speed(choice)}."
    if met and not (choice is findings.confirmed or is_baseline(row)):
        yield "That speed is from the search, which may flatter it."
    if mix := choice.candidate.mix:
        named = ", ".join(mix.kept[:_MOST_LAYERS_NAMED])
        more = f" and {more} more" if (more := len(mix.kept) - _MOST_LAYERS_NAMED) > 0 else ""
        yield f"In fp32, with {mix.share:.1%} of the work: {named}{more}."


def _evidence(findings: Findings, choice: Result) -> Iterator[str]:
    row, budget, held_out = choice.row, findings.standings.budget, count(findings.split.held_out)
    if is_baseline(row) or not choice.is_usable:
        return
    error = f"Its error is {error_text(row['error'])}"
    case, is_calibrated = findings.cases[row["case_key"]], choice.candidate.precision.calibrator
    if not (is_scored(row) and (data := batches(case.data))):
        yield f"{error} on the example inputs."
        if is_calibrated and not case.calibration:
            yield "Those also set its ranges, which flatters it: give the case calibration."
    elif choice not in (findings.confirmed, *findings.standings.refuted.values()):
        yield f"{error}. On the data that chose it, and so may flatter it: {drop_phrase(row)}."
    else:
        examples = counted(row["examples"], "held-out example" if held_out else "example")
        cut = held_out > count(data.examples())
        where = f"{examples} (of {held_out}, to keep the time limit)" if cut else examples
        yield f"{error}. On {where}: {score_phrase(row)}, {drop_phrase(row)}."
        if not held_out:
            yield "The data is too small to split, so the search saw it too: give more."
        if is_calibrated and findings.split.calibrates_on_held_out:
            yield "Most of them also set its ranges, which flatters it: calibrate on others."
        if budget.is_unsettled(row):
            yield f"That interval reaches past the budget: {_remedy(choice, budget)}."
    if row["weak_check"]:
        yield f"The check of its values is weak. {row['message']}"


def _remedy(choice: Result, budget: Budget) -> str:
    if math.isinf(needed := budget.examples_to_settle(choice.row)):
        return "give more data, or raise the budget" if budget.value else "no data can settle 0"
    step = 10 ** max(0, math.floor(math.log10(needed)) - 1)
    near = ", since the drop is so near it" * (choice.cost > _NEAR * budget.value)
    return f"about {math.ceil(needed / step) * step:,} held-out examples would settle it{near}"


def _rivals(findings: Findings, choice: Result) -> Iterator[str]:
    if findings.pairing:
        pairing, other = findings.pairing
        ratio = f"{pairing.speedup:.2f}x ({pairing.low:.2f}-{pairing.high:.2f})"
        tie = "" if pairing.low > 1 else ": a tie, which goes to the more accurate"
        yield f"Timed afresh against {other.label}, its speed is {ratio}{tie}."
    for result in findings.standings.refuted.values():
        if result is not choice:
            miss = _miss(result, findings.standings.budget)
            yield f"{result.candidate.label} passed the search but not the confirmation, {miss}."
    if findings.standings.is_out_of_looks:
        yield "After so many misses, narrower precisions were given up: one could pass by luck."
    if faster := _faster_unbundled(findings, choice):
        speed = f"{speedup_text(faster.row)} in the search"
        yield f"{faster.candidate.label} was faster ({speed}), but cannot be bundled."


def _closest_miss(standings: Standings, choice: Result) -> Iterator[str]:
    """It shows what a larger budget, or more data, would gain."""
    budget = standings.budget
    misses = (r for r in standings.results.values() if r.is_usable and r.cost > budget.value)
    surely = [result for result in misses if _outruns(result, choice)]
    if surely and standings.passes(choice):
        closest = min(surely, key=lambda result: result.cost)
        speed, miss = f"{speedup_text(closest.row)} in the search", _miss(closest, budget)
        yield f"{closest.candidate.label} was faster ({speed}), but misses the budget, {miss}."
        if budget.is_unsettled(closest.row):
            yield "Only its interval misses: give more data."


def _failures(findings: Findings) -> Iterator[str]:
    """Without this, a verdict would seem to cover candidates that were never measured."""
    failed = [
        f"{result.candidate.label} ({_failure(result)})"
        for result in findings.standings.results.values()
        if not result.is_usable
    ]
    if failed:
        more = len(failed) - _MOST_FAILURES_NAMED
        named = ", ".join(failed[:_MOST_FAILURES_NAMED]) + f" and {more} more" * (more > 0)
        yield f"Ruled out: {named}."


def _failure(result: Result) -> str:
    if result.row["status"] != "ok":
        return str(result.row["status"])
    return "emulated" if result.row["emulated"] else "not timed"


def _omissions(findings: Findings) -> Iterator[str]:
    standings = findings.standings
    if findings.stopped:
        steps = standings.next_steps()
        untried = f"{counted(len(steps), 'candidate')} or more untried"
        left = f", with {untried} (next: {steps[0].label})" if steps else ""
        if findings.stopped == "time":
            yield f"The time limit ended the run{left}: raise it, and a rerun goes on from here."
        else:
            yield f"Ctrl-C ended the run{left}: run it again to go on from here."
    yield from standings.menu.notes
    yield from findings.notes


def _speed(result: Result) -> str:
    row = result.row
    interval = f" ({text})" if (text := interval_text(row)) else ""
    return f"{latency_text(row)} ms: {speedup_text(row)}{interval} over {baseline_of(row)}"


def _miss(result: Result, budget: Budget) -> str:
    row = result.row
    if not result.is_usable:
        detail = f" ({message})" if (message := row["message"].rstrip(".")) else ""
        return f"whose row is {_failure(result)}{detail}"
    cost = drop_phrase(row) if budget.is_on_score else f"{budget.metric} {error_text(result.cost)}"
    return f"with {cost}"


def _is_faster(result: Result) -> bool:
    return not is_baseline(result.row) and result.row["speedup_low"] > 1


def _outruns(result: Result, choice: Result) -> bool:
    """Whether it surely beats the baseline, and the choice too if that does."""
    to_beat = choice.row["speedup_high"] if _is_faster(choice) else 1
    return _is_faster(result) and result.row["speedup_low"] > to_beat


def _faster_unbundled(findings: Findings, choice: Result) -> Result | None:
    others = (r for r in findings.standings.passing() if not r.candidate.backend.can_bundle)
    surely = (result for result in others if _outruns(result, choice))
    return next(surely, None) if choice.candidate.backend.can_bundle else None
