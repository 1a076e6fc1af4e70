"""Writes the HTML report: one file with the fastest choices, the figures and the failures."""

import math
from collections.abc import Iterator

import pandas as pd

import toolkit
from toolkit.analysis import score_wording, wording
from toolkit.analysis.diagnosis import SAME_TRIAL, Explanations
from toolkit.analysis.groups import PLACE, TITLE, complete, current, titles
from toolkit.analysis.parameters import swept
from toolkit.analysis.payback import break_even
from toolkit.analysis.recommendations import recommend
from toolkit.analysis.wording import Row, counted, records
from toolkit.base.rows import FAILURES, STATUSES
from toolkit.plots import blame as blame_chart
from toolkit.plots import matrix, payback, roofline, scaling, tradeoff
from toolkit.plots.points import by
from toolkit.plots.report_markup import chart, document, element, folded, preformatted, table, text

BUDGETS = (1e-2, 1e-3, 1e-5)
DROP_BUDGETS = (0.01, 0.001, 0.0)
# A browser takes seconds to lay out more rows than this.
MOST_ROWS = 5000
_MOST_PARAMETERS, _MOST_TRACEBACKS, _MOST_DIAGNOSES = 4, 100, 50
_METHOD = (
    "Error is the relative L2 distance from the same case in float64. A speed-up is against the "
    "baseline, timed in turns with it, and comes with its 95% interval. That is eager fp32, a "
    "rewrite's reference, or for an ONNX file ONNX Runtime in fp32. Only ok trials that computed "
    "in the precision asked for are recommended."
)
_DROP = "The drop is the baseline's score minus the trial's, with its paired 95% interval."


def html_report(df: pd.DataFrame, explanations: Explanations | None = None) -> str:
    """Return a page that needs no network, with a section for each machine, device and threads.

        Path("report.html").write_text(html_report(load("runs.db")), encoding="utf-8")

    It also shows those of the `explanations` that are of these trials' results.
    """
    everything = complete(df, ["status"])
    rows = current(everything)
    parts = [text("h1", "opgauge report")]
    if rows.empty:
        return document([*parts, text("p", "There are no trials. Try: opgauge sweep quick")])
    older = len(everything) - len(rows)
    replaced = f" Only the newest run of each counts, which leaves out {counted(older, 'row')}."
    parts += [text("p", _counts(rows) + replaced * bool(older)), text("p", _METHOD, "note")]
    places = [own for _, own in rows.groupby(PLACE, dropna=False, sort=False)]
    if len(places) > 1:
        links = (
            element("li", text("a", f"{_place(own)}: {_counts(own)}", href=f"#place-{number}"))
            for number, own in enumerate(places)
        )
        parts.append(element("ul", *links))
    for number, own in enumerate(places):
        named = own.assign(**{TITLE: own["group"].map(titles(own))})
        parts.append(
            element(
                "section", *_section(named, _diagnoses(named, explanations)), id=f"place-{number}"
            )
        )
    # No section has more than one thread count.
    if "threads" in swept(rows[rows["speedup"] > 0]):
        parts += [text("h2", "Scaling with threads"), chart(scaling(rows, "threads"))]
    terms = [{"term": t, "meaning": m} for t, m in (STATUSES | wording.MARKS).items()]
    parts.append(folded("What the statuses and marks mean", table(terms)))
    return document([*parts, text("p", f"Written by opgauge {toolkit.__version__}.", "note")])


def _section(rows: pd.DataFrame, diagnoses: Iterator[str]) -> Iterator[str]:
    yield text("h2", _place(rows))
    yield text("p", _provenance(rows), "note")
    yield text("h3", "Fastest choice")
    yield from _listing(_fastest_choices(rows))
    if len(scored := _scored_cases(rows)):
        yield text("h3", "Fastest choice by score")
        yield text("p", _DROP, "note")
        yield from _listing(_fastest_choices(scored, "score_drop"))
    failed, passed = rows["status"].isin(FAILURES), rows["status"] == "ok"
    yield text("h3", "Failed trials")
    yield from _problems(rows[failed]) if failed.any() else [text("p", "None failed.")]
    yield from _tracebacks(rows[rows["traceback"] != ""])
    if len(others := rows[~failed & ~passed]):
        summary = f"Other trials that are not ok: {wording.tally(others['status'])}"
        yield folded(summary, *_problems(others))
    yield from diagnoses
    yield from _figures(rows)
    listed = records(rows.sort_values("group", kind="stable")[-MOST_ROWS:])
    trials = [_trial(row, scores=not scored.empty) for row in listed]
    yield folded("Every trial", *_listing(trials, len(rows)))


def _diagnoses(rows: pd.DataFrame, explanations: Explanations | None) -> Iterator[str]:
    if explanations is None:
        return
    candidates = records(rows.merge(explanations.trials[list(SAME_TRIAL)].drop_duplicates()))
    found = [(row, own) for row in candidates if (own := explanations.of(row))]
    if found:
        yield text("h3", "Diagnosis")
    elif rows["status"].isin(FAILURES).any():
        yield text("p", "No failure is explained yet: opgauge explain finds its module.", "note")
    for row, diagnosis in found[-_MOST_DIAGNOSES:]:
        yield text("h4", f"{row[TITLE]}, {wording.choice_label(row)}: {row['status']}")
        yield text("p", diagnosis.headline, "headline")
        if diagnosis.source:
            yield preformatted(diagnosis.source)
        yield text("p", diagnosis.origin, "note")
        if wording.is_quantised(row):
            yield folded("Its layers by cost", table(diagnosis.layers()))
        yield chart(blame_chart(diagnosis.modules))
    if len(found) > _MOST_DIAGNOSES:
        yield text("p", f"These are the last {_MOST_DIAGNOSES} of {len(found)}.", "note")


