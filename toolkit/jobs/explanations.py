"""`opgauge explain` for a stored row, in the background."""

import re
import shlex
from pathlib import Path

import pandas as pd

from toolkit.analysis.wording import Row, backend_label, json_value
from toolkit.base.errors import UsageError
from toolkit.cases.source_text import read_source, text_digest
from toolkit.jobs.access import is_built_in, require_harmless
from toolkit.jobs.job import Job, Slot


class Explanation(Job):
    def __init__(self, row: Row, store: Path) -> None:
        self.trial_key = row["trial_key"]
        super().__init__("toolkit", *_arguments(row, store))


EXPLANATIONS: Slot[Explanation] = Slot("explanation")


def command(row: Row, store: Path) -> str:
    return shlex.join(["opgauge", *_arguments(row, store)])


def case_source(row: Row) -> str | None:
    """The code that would run, or None for a built-in case."""
    if is_built_in(row["target"]):
        return None
    path = Path(re.sub(r"(?<=\.py)@[a-z-]+$", "", row["target"]))  # A stress's distribution.
    try:
        if not (path.is_absolute() and path.is_file()):
            raise OSError("no such file")
        source = read_source(path)
    except (OSError, ValueError, UsageError) as error:
        raise UsageError(
            f"Cannot read the case file {path} ({error}): run opgauge explain on your copy of it."
        ) from error
    if text_digest(source) != json_value(row["params"], dict).get("sha256"):
        raise UsageError(
            f"{path} is not the file that this trial ran: sweep it again, then explain the new row."
        )
    return source


def require_explainable(row: Row, *, local: bool) -> None:
    """A row may come from anyone's store, so it gets no more trust than the visitor."""
    if not row["target"]:
        raise UsageError(
            "This row does not say how to make its case again: in Python, call "
            f"tk.explain(case, precision={row['precision']!r})."
        )
    if not local:
        require_harmless([row["target"]], [backend_label(row)])
    case_source(row)


def start_explanation(row: Row, store: Path, *, local: bool) -> Explanation:
    require_explainable(row, local=local)
    return EXPLANATIONS.start(lambda: Explanation(row, store))


def _arguments(row: Row, store: Path) -> list[str]:
    options = ["-p", row["precision"], "-b", backend_label(row), "--store", str(store)]
    # A GPU may be another machine's, so it is left to the default.
    options += ["--device", "cpu"] * (row["device"] == "cpu")
    if pd.notna(seed := row["seed"]) and seed:
        options += ["--seed", str(int(seed))]
    return ["explain", row["target"], *options]
