"""Which modules are kept: as the search chooses them, and as a user names them."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from toolkit.base.errors import UsageError, unknown
from toolkit.diagnose.boundaries import ROOT, lineage, parent_of
from toolkit.diagnose.survey import Survey

Unit = frozenset[str]
"""Modules whose own code must have one precision: as a rule, a single module."""

_MOST_NAMES_LISTED = 12


@dataclass(frozen=True)
class Selection:
    keep_fp32: tuple[str, ...] = ()
    keep_low: tuple[str, ...] = ()
    """Modules inside those that stay in the precision. The nearest named module decides."""

    @classmethod
    def of(cls, kept: Collection[str], survey: Survey) -> "Selection":
        """The names for keeping the own code of exactly these modules."""
        working = [
            name for name in survey.names if name in survey.roles and survey.roles[name].work
        ]
        above_low = {m for name in working if name not in kept for m in lineage(name)}
        above_kept = {m for name in kept for m in lineage(name)}
        above_work = above_low | above_kept
        wide: dict[str | None, bool] = {None: False}
        keep_fp32, keep_low = [], []
        for name in survey.names:  # Parents come first.
            parent = parent_of(name)
            wide[name] = inherited = wide.get(parent, False)
            if name in kept:
                wide[name] = True
                if not inherited or parent in above_low:
                    keep_fp32.append(name)
            elif inherited and name in above_work and (name in working or name not in above_kept):
                wide[name] = False
                keep_low.append(name)
        return cls(tuple(keep_fp32), tuple(keep_low))

    @classmethod
    def named(cls, keep_fp32: Iterable[str], keep_low: Iterable[str]) -> "Selection":
        lists = []
        for label, names in (("keep_fp32", keep_fp32), ("keep_low", keep_low)):
            listed = (
                list(names)
                if isinstance(names, Iterable) and not isinstance(names, str)
                else [names]
            )
            if not all(isinstance(name, str) for name in listed):
                raise UsageError(f"{label} takes the names of modules, not {names!r}.")
            lists.append(tuple(name or ROOT for name in listed))
        if both := set(lists[0]) & set(lists[1]):
            raise UsageError(f"{min(both)} is in keep_fp32 and in keep_low: drop it from one.")
        return cls(*lists)

    def wide(self, names: list[str]) -> frozenset[str]:
        """Every module whose own code runs wide."""
        said = dict.fromkeys(self.keep_fp32, True) | dict.fromkeys(self.keep_low, False)
        for name in said.keys() - set(names):
            nearest = sorted(names, key=lambda known: -_common(known, name))
            raise unknown("module", name, nearest[:_MOST_NAMES_LISTED])
        return frozenset(
            n for n in names if next((said[m] for m in lineage(n) if m in said), False)
        )


def units(survey: Survey, owners: dict[int, set[str]]) -> list[Unit]:
    """The modules that do work, in the order in which they first ran.

    One that reads a weight which is not its own cannot be given a copy in another dtype, so it is
    joined with the weight's other readers.
    """
    joined = {name: frozenset([name]) for name, role in survey.roles.items() if role.work}
    for index, readers in survey.readers.items():
        if not readers <= owners.get(index, set()):
            unit = frozenset().union(*(joined[name] for name in readers))
            joined |= dict.fromkeys(unit, unit)
    return list(dict.fromkeys(joined.values()))


def _common(one: str, other: str) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(one), len(other)))
