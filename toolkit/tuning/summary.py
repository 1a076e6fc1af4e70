"""Says what `tune` chose, how sure that is, and what it left untried."""

import math
from collections.abc import Iterator

from toolkit.analysis.ranking import baseline_of, is_baseline
from toolkit.analysis.score_wording import drop_phrase, is_scored, score_phrase
from toolkit.analysis.wording import counted, error_text, interval_text, latency_text, speedup_text
from toolkit.tuning.budget import Budget
from toolkit.tuning.candidates import Result
from toolkit.tuning.search import Findings
from toolkit.tuning.split import count

_MOST_LAYERS_NAMED = 8


def summarise(findings: Findings, choice: Result, met: bool) -> str:
    sentences = [
        *_verdict(findings, choice, met),
        *_evidence(findings, choice),
        *_rivals(findings, choice),
        *_omissions(findings),
    ]
    return "\n".join(sentences)


def _verdict(findings: Findings, choice: Result, met: bool) -> Iterator[str]:
    row, standings = choice.row, findings.standings
    budget, label, baseline = standings.budget, choice.candidate.label, baseline_of(row)
    limit = f"the budget of {budget.value:g} on {budget.metric}"
    if not standings.passes(choice):
        yield f"Nothing meets {limit}. The closest is {label}, {_miss(choice, budget)}."
        return
    if not met:
        yield f"Not confirmed: the fastest so far within {limit} is {label}, at {_speed(choice)}."
    elif is_baseline(row):
        yield f"Nothing beats {baseline} within {limit}: it takes {latency_text(row)} ms."
    elif _is_faster(choice) or any(map(_is_faster, standings.passing())):
        kind = "that can be bundled " * bool(_faster_unbundled(findings, choice))
        yield f"The fastest {kind}within {limit} is {label}, at {_speed(choice)}."
    else:
        yield f"Nothing beats {baseline} within {limit}. Next is {label}, at {_speed(choice)}."
    if mix := choice.candidate.mix:
        named = ", ".join(mix.kept[:_MOST_LAYERS_NAMED])
        more = f" and {more} more" if (more := len(mix.kept) - _MOST_LAYERS_NAMED) > 0 else ""
        yield f"Those layers do {mix.share:.1%} of the work: {named}{more}."


def _evidence(findings: Findings, choice: Result) -> Iterator[str]:
    row, budget, held_out = choice.row, findings.standings.budget, count(findings.split.held_out)
    if is_baseline(row) or not choice.is_usable:
        return
    error = f"Its error is {error_text(row['error'])}"
    if not is_scored(row):
        yield f"{error} on the example inputs."
    elif choice not in (findings.confirmed, *findings.standings.refuted.values()):
        yield f"{error}. On the data that chose it, and so may flatter it: {drop_phrase(row)}."
    else:
        examples = counted(row["examples"], "held-out example" if held_out else "example")
        data = findings.cases[row["case_key"]].data
        cut = held_out > count(data.examples())  # type: ignore[union-attr]
        where = f"{examples} (of {held_out}, to keep the time limit)" if cut else examples
        yield f"{error}. On {where}: {score_phrase(row)}, {drop_phrase(row)}."
        if not held_out:
            yield "The data is too small to split, so the search saw it too: give more."
        if budget.is_unsettled(row):
            yield f"That interval reaches past the budget: {_remedy(choice, budget)}."
    if row["weak_check"]:
        yield f"The check of its values is weak. {row['message']}"


def _remedy(choice: Result, budget: Budget) -> str:
    if math.isinf(needed := budget.examples_to_settle(choice.row)):
        return "give more data, or raise the budget"
    step = 10 ** max(0, math.floor(math.log10(needed)) - 1)
    return f"about {math.ceil(needed / step) * step:,} held-out examples would settle it"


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
    if faster := _faster_unbundled(findings, choice):
        speed = f"{speedup_text(faster.row)} in the search"
        yield f"{faster.candidate.label} was faster ({speed}), but cannot be bundled."


def _omissions(findings: Findings) -> Iterator[str]:
    standings = findings.standings
    if findings.stopped:
        steps = standings.next_steps()
        left = f", with {counted(len(steps), 'candidate')} or more untried" * bool(steps)
        cause = "The time limit" if findings.stopped == "time" else "Ctrl-C"
        yield f"{cause} ended the run{left}: run it again to go on from here."
    if names := standings.menu.unavailable:
        yield f"Not available here: {', '.join(names)} (see opgauge doctor)."
    yield from findings.notes


def _speed(result: Result) -> str:
    row = result.row
    interval = f" ({text})" if (text := interval_text(row)) else ""
    return f"{latency_text(row)} ms: {speedup_text(row)}{interval} over {baseline_of(row)}"


def _miss(result: Result, budget: Budget) -> str:
    row = result.row
    if not result.is_usable:
        return f"whose row is {row['status']} ({row['message'].rstrip('.')})"
    cost = drop_phrase(row) if budget.is_on_score else f"{budget.metric} {error_text(result.cost)}"
    return f"with {cost}"


def _is_faster(result: Result) -> bool:
    return not is_baseline(result.row) and result.row["speedup_low"] > 1


def _faster_unbundled(findings: Findings, choice: Result) -> Result | None:
    others = (r for r in findings.standings.passing() if not r.candidate.backend.can_bundle)
    surely = (r for r in others if _is_faster(r) and r.row["speedup_low"] > choice.speedup)
    return next(surely, None) if choice.candidate.backend.can_bundle else None
