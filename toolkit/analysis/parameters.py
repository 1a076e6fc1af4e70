"""Finds the cases that differ in one parameter alone, so that a chart may join them with a line."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pandas as pd

from toolkit.analysis.groups import CONDITIONS, version_name
from toolkit.analysis.selection import KEY
from toolkit.analysis.wording import Row, json_value, records
from toolkit.base.specs import format_value
from toolkit.base.texts import visible

# The inputs and ranges of a family, or of a function in a grid, follow from its parameters.
_DERIVED = ("inputs", "dynamic")
# The digest tells the versions of a case file apart, but it cannot be an axis.
_DIGEST = "sha256"
_COLUMNS = ("threads", "distribution", "seed")
_OWN_MODELS = ("", "custom", "file", "models")
_NUMBER = re.compile(r"\d+")


@dataclass(frozen=True)
class Value:
    label: str
    size: float | None
    """A number itself, or a shape's count of elements; None for anything else."""


@dataclass(frozen=True)
class Series:
    title: str
    values: dict[int, Value]
    """The parameter's value in each group of rows."""


def swept(rows: pd.DataFrame) -> dict[str, list[Series]]:
    """Return each parameter that `current` rows vary, with the cases that differ only in it."""
    cases = records(rows.sort_values("created_at").drop_duplicates("group", keep="last"))
    by_group = {case["group"]: case for case in cases}
    kinds: dict[tuple[str, ...], list[tuple[int, dict[str, Value]]]] = defaultdict(list)
    for case in sorted(cases, key=lambda case: case["group"]):
        name, settings = _settings(case)
        fixed = [str(case[column]) for column in CONDITIONS if column not in _COLUMNS]
        kinds[name, *fixed, *settings].append((case["group"], settings))
    found: dict[str, list[Series]] = defaultdict(list)
    places = {(machine, device) for _, _, machine, _, device, *_ in kinds}
    hosts = Counter(machine for machine, host in {kind[2:4] for kind in kinds} if host)
    for (name, mode, machine, host, device, *_), members in kinds.items():
        context = [mode] * (mode != "forward") + [machine, device] * (len(places) > 1)
        context += [f"host {host}"] * bool(host and hosts[machine] > 1)
        for parameter, series in _series(name, context, members, by_group):
            found[parameter].append(series)
    return dict(found)


def value_of(value: Any) -> Value:
    if isinstance(value, dict):  # The shapes of several inputs.
        parts = [value_of(part) for part in value.values()]
        sizes = [part.size for part in parts if part.size is not None]
        total = sum(sizes) if len(sizes) == len(parts) else None
        return Value(", ".join(part.label for part in parts), total)
    if isinstance(value, list) and all(type(size) is int for size in value):
        return Value(format_value(value), math.prod(value))
    is_number = type(value) in (int, float) and math.isfinite(value)
    label = "none" if value is None or value == "" else visible(format_value(value))
    return Value(label, value if is_number else None)


def shape_value(text: str) -> Value:
    """Return the value of a detail record's `shape`, such as `4x10x16, 4x16`."""
    shapes = re.findall(r"\d+(?:x\d+)*", text)
    size = sum(math.prod(map(int, shape.split("x"))) for shape in shapes)
    return Value(visible(text), size or None)


def with_trial_faults(shapes: pd.DataFrame, trials: pd.DataFrame) -> pd.DataFrame:
    """Give the records of shapes their trial's status, where no single shape explains it.

    A stale output, a result that changed during timing and a fallback are found for a whole trial.
    """
    whole = shapes[KEY].merge(trials[[*KEY, "status"]], how="left")["status"].set_axis(shapes.index)
    own = shapes["status"]
    accounted = (own == whole).groupby([shapes[name] for name in KEY]).transform("any")
    return shapes.assign(status=own.where(accounted | (own != "ok"), whole))


def _settings(case: Row) -> tuple[str, dict[str, Value]]:
    """Return the name of the case's model or family, and the values that make it this variant."""
    params = json_value(case["params"], dict)
    columns = {name: None if pd.isna(case[name]) else case[name] for name in _COLUMNS}
    if case["family"] == "custom" and (function := _grid_function(case["case"], params)):
        name = function + " (repaired)" * case["repaired"]
        params = {key: value for key, value in params.items() if key not in _DERIVED}
    elif case["family"] in _OWN_MODELS:
        # Only its name says which model it is. Sizes in the name belong to the variant.
        sizes = set(_NUMBER.findall(str(params.get("inputs"))))
        name = re.sub(r" #\d+$", "", case["case"])
        name = _NUMBER.sub(lambda match: "*" if match[0] in sizes else match[0], name)
        params = {key: value for key, value in params.items() if key not in ("dynamic", "repair")}
    else:
        name, params = case["family"], {k: v for k, v in params.items() if k not in _DERIVED}
    return name, {key: value_of(value) for key, value in sorted((params | columns).items())}


def _grid_function(name: str, params: dict[str, Any]) -> str:
    """Return `make_case` for the case `make_case:batch=8` of a grid, or else an empty string."""
    starts = [name.index(f":{key}=") for key in params if f":{key}=" in name]
    return name[: min(starts, default=0)]


def _series(
    name: str,
    context: list[str],
    members: list[tuple[int, dict[str, Value]]],
    by_group: dict[int, Row],
) -> Iterator[tuple[str, Series]]:
    varied = [key for key in members[0][1] if len({own[key].label for _, own in members}) > 1]
    for parameter in [key for key in varied if key != _DIGEST]:
        others = [key for key in varied if key != parameter]
        # If cases differ in nothing that is recorded, the newest counts.
        lines: dict[tuple[str, ...], dict[Value, int]] = defaultdict(dict)
        for group, own in members:
            line, value = lines[tuple(own[key].label for key in others)], own[parameter]
            if (
                value not in line
                or not by_group[group]["created_at"] < by_group[line[value]]["created_at"]
            ):
                line[value] = group
        lines = {rest: line for rest, line in lines.items() if len(line) > 1}
        distinguishing = [n for n in range(len(others)) if len({rest[n] for rest in lines}) > 1]
        for rest, line in lines.items():
            details = [*context, *(f"{others[n]}={rest[n]}" for n in distinguishing)]
            drawn = [by_group[group] for group in line.values()]
            if drawn[0]["edited"] and len({case["case_key"] for case in drawn}) == 1:
                details.append(version_name(drawn[0]["first_seen"]))
            detail = ", ".join(details)
            title = visible((name or "unnamed") + (detail and f" ({detail})"))
            yield parameter, Series(title, {group: value for value, group in line.items()})
