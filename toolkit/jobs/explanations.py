"""`opgauge explain` for a stored row, in the background."""

import itertools
import re
import shlex
from pathlib import Path
from typing import Any

import pandas as pd

from toolkit.analysis.wording import Row, backend_label, json_value
from toolkit.base.errors import UsageError
from toolkit.base.settings import DEFAULTS
from toolkit.cases.named_model import read_named_model
from toolkit.cases.source_text import read_source, text_digest
from toolkit.cli.explaining import blame_table
from toolkit.jobs.access import is_built_in, require_harmless
from toolkit.jobs.job import Job, Slot
from toolkit.runner.progress import Progress

# A case of the `models` suite. Without a dot, it cannot be a case file.
_REAL_MODEL = re.compile(r"models/[\w-]+", re.ASCII)
_SHORT_FLAGS = {"precision": "-p", "backend": "-b"}


class Explanation(Job):
    def __init__(self, row: Row, store: Path) -> None:
        self.run_id, self.trial_key = row["run_id"], row["trial_key"]
        super().__init__(f"{__name__}:run", row["target"], _options(row, store))


EXPLANATIONS: Slot[Explanation] = Slot("explanation")


def command(row: Row, store: Path) -> str:
    options = _options(row, store).items()
    flags = ((_SHORT_FLAGS.get(name, f"--{name}"), str(value)) for name, value in options)
    return shlex.join(["opgauge", "explain", row["target"], *itertools.chain(*flags)])


def case_source(row: Row) -> str | None:
    """The code that would run, or None for a built-in case."""
    if is_built_in(row["target"]) or _REAL_MODEL.fullmatch(row["target"]):
        return None
    text = re.sub(r"(?<=\.py)@[a-z-]+$", "", row["target"])  # A stress's distribution.
    path, model = Path(text), read_named_model(text)
    if model and not model.is_plain_case_file:
        # Loading a .pt2 file or a reference can run code too, and a page cannot show all of it.
        raise UsageError(
            "The dashboard runs only a case file whose code it can show: run opgauge explain on "
            "this target yourself."
        )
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


def run(report: Progress, target: str, options: dict[str, Any]) -> str:
    """Give the text that the command prints."""
    from toolkit.diagnose import WorkerFailed, explain

    try:
        return blame_table(explain(target, **options, progress=report))
    except WorkerFailed as failure:
        raise UsageError(f"{failure.status}: {failure.message}") from None


def _options(row: Row, store: Path) -> dict[str, Any]:
    options = {"precision": row["precision"], "backend": backend_label(row), "store": str(store)}
    if row["device"] == "cpu":  # A GPU may be another machine's, so it is left to the default.
        options["device"] = "cpu"
    # With other settings it would explain another trial, which may be sound.
    training = json_value(row["params"], dict) if row["mode"] == "train" else {}
    settings = {name: row[name] for name in ("seed", "mode", "threads")}
    for name, value in (settings | {name: training.get(name) for name in ("steps", "lr")}).items():
        if pd.notna(value) is True and value not in ("", DEFAULTS[name]):
            options[name] = value
    return options
