"""What the figures show, worked out apart from drawing it."""

import math
from dataclasses import dataclass

import pandas as pd

from toolkit.analysis.groups import complete, current, titles
from toolkit.analysis.ranking import ranked, unbeaten
from toolkit.analysis.wording import Row, backend_label, counted, tally, visible
from toolkit.errors import UsageError
from toolkit.store.schema import DETAILS

# More panels than this make a browser slow and a page too long to read.
MOST_PANELS = 48
DRIFTS = tuple(name for name in DETAILS["steps"] if name.endswith("_error"))
_DOUBTS = ["emulated", "weak_check", "inconclusive"]


@dataclass(frozen=True)
class Points:
    panels: dict[str, list[Row]]
    """By title. A row has its `label`: the backend with its options."""
    note: str
    """What is left out; empty if nothing is."""

    @property
    def rows(self) -> list[Row]:
        return [row for rows in self.panels.values() for row in rows]


def tradeoff_points(df: pd.DataFrame) -> Points:
    """Rows, fastest first, that also say whether they are `trusted` and `on_frontier`."""
    rows = current(complete(df, ["status", "error", "speedup"]))
    names, superseded = titles(rows), len(df) - len(rows)
    drawable = rows["speedup"].between(0, math.inf, "neither")
    drawable &= rows["error"].between(0, math.inf, "left")
    reasons = list(rows.loc[~drawable, "status"].replace("ok", "without a speed-up or an error"))
    reasons += ["superseded by a newer run"] * superseded
    rows = rows[drawable]
    groups = sorted(set(rows["group"]))[-MOST_PANELS:]
    beyond = ~rows["group"].isin(groups)
    reasons += [f"of cases before the last {MOST_PANELS}"] * int(beyond.sum())
    rows = rows[~beyond]
    rows = rows.assign(trusted=(rows["status"] == "ok") & ~rows[_DOUBTS].any(axis=1))
    on_frontier = rows.index.isin(unbeaten(ranked(rows[rows["trusted"]])).index)
    rows = rows.assign(on_frontier=on_frontier).sort_values("speedup", ascending=False)
    panels: dict[str, list[Row]] = {names[group]: [] for group in groups}
    for row in rows.to_dict("records"):
        panels[names[row["group"]]].append(row | {"label": backend_label(row)})
    return Points(panels, _note(reasons, len(df), "row"))


def drift_points(steps: pd.DataFrame) -> Points:
    """A row for each step of each trial's newest run, in order, with a number for its `trial`."""
    if isinstance(steps, pd.DataFrame) and len(steps) and not {"step", *DRIFTS} <= set(steps):
        raise UsageError('drift needs the steps of a train sweep: pass load(store, "steps").')
    context = complete(steps)
    records = steps.reset_index(drop=True).reindex(columns=["step", *DRIFTS]).astype("float64")
    identity = ["trial_key", "case", "distribution", "backend", "options", "precision"]
    rows = context[[*identity, "run_id"]].join(records)
    rows["trial"] = rows.groupby(identity, sort=False).ngroup()
    rows = rows[rows["run_id"] == rows.groupby("trial")["run_id"].transform("last")]
    several = rows.groupby("case")["distribution"].transform("nunique") > 1
    rows["title"] = rows["case"].where(~several, rows["case"] + " (" + rows["distribution"] + ")")
    shown = list(dict.fromkeys(rows["title"]))[-MOST_PANELS // len(DRIFTS) :]
    panels: dict[str, list[Row]] = {visible(title): [] for title in shown}
    reasons = []
    for row in rows.sort_values("step", kind="stable").to_dict("records"):
        errors = [row[name] for name in DRIFTS if not math.isnan(row[name])]
        if row["title"] in shown:
            panels[visible(row["title"])].append(row | {"label": backend_label(row)})
            reasons += ["not finite"] * errors.count(math.inf)
        else:
            reasons += [f"of cases before the last {len(shown)}"] * len(errors)
    return Points(panels, _note(reasons, int(rows[list(DRIFTS)].count().sum()), "error"))


def _note(reasons: list[str], total: int, noun: str) -> str:
    if not reasons:
        return ""
    return f"{len(reasons)} of {counted(total, noun)} not drawn: {tally(reasons)}."
