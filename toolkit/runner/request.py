"""What one sweep is asked to run, from its arguments and its `.toml` files."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from toolkit.base.errors import UsageError
from toolkit.base.home import IN_WORKER
from toolkit.base.limits import Limits
from toolkit.base.settings import DEFAULT_SETTINGS, Settings, require_setting
from toolkit.base.specs import split_names
from toolkit.cases.catalog import CaseFactory
from toolkit.cases.targets import Target, factories, is_list, using
from toolkit.runner.sweep_file.reader import read_sweep_file


@dataclass(frozen=True)
class SweepRequest:
    cases: list[CaseFactory]
    backends: list[Any] | None
    """None for the defaults of the machine that runs the trials, and so for `precisions`."""
    precisions: list[Any] | None
    settings: Settings
    threads: list[int]
    """Each case runs with each of these. `settings` has the largest."""


def read_request(target: Target, arguments: dict[str, Any], limits: Limits) -> SweepRequest:
    """An argument that is None takes its value from a sweep file, or else its default."""
    require_outside_worker("sweep")
    given = {name: value for name, value in arguments.items() if value is not None}
    targets, from_files = _open_sweep_files(target, given)
    chosen = from_files | given
    backends, precisions = (chosen.pop(name, None) for name in ("backends", "precisions"))
    extras = [chosen.pop(name, None) for name in ("data", "metric", "reference")]
    threads = _thread_counts(chosen.pop("threads", DEFAULT_SETTINGS.threads))
    settings = Settings(**chosen, threads=max(threads), limits=limits)
    cases = factories(targets, settings.seed, settings.mode == "train", limits)
    return SweepRequest(
        listed("case", [using(make, *extras) for make in cases]),
        None if backends is None else listed("backend", backends),
        None if precisions is None else listed("precision", precisions),
        settings,
        threads,
    )


def require_outside_worker(tool: str) -> None:
    """A worker imports the user's modules, and one that starts a worker would never end."""
    if IN_WORKER in os.environ:
        raise UsageError(f"A module calls {tool} when imported: guard it with `if __name__`.")


def _open_sweep_files(target: Target, given: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The targets with each file replaced by its own, and the options that only the files set."""
    targets: list[Any] = []
    options: dict[str, Any] = {}
    for item in _flat(target):
        if not (isinstance(item, str | os.PathLike) and str(item).lower().endswith(".toml")):
            targets.append(item)
            continue
        file = read_sweep_file(item)
        targets += file.targets
        lists = {"backends": file.backends, "precisions": file.precisions}
        for name, value in (lists | dict(file.settings)).items():
            if value is not None and name not in given and options.setdefault(name, value) != value:
                raise UsageError(
                    f"{item} sets {name} to {value!r} and an earlier file to "
                    f"{options[name]!r}: run them one at a time."
                )
    return targets, options


def _thread_counts(value: Any) -> list[int]:
    counts = list(value) if isinstance(value, list | tuple | range) and value else [value]
    for count in counts:
        require_setting("threads", count)
    return list(dict.fromkeys(counts))


def listed(kind: str, value: Any) -> list[Any]:
    if isinstance(value, str):
        value = split_names([value])
    items = list(value) if isinstance(value, Iterable) else [value]
    if not items:
        raise UsageError(f"No {kind} was given: name at least one.")
    return items


def _flat(target: Any) -> list[Any]:
    return [leaf for item in target for leaf in _flat(item)] if is_list(target) else [target]
