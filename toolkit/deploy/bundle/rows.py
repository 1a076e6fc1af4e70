"""Reads the row that is to be saved, and refuses one that a bundle could not stand for."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch

from toolkit.backends.availability import probe
from toolkit.backends.contract import Backend
from toolkit.backends.registry import BUNDLING, find_backend
from toolkit.base.errors import UsageError
from toolkit.base.precisions import Precision, find_precision
from toolkit.base.rows import Record
from toolkit.base.specs import exact_spec
from toolkit.cases.description import Description
from toolkit.deploy.bundle.manifest import plain
from toolkit.model.fingerprint import short_hash
from toolkit.store.schema import TRIALS

_NEEDED = ("status", "backend", "options", "precision", "mode", "threads", "device")


@dataclass(frozen=True)
class Choice:
    row: Record
    """It has every column, with None where one is empty, and its JSON is parsed."""
    backend: Backend
    precision: Precision
    device: torch.device


def read_choice(row: Any) -> Choice:
    record = _record(row)
    options = record["options"] or {}
    label = f"{exact_spec(record['backend'], options)} {record['precision']}"
    if record["status"] == "built":
        raise UsageError(
            f"{label} was built but never ran, so nothing has judged it: sweep and save it on a "
            "GPU that runs it."
        )
    if record["status"] != "ok":
        raise UsageError(f"The row of {label} is {record['status']}: save one that is ok.")
    if record["mode"] != "forward":
        raise UsageError(f"A bundle has no gradients: save a forward row, not {record['mode']}.")
    backend, device = find_backend(record["backend"], **options), torch.device(record["device"])
    if not backend.can_bundle:
        raise UsageError(
            f"{label} needs the model's source to run: deploy it with tk.inference, or save a "
            f"row of one of {', '.join(BUNDLING)}."
        )
    if problem := (found := probe(backend, device)).problem or found.builds_only:
        raise UsageError(f"Saving runs {label} on {device} again, which fails here. {problem}")
    return Choice(record, backend, find_precision(record["precision"]), device)


def require_same_case(row: Record, case: Description) -> None:
    if row["case_key"] is None:
        raise _incomplete("case_key")
    if row["case_key"] not in (key := case.key(), short_hash(key, case.detail)):
        named = f", which is {row['target']}" if row["target"] else ""
        raise UsageError(
            f"The row was measured on other weights, inputs or data than {case.name} has: pass "
            f"the case that was swept{named}, or sweep this one."
        )


def as_frame(row: Record) -> pd.DataFrame:
    texts = {k: json.dumps(v) for k, v in row.items() if TRIALS[k].kind == "json" and v is not None}
    return pd.DataFrame([{k: v for k, v in (row | texts).items() if v is not None}])


def _record(row: Any) -> Record:
    if isinstance(row, pd.DataFrame):
        if len(row) != 1:
            raise UsageError(f"A bundle holds one row, and this frame has {len(row)}: pick one.")
        row = row.iloc[0]
    if not isinstance(row, Mapping | pd.Series):
        raise UsageError(
            f"The row is a {type(row).__name__}: pass a sweep's, such as tk.best(df).iloc[0]."
        )
    record = {name: plain(row.get(name)) for name in TRIALS}
    for name in _NEEDED:  # A CSV file loses empty options.
        if name not in row or (name != "options" and record[name] in (None, "")):
            raise _incomplete(name)
    for name, value in record.items():
        if value == "":
            record[name] = None
        elif TRIALS[name].kind == "int" and isinstance(value, float):
            record[name] = int(value)
        elif TRIALS[name].kind == "json" and isinstance(value, str):
            try:
                record[name] = json.loads(value)
            except ValueError:
                raise _incomplete(name) from None
    return record


def _incomplete(column: str) -> UsageError:
    return UsageError(f"The row has no valid {column}: pass it whole, as the sweep returned it.")