def _scored_cases(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[rows["group"].isin(rows.loc[rows["score_drop"].notna(), "group"])]


def _figures(rows: pd.DataFrame) -> Iterator[str]:
    timed = rows[(rows["speedup"] > 0) & (rows["error"] < math.inf)]
    if timed["score_drop"].notna().any():
        yield text("h3", "Score drop against speed-up")
        yield chart(tradeoff(_scored_cases(rows), metric="score_drop"))
    if len(timed):
        yield text("h3", "Error against speed-up")
        yield text("p", "Lower right is best. Point at a marker for its numbers.", "note")
        yield chart(tradeoff(rows))
    yield text("h3", "Speed-up and status of each trial")
    yield chart(matrix(rows, "speedup"))
    parameters = list(swept(timed))
    for parameter in parameters[:_MOST_PARAMETERS]:
        yield text("h3", f"Scaling with {parameter}")
        yield chart(scaling(rows, parameter))
    if rest := parameters[_MOST_PARAMETERS:]:
        yield text("p", f"The dashboard also shows scaling with {', '.join(rest)}.", "note")
    if len(break_even(rows)):
        yield text("h3", "Calls until compiling has paid for itself")
        yield chart(payback(rows))
    if ((timed["flops"] > 0) & (timed["peak_gflops"] > 0)).any():
        yield text("h3", "Roofline")
        yield chart(roofline(rows))


def _fastest_choices(rows: pd.DataFrame, metric: str = "error") -> list[dict[str, str]]:
    """List each case's fastest choice, then each other one that a tighter budget calls for."""
    found = []
    by_score, scores = metric == "score_drop", bool(rows["score_drop"].notna().any())
    budgets = [None, *(DROP_BUDGETS if by_score else BUDGETS)]
    heading, style = ("drop budget", "g") if by_score else ("error budget", ".0e")
    for choices in zip(*(recommend(rows, budget, metric) for budget in budgets), strict=True):
        for index, (budget, pick) in enumerate(zip(budgets, choices, strict=True)):
            row, before = pick.row, choices[index - 1].row
            if index and (row and row["trial"]) == (before and before["trial"]):
                continue
            cells = {
                "case": "" if index else pick.title,
                heading: "any" if budget is None else format(budget, style),
                "choice": wording.choice_label(row) if row else "none",
            }
            found.append(cells | _numbers(row, scores) | {"caveats": pick.caveats_text})
    return found


def _problems(rows: pd.DataFrame) -> list[str]:
    cells = [
        _identity(row) | {"error": wording.error_text(row["error"]), "message": row["message"]}
        for row in records(rows.sort_values("group", kind="stable")[-MOST_ROWS:])
    ]
    return _listing(cells, len(rows))


def _tracebacks(rows: pd.DataFrame) -> Iterator[str]:
    """Fold the tracebacks away. One that several trials share is shown once."""
    shared = list(by(records(rows), "traceback").items())
    parts = [
        text("p", "; ".join(f"{row[TITLE]}, {wording.choice_label(row)}" for row in own))
        + preformatted(traceback)
        for traceback, own in shared[-_MOST_TRACEBACKS:]
    ]
    if len(shared) > len(parts):
        parts.append(text("p", f"These are the last {len(parts)} of {len(shared)}.", "note"))
    if parts:
        yield folded("Tracebacks", *parts)


def _trial(row: Row, scores: bool) -> dict[str, str]:
    return _identity(row) | _numbers(row, scores) | {"marks": ", ".join(wording.marks(row))}


def _identity(row: Row) -> dict[str, str]:
    return {"case": row[TITLE], "choice": wording.choice_label(row), "status": row["status"]}


def _numbers(row: Row | None, scores: bool) -> dict[str, str]:
    writers = {
        "speed-up": wording.speedup_text,
        "95% interval": wording.interval_text,
        "latency (ms)": wording.latency_text,
        "error": lambda row: wording.error_text(row["error"]),
    }
    if scores:
        writers |= {
            "score": score_wording.score_phrase,
            "drop": score_wording.drop_text,
            "drop's interval": score_wording.drop_interval_text,
        }
    return {name: write(row) if row else "" for name, write in writers.items()}


def _listing(cells: list[dict[str, str]], total: int | None = None) -> list[str]:
    total = total or len(cells)
    rest = f"These are the last {MOST_ROWS} of {total} rows: export a CSV file for all of them."
    return [table(cells[-MOST_ROWS:]), *[text("p", rest, "note")] * (total > MOST_ROWS)]


def _place(rows: pd.DataFrame) -> str:
    return wording.conditions(rows)[0].strip(", ") or "An unnamed machine"


def _counts(rows: pd.DataFrame) -> str:
    cases, trials = counted(rows["group"].nunique(), "case"), counted(len(rows), "trial")
    return f"{cases}, {trials}: {wording.tally(rows['status'])}."


def _provenance(rows: pd.DataFrame) -> str:
    days = rows["created_at"].dropna().agg(["min", "max"]).dropna()
    when = " to ".join(dict.fromkeys(f"{day:%Y-%m-%d}" for day in days))
    used: dict[str, dict[str, None]] = {}
    for versions in rows["versions"].unique():
        for name, version in wording.json_value(versions, dict).items():
            used.setdefault(name, {})[str(version)] = None
    used.pop("backend", None)
    libraries = ", ".join(f"{name} {' and '.join(found)}" for name, found in used.items())
    words = " ".join(filter(None, [when, libraries and f"with {libraries}"]))
    return words and f"Measured {words}."
