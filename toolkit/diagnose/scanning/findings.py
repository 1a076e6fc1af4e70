"""The result of a scan: how many examples really ran, and each kind of failure."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from toolkit.analysis.wording import counted
from toolkit.base.rows import FAILURES
from toolkit.base.texts import visible


@dataclass(frozen=True)
class Failure:
    status: str
    stage: str
    kind: str
    count: int
    """How many of the drawn examples failed in this way."""
    target: str
    """The smallest example, as a target that `sweep` takes with the scan's seed."""
    message: str
    file: Path | None
    """The example's case file, or None if that could not be written."""
    notes: tuple[str, ...] = ()
    """Reasons to doubt that it is the smallest, or that the file shows it."""


@dataclass(frozen=True, eq=False, repr=False)
class Scan:
    """The result of `scan`. Printing it gives the report."""

    title: str
    asked: int
    rows: pd.DataFrame
    """One row for each drawn example that was tried, as in the store."""
    failures: list[Failure]
    notes: tuple[str, ...] = ()

    @property
    def counts(self) -> Counter[str]:
        """Count the examples by status. A pass that a wrong answer would also get is `weak`."""
        weak = (self.rows["status"] == "ok") & self.rows["weak_check"].fillna(False)
        return Counter(self.rows["status"].where(~weak, "weak"))

    @property
    def passed(self) -> int:
        return self.counts["ok"]

    @property
    def failed(self) -> int:
        return sum(self.counts[status] for status in FAILURES)

    @property
    def ran(self) -> int:
        """The number of examples that really tested the backend, by passing or failing."""
        return self.passed + self.failed

    @property
    def ok(self) -> bool:
        """Whether something really ran and nothing failed."""
        return self.passed > 0 and not self.failed

    def __repr__(self) -> str:
        lines = [self.title, *self._summary(), *self.notes]
        for failure in self.failures:
            examples = counted(failure.count, "example")
            lines += ["", f"{failure.status} ({failure.kind}) in {examples}. The smallest:"]
            details = [failure.target, failure.message, *failure.notes]
            details += [f"Case file: {failure.file}"] if failure.file else []
            lines += [f"  {line}" for line in details]
        return "\n".join(map(visible, lines))

    def _summary(self) -> list[str]:
        lines = [
            f"{self.ran} of {counted(self.asked, 'example')} really ran: {self.passed} passed, "
            f"{self.failed} failed."
        ]
        for word, count in self.counts.most_common():
            if word == "weak":
                lines.append(f"{count} proved nothing: a wrong answer would have passed too.")
            elif word == "ill_conditioned":
                lines.append(f"{count} proved nothing: rounding alone destroys the result.")
            elif word not in ("ok", *FAILURES):
                first = self.rows.loc[self.rows["status"] == word, "message"].iloc[0]
                lines.append(f"{count} did not run ({word}), such as: {first}")
        if emulated := int(self.rows["emulated"].sum()):
            lines.append(f"{emulated} computed in another precision than asked.")
        return lines if self.ran else [*lines, "Nothing was tested, so this is no success."]
