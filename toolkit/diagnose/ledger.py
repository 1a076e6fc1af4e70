"""Each module's local and accumulated error, from the tensors that cross its boundary.

The case runs once in the precision and twice in float64. The first float64 run only compares. The
second continues from the precision's tensors at each boundary, so any difference arose since the
last one, in the code of one module.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from toolkit.cases.frozen import InputSet
from toolkit.deploy.dispatcher import plainly
from toolkit.diagnose.boundaries import INPUTS, Calls
from toolkit.diagnose.survey import MASKED, entries
from toolkit.judge.accuracy import Expected, ratio
from toolkit.judge.prepared import PreparedModel


@dataclass
class Account:
    type: str = ""
    calls: int = 0
    error: float = 0.0
    accumulated: float = 0.0
    nonfinite: int = 0
    first_nonfinite: float = math.inf
    """Its place in the order in which modules first gave a NaN or Inf."""


class Crossing(NamedTuple):
    """One entry to a module or exit from it. It names the same event in two runs of a model."""

    module: str
    leaving: bool
    call: int


Visit = Callable[[Crossing, str, list[Tensor], int], None]
"""Gets a crossing, the module whose code led to it, its tensors, and how many are results."""


class _Crossings(Calls):
    def __init__(self, prepared: PreparedModel, visit: Visit) -> None:
        super().__init__(prepared.model)
        self._visit = visit
        self._counts: Counter[tuple[str, bool]] = Counter()

    def enter(self, name: str, args: Any, kwargs: Any) -> None:
        self._cross(name, False, self.current, None, (args, kwargs))

    def leave(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        # The arguments too, since an in-place module delivers its work through them.
        self._cross(name, True, name, result, (args, kwargs))

    def _cross(self, name: str, leaving: bool, author: str, result: Any, arguments: Any) -> None:
        self._counts[name, leaving] += 1
        results, others = entries(result), entries(arguments)
        crossing = Crossing(name, leaving, self._counts[name, leaving])
        self._visit(crossing, author, results + others, len(results) or len(others))


class Ledger:
    """Its methods each take a private instance, and use it up."""

    def __init__(self, input_set: InputSet) -> None:
        self.accounts: dict[str, Account] = {}
        self._input_set = input_set
        self._actual: dict[Crossing, list[Tensor]] = {}
        self._overflows = 0

    def record(self, prepared: PreparedModel) -> None:
        for name, module in self._run(prepared, self._record).modules.items():
            if name in self.accounts:
                self.accounts[name].type = type(module).__name__

    def accumulate(self, reference: PreparedModel) -> None:
        self._run(reference, self._accumulate)

    def compare(self, reference: PreparedModel) -> None:
        self._run(reference, self._compare)
        inputs = self.accounts[INPUTS]
        inputs.accumulated = math.inf if inputs.nonfinite else inputs.error

    def _run(self, prepared: PreparedModel, visit: Visit) -> Calls:
        calls = _Crossings(prepared, visit)
        args, kwargs = prepared.arguments(self._input_set)
        with plainly(), torch.no_grad(), prepared.arithmetic():
            prepared.module(*args, **kwargs)
        return calls

    def _record(self, crossing: Crossing, author: str, tensors: list[Tensor], _: int) -> None:
        self._actual[crossing] = [tensor.detach().clone() for tensor in tensors]
        self.accounts.setdefault(author, Account()).calls += crossing.leaving

    def _accumulate(self, crossing: Crossing, author: str, tensors: list[Tensor], n: int) -> None:
        if crossing.leaving and crossing in self._actual:
            account = self.accounts[author]
            for tensor, actual in zip(tensors[:n], self._actual[crossing], strict=False):
                if _is_dense(tensor):
                    error, nonfinite = _error(tensor, actual)
                    account.accumulated = max(account.accumulated, math.inf if nonfinite else error)

    def _compare(self, crossing: Crossing, author: str, tensors: list[Tensor], _: int) -> None:
        actuals = self._actual.pop(crossing, None)
        if actuals is None and (crossing.leaving or author not in self.accounts):
            return  # Inside a call that only float64 makes, for which its caller was blamed.
        account = self.accounts.setdefault(author, Account())
        if actuals is None or [t.shape for t in actuals] != [t.shape for t in tensors]:
            account.error = math.inf  # Rounding sent its code down another branch.
            return
        for tensor, actual in zip(tensors, actuals, strict=True):
            if _is_dense(tensor):
                self._charge(account, *_error(tensor, actual))
                _overwrite(tensor, actual)

    def _charge(self, account: Account, error: float, nonfinite: int) -> None:
        account.error = max(account.error, error)
        if nonfinite and not account.nonfinite:
            account.first_nonfinite, self._overflows = self._overflows, self._overflows + 1
        account.nonfinite += nonfinite


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided


def _error(tensor: Tensor, actual: Tensor) -> tuple[float, int]:
    """Over the finite entries, and how many others there are."""
    if tensor.is_floating_point():  # A mask loses nothing by becoming minus infinity.
        tensor = tensor.masked_fill(tensor < MASKED, -math.inf)
    expected = Expected(tensor)
    distance, nonfinite = expected.distance(actual)
    return ratio(distance.l2, expected.size.l2), nonfinite


def _overwrite(tensor: Tensor, actual: Tensor) -> None:
    """In place, so that a residual or an in-place module that holds `tensor` sees it too."""
    for axis, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.shape[axis] > 1:  # An expanded axis has one place to write to.
            tensor, actual = tensor.narrow(axis, 0, 1), actual.narrow(axis, 0, 1)
    tensor.detach().copy_(actual)
