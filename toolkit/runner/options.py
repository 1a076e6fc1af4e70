"""The options of one sweep, from its call and its sweep files."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from toolkit.base.errors import UsageError
from toolkit.base.home import IN_WORKER
from toolkit.base.rows import Record
from toolkit.base.settings import Settings
from toolkit.base.specs import split_names
from toolkit.cases.targets import Target, is_list
from toolkit.runner.sweep_file.reader import read_sweep_file


@dataclass(frozen=True)
class Options:
    backends: Any
    precisions: Any
    settings: Settings


def recorded(settings: Settings) -> Record:
    values = {n: getattr(settings, n) for n in ("timeout", "timing_budget", "rtol", "atol")}
    return {name: None if value is None else float(value) for name, value in values.items()}


def with_sweep_files(target: Target, given: dict[str, Any]) -> tuple[list[Any], Options]:
    """The targets with each `.toml` file opened, and its options under those that were given."""
    targets: list[Any] = []
    chosen = {name: value for name, value in given.items() if value is not None}
    from_files: dict[str, Any] = {}
    for item in _flat(target):
        if not (isinstance(item, str | os.PathLike) and str(item).lower().endswith(".toml")):
            targets.append(item)
            continue
        file = read_sweep_file(item)
        targets += file.targets
        lists = {"backends": file.backends, "precisions": file.precisions}
        for name, value in (lists | dict(file.settings)).items():
            wanted = value is not None and name not in chosen
            if wanted and from_files.setdefault(name, value) != value:
                raise UsageError(
                    f"{item} sets {name} to {value!r} and an earlier file to "
                    f"{from_files[name]!r}: run them one at a time."
                )
    if IN_WORKER in os.environ:
        raise UsageError("A module starts a sweep when imported: guard it with `if __name__`.")
    chosen = from_files | chosen
    lists = {name: chosen.pop(name, None) for name in ("backends", "precisions")}
    return targets, Options(lists["backends"], lists["precisions"], Settings(**chosen))


def listed(kind: str, value: Any) -> list[Any]:
    if isinstance(value, str):
        value = split_names([value])
    items = list(value) if isinstance(value, Iterable) else [value]
    if not items:
        raise UsageError(f"No {kind} was given: name at least one.")
    return items


def _flat(target: Any) -> list[Any]:
    return [leaf for item in target for leaf in _flat(item)] if is_list(target) else [target]
