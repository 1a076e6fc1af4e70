"""Finds the stored explanation of a trial's result, and words its conclusion."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import pandas as pd

from toolkit.analysis.groups import typed
from toolkit.analysis.selection import KEY
from toolkit.analysis.wording import Row, error_text, is_quantised, records, when
from toolkit.base.texts import visible
from toolkit.store.schema import DETAILS

SAME_TRIAL = ("case_key", "backend", "options", "precision", "mode")
_EVENTS = {"overflow": "An overflow", "underflow": "An underflow", "nan": "A NaN"}
_MOST_NAMED = 3
# The same code gives the same error, up to the order of its sums.
_SAME_ERROR = 0.01


@dataclass(frozen=True)
class Diagnosis:
    trial: Row
    """The row that `explain` stored."""
    modules: pd.DataFrame
    """Its `blame` records, worst first."""

    @property
    def blamed(self) -> list[Row]:
        return records(self.modules[self.modules["responsible"].fillna(False).astype(bool)])

    @property
    def headline(self) -> str:
        """Name the module, and what goes wrong in it."""
        if not (blamed := self.blamed):
            if self.trial["mode"] == "forward":
                return "No module causes any error."
            return "No module is to blame in the forward pass: see the error of each gradient."
        first, names = blamed[0], [row["module"] for row in blamed]
        listed = ", ".join(names[:_MOST_NAMED])
        listed += f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
        name = first["module"] + (first["type"] and f" ({first['type']})")
        if first["status"] not in ("", "ok"):
            text = f"The fault is in {name}: compiled alone, its status is {first['status']}."
        elif first["event"] in _EVENTS:
            text = f"{_EVENTS[first['event']]} starts in {name}, at {first['op']}."
        elif is_quantised(self.trial):
            text = f"Quantising costs the most in {listed}."
        else:
            text = f"Most of the error comes from {listed if len(names) > 1 else name}."
        return visible(text)

    @property
    def source(self) -> str:
        """The file, line and code of the headline's op, if it has one."""
        first = self.blamed[:1]
        return "".join(visible(row["source"]) for row in first if row["status"] in ("", "ok"))

    @property
    def origin(self) -> str:
        return visible(f"Explained on {self.trial['machine']}, {when(self.trial['created_at'])}.")

    def layers(self) -> list[dict[str, str]]:
        """List each module with the error that it causes alone."""
        return [
            {"layer": row["module"], "type": row["type"], "cost": error_text(row["cause"])}
            | {"its own error": error_text(row["error"])}
            for row in records(self.modules)
        ]


@dataclass(frozen=True)
class Explanations:
    trials: pd.DataFrame
    """The rows that `explain` stored."""
    blame: pd.DataFrame

    @classmethod
    def read(cls, load: Callable[..., pd.DataFrame]) -> "Explanations":
        """`load` is `tk.load` with its store given."""
        texts = [name for name, column in DETAILS["blame"].items() if column.kind == "text"]
        blame = load("blame").fillna(dict.fromkeys(texts, ""))
        columns = [*KEY, *SAME_TRIAL, "machine", "status", "error", "created_at"]
        trials = load("trials", columns=columns) if len(blame) else pd.DataFrame(columns=columns)
        return cls(typed(trials).merge(typed(blame[KEY]).drop_duplicates()), blame)

    def of(self, row: Row) -> Diagnosis | None:
        """Return the newest explanation of the row's own result, preferring its own machine's."""
        trials, blame = self.trials, self.blame
        for name in SAME_TRIAL:
            trials = trials[trials[name] == row[name]]
        order = trials.assign(here=trials["machine"] == row["machine"])
        for trial in records(order.sort_values(["here", "created_at"], ascending=False)):
            if _has_the_same_result(trial, row):
                keys = [blame[name] == trial[name] for name in KEY]
                return Diagnosis(trial, blame[keys[0] & keys[1]])
        return None


def _has_the_same_result(explained: Row, row: Row) -> bool:
    """A key does not cover the libraries, so one key can have had several results."""
    if explained["status"] != row["status"]:
        return False
    if explained["created_at"] >= row["created_at"]:
        return True
    # An earlier NaN or crash may have had another cause, since mended.
    errors = explained["error"], row["error"]
    measured = row["status"] != "nonfinite" and all(map(math.isfinite, errors))
    return measured and math.isclose(*errors, rel_tol=_SAME_ERROR)
