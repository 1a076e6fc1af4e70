"""Shows a running sweep's progress, and each row as it ends, on standard error."""

import contextlib
import math
import sys
from collections.abc import Hashable
from typing import Any

from toolkit.analysis import score_wording, wording
from toolkit.base.rows import Record
from toolkit.base.specs import format_spec
from toolkit.base.texts import visible
from toolkit.cli.streams import tell
from toolkit.runner.progress import Progress, reporter, write_above
from toolkit.store.schema import TRIALS

_EMPTY_ROW: dict[Hashable, Any] = {
    name: math.nan if c.kind == "float" else None for name, c in TRIALS.items()
}
_EMPTY_ROW["within_tolerance"] = True  # No tolerance was given, so none was missed.


class SweepProgress(contextlib.ExitStack):
    """Draws a bar in a terminal. In a log, it writes a line as each trial starts."""

    done = new_rows = 0
    _bar: Progress | None = None

    def progress(self, done: int, total: int, label: str) -> None:
        self.done = done
        if sys.stderr.isatty():
            self._bar = self._bar or self.enter_context(reporter(True, total))
            self._bar(done, total, visible(label))
        elif done < total:
            tell(f"{done + 1}/{total} {label}")

    def row(self, row: Record) -> None:
        self.done, self.new_rows = self.done + 1, self.new_rows + 1
        line = describe_row(row)
        if self._bar:
            write_above(line)
        else:
            tell(line)


def describe_row(row: Record) -> str:
    known = _EMPTY_ROW | {name: value for name, value in row.items() if value is not None}
    error, speedup = wording.error_text(known["error"]), wording.speedup_text(known)
    facts = [row["status"], error and f"error {error}", speedup and f"speed-up {speedup}"]
    facts.append(score_wording.drop_phrase(known))
    spec = format_spec(row["backend"], row["options"])
    summary = ", ".join(filter(None, [*facts, *wording.marks(known)]))
    return visible(f"  {row['case']} {spec} {row['precision']}: {summary}")
