"""Words a row's values, in the same way for the terminal, the charts and the dashboard."""

import json
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import pandas as pd

from toolkit.base.errors import UsageError
from toolkit.base.precisions import Precision, find_precision
from toolkit.base.specs import exact_spec
from toolkit.base.texts import visible
from toolkit.store.schema import TRIALS

Row = Mapping[Hashable, Any]

_FLAGS = {
    "emulated": "emulated",
    "weak": "weak_check",
    "inconclusive": "inconclusive",
    "mutates": "mutates_inputs",
    "launch-bound": "launch_bound",
}
_OFF_TOLERANCE = "off-tolerance"
MARKS = {mark: TRIALS[column].meaning for mark, column in _FLAGS.items()} | {
    _OFF_TOLERANCE: "an entry missed the sweep's rtol and atol"
}
"""The meaning of each mark that qualifies a row's numbers."""


def records(rows: pd.DataFrame) -> list[Row]:
    """Return what `to_dict("records")` does, several times faster."""
    columns = [rows[name].tolist() for name in rows]
    names = list(rows.columns)
    return [dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True)]


def json_value(text: str, kind: type) -> Any:
    """Parse a JSON cell. Return an empty `kind` if it holds anything else."""
    try:
        value = json.loads(text)
    except (ValueError, TypeError):
        return kind()
    return value if isinstance(value, kind) else kind()


def precision_of(row: Row) -> Precision | None:
    """Return the row's precision, or None if this release does not know it."""
    try:
        return find_precision(row["precision"])
    except UsageError:
        return None


def is_quantised(row: Row) -> bool:
    return bool((precision := precision_of(row)) and precision.quantised)


def marks(row: Row) -> list[str]:
    if row["status"] != "ok" and math.isnan(row["error"]):
        return []  # It never ran, so there is no number to doubt.
    found = [mark for mark, column in _FLAGS.items() if row[column]]
    return found if row["within_tolerance"] else [*found, _OFF_TOLERANCE]


def backend_label(row: Row) -> str:
    """Return the backend with its options, as `-b` takes it."""
    try:
        options = json.loads(row["options"] or "{}")
    except ValueError:
        options = None
    if isinstance(options, dict):
        return visible(exact_spec(row["backend"], options))
    return visible(f"{row['backend']}:{row['options']}")


def choice_label(row: Row) -> str:
    return f"{backend_label(row)} {visible(row['precision'])}"


def conditions(rows: pd.DataFrame) -> list[str]:
    """Return a line for each machine, host, device and thread count of the rows."""
    places = rows[["machine", "host", "device", "threads"]].drop_duplicates()
    return [
        visible(
            f"{machine}, {device}"
            + ("" if pd.isna(threads) else f", {counted(threads, 'thread')}")
            + (host and f", host {host}")
        )
        for machine, host, device, threads in places.itertuples(index=False)
    ]


def when(moment: pd.Timestamp) -> str:
    """Format the moment in local time."""
    return "undated" if pd.isna(moment) else f"{moment.to_pydatetime().astimezone():%b %d %H:%M:%S}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" + ("" if count == 1 else "s")


def tally(words: Iterable[str]) -> str:
    """Count the words, commonest first, as in `12 ok, 3 built`."""
    counts = Counter(words.tolist() if isinstance(words, pd.Series) else words).most_common()
    return ", ".join(f"{count} {visible(str(word))}" for word, count in counts)


def error_text(error: float) -> str:
    """Show two digits, since other inputs from the same distribution would change the third."""
    return "" if math.isnan(error) else "0" if error == 0 else f"{error:.1e}"


def excess_text(excess: float) -> str:
    if not 0 <= excess < 1000:
        return error_text(excess)
    return f"{float(f'{excess:.2g}'):g}" if excess >= 0.01 or not excess else "<0.01"


def latency_text(row: Row) -> str:
    """Show milliseconds to three digits, or to two if the timing was noisy."""
    value = row["latency_ms"]
    if not 0 < value < math.inf:
        return ""
    rounded = float(f"{value:.{2 if row['inconclusive'] else 3}g}")
    decimals = (1 if row["inconclusive"] else 2) - math.floor(math.log10(rounded))
    return f"{rounded:.{max(decimals, 0)}f}"


def speedup_text(row: Row) -> str:
    return f"{row['speedup']:.{_decimals(row)}f}x" if 0 < row["speedup"] < math.inf else ""


def rounded_speedup(row: Row) -> float:
    """Return the number that `speedup_text` shows, or NaN."""
    return round(row["speedup"], _decimals(row)) if 0 < row["speedup"] < math.inf else math.nan


def interval_text(row: Row) -> str:
    """Round the interval outwards, so that it never looks tighter than it is."""
    low, high = row["speedup_low"], row["speedup_high"]
    if not (0 < low <= high < math.inf and speedup_text(row)):
        return ""
    decimals = _decimals(row)
    scale = 10**decimals
    low, high = math.floor(round(low * scale, 6)), math.ceil(round(high * scale, 6))
    return f"{low / scale:.{decimals}f}-{high / scale:.{decimals}f}"


def _decimals(row: Row) -> int:
    """Count the decimals down to the first doubtful digit, for two or three digits in all."""
    magnitude = math.floor(math.log10(row["speedup"]))
    width = row["speedup_high"] - row["speedup_low"]
    unknown = magnitude - 1 if row.get("inconclusive") is True else magnitude - 2
    doubtful = math.floor(math.log10(width)) if 0 < width < math.inf else unknown
    return max(0, -min(max(doubtful, magnitude - 2), magnitude - 1))
