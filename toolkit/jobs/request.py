"""Turns a form's entries into a sweep's targets, its count of cases and its command line."""

import itertools
import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from toolkit.base.errors import UsageError
from toolkit.base.specs import exact_text, parse_spec
from toolkit.jobs.capabilities import Capabilities, Parameter

MOST_COMBINATIONS = 1000
TUNING_DEFAULTS = {"budget": 0.01, "time_limit": 600}


@dataclass(frozen=True)
class Request:
    targets: tuple[str, ...]
    backends: tuple[str, ...] | None = None
    precisions: tuple[str, ...] | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    """Further arguments of `sweep` or `tune`, where they differ from its defaults."""
    tunes: bool = False

    def command(self, store: Path) -> str:
        """Return the shell command that runs the same."""
        words = ["opgauge", "tune" if self.tunes else "sweep", *self.targets]
        for backend in self.backends or ():
            words += ["-b", backend]
        if self.precisions:
            words += ["-p", ",".join(self.precisions)]
        for name, value in (self.settings | {"store": store}).items():
            words += [f"--{name.replace('_', '-')}", str(value)]
        return shlex.join(words + ["--out", "bundle"] * self.tunes)


def combinations(
    name: str, parameters: Sequence[Parameter], texts: Mapping[str, Sequence[str]]
) -> list[str]:
    """Return a `name:key=value` for each combination. A parameter without texts is left out."""
    axes = []
    for parameter in parameters:
        try:
            values = dict.fromkeys(map(parameter.read, texts.get(parameter.name, ())))
        except UsageError as error:
            raise UsageError(f"{name}: {error}") from None
        # A default is spelled out only beside other values, to tell the names apart.
        if list(values) not in ([], [parameter.default]):
            axes.append([f"{parameter.name}={exact_text(value)}" for value in values])
    if (count := math.prod(map(len, axes))) > MOST_COMBINATIONS:
        raise UsageError(
            f"{name} has {count} combinations and this page takes {MOST_COMBINATIONS}: "
            "remove some values, or use tk.grid."
        )
    return [":".join([name, *pairs]) for pairs in itertools.product(*axes)]


def count_cases(targets: Sequence[str], capabilities: Capabilities) -> int:
    """Count the cases as the sweep will: one that is named in two ways runs once."""
    return len({case for target in targets for case in _cases(target, capabilities)})


def _cases(target: str, capabilities: Capabilities) -> list[str]:
    if target in capabilities.suites:
        chosen = [
            (n, p) for n, f in capabilities.families.items() for p in f.suites[target].values()
        ]
        return [_identity(name, params, capabilities) for name, params in chosen]
    name = target.replace("/", ":").partition(":")[0]
    if (family := capabilities.families.get(name)) is None:
        return [target]
    if target == name:
        return [_identity(name, params, capabilities) for params in family.suites["core"].values()]
    if target.startswith(f"{name}/"):
        named = {label: p for suite in family.suites.values() for label, p in suite.items()}
        return [_identity(name, named[target.partition("/")[2]], capabilities)]
    texts = parse_spec(target)[1]
    params = {p.name: p.read(texts[p.name]) for p in family.parameters if p.name in texts}
    return [_identity(name, params, capabilities)]


def _identity(name: str, params: Mapping[str, Any], capabilities: Capabilities) -> str:
    return repr(
        [name, *(params.get(p.name, p.default) for p in capabilities.families[name].parameters)]
    )
