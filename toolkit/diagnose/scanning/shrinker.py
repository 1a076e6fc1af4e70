"""Shrinks the examples that share a failure to the smallest one that still shows it."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from toolkit.base.precisions import find_precision
from toolkit.base.rows import Outcome
from toolkit.cases.case import Case, input_tensors
from toolkit.diagnose.scanning.examples import Example, ExampleGenerator
from toolkit.diagnose.scanning.signature import Signature
from toolkit.judge.accuracy import excess_limit

# An error this far over the limit is no accident of rounding. Tiny tensors have such accidents,
# so shrinking must not slip from a clear fault to a narrow miss.
_CLEAR = 4.0


@dataclass(frozen=True)
class Attempt:
    example: Example
    size: int
    """The number of entries in the example's inputs and weights."""
    outcome: Outcome

    @property
    def is_clear(self) -> bool:
        row = self.outcome.row
        limit = excess_limit(find_precision(row["precision"]))
        return row["status"] != "inaccurate" or (row.get("excess") or 0) > _CLEAR * limit


def size_of(case: Case) -> int:
    weights = case.model.parameters() if isinstance(case.model, nn.Module) else ()
    return sum(tensor.numel() for tensor in (*input_tensors(case), *weights))


def shrink(
    generator: ExampleGenerator,
    failed: list[Attempt],
    attempt: Callable[[Example], Attempt],
    seconds: float,
) -> tuple[Attempt, bool]:
    """Return the smallest attempt that fails as `failed` do, and whether the search finished."""
    smallest = start = min(failed, key=lambda known: (not known.is_clear, known.size))
    signature, deadline = Signature.of(start.outcome), time.monotonic() + seconds
    finished = True

    def still_fails(example: Example) -> bool:
        nonlocal smallest, finished
        if time.monotonic() >= deadline:
            finished = False
            return False
        tried = attempt(example)
        same = Signature.of(tried.outcome) == signature and tried.is_clear >= start.is_clear
        if same and tried.size <= smallest.size:
            smallest = tried
        return same

    generator.shrink(start.example, still_fails)
    return smallest, finished
