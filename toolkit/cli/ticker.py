"""What a running sweep shows on standard error: each row as it ends, and how far it has got."""

import contextlib
import math
import sys
from collections.abc import Hashable
from typing import Any

from toolkit.analysis import wording
from toolkit.base.rows import Record
from toolkit.base.specs import format_spec
from toolkit.base.texts import visible
from toolkit.cli.streams import tell
from toolkit.runner.progress import Progress, reporter, write_above
from toolkit.store.schema import TRIALS

_BLANK: dict[Hashable, Any] = {
    name: math.nan if c.kind == "float" else None for name, c in TRIALS.items()
}
_BLANK["within_tolerance"] = True  # No tolerance was given, so none was missed.


class Ticker(contextlib.ExitStack):
    """A bar in a terminal, and a line as each trial starts in a log."""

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
        known = _BLANK | {name: value for name, value in row.items() if value is not None}
        error, speedup = wording.error_text(known["error"]), wording.speedup_text(known)
        facts = [row["status"], error and f"error {error}", speedup and f"speed-up {speedup}"]
        spec = format_spec(row["backend"], row["options"])
        summary = ", ".join(filter(None, [*facts, *wording.marks(known)]))
        line = f"  {row['case']} {spec} {row['precision']}: {summary}"
        if self._bar:
            write_above(visible(line))
        else:
            tell(line)
