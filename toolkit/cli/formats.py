"""Prints rows as a table, as JSON or as CSV."""

import json
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from toolkit.cli.details import details_report
from toolkit.cli.options import Format
from toolkit.cli.streams import write
from toolkit.cli.trials_report import trials_report
from toolkit.store.database import table_columns
from toolkit.store.exchange import csv_bytes


def show(rows: pd.DataFrame, layout: Format, table: str = "trials") -> None:
    if layout is Format.json:
        nested = [name for name, column in table_columns(table).items() if column.kind == "json"]
        text = json_text(rows.to_dict("records"), nested)
    elif layout is Format.csv:
        text = csv_bytes(rows).decode()
    else:
        text = trials_report(rows) if table == "trials" else details_report(rows, table)
    write(sys.stdout, text)


def json_text(rows: Iterable[dict[Any, Any]], nested: Sequence[str] = ()) -> str:
    """Write a JSON list with a row on each line. The `nested` columns become objects."""
    records = (row | {name: json.loads(row[name] or "null") for name in nested} for row in rows)
    lines = ",\n".join(json.dumps(_strict(record), allow_nan=False) for record in records)
    return f"[\n{lines}\n]\n" if lines else "[]\n"


def _strict(value: Any) -> Any:
    """Replace NaN, infinities and times, which JSON cannot hold."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict(item) for item in value]
    if pd.isna(value) or (isinstance(value, float) and math.isinf(value)):
        return None
    return value.isoformat() if isinstance(value, pd.Timestamp) else value
