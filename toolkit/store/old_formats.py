"""Supplies the columns that a store or an export of an earlier format lacks.

Most such columns are simply empty. Those listed here can be derived from another column.

Format 2 lacks the columns from `repaired` on. Format 1 also lacks `tool`, `target`, `settings` and
`resume_key`, and the tables `residuals` and `blame`.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Derived:
    source: str
    convert: Callable[[Any], Any]


def _has_repaired_name(case: object) -> bool:
    """Formats 1 and 2 marked a repaired model only by the name of its case."""
    return isinstance(case, str) and bool(re.search(r" \(repaired\)( #\d+)?$", case))


DERIVED = {"repaired": Derived("case", _has_repaired_name)}
