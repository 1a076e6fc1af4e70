"""`explain`: each module's own error, apart from what it inherits and what its children add.

The case runs once in the precision, and once in float64. Wherever a tensor enters or leaves a
module, the float64 run compares it with the first run's and then continues from the first run's.
Any difference therefore arose since the last boundary, in the code of one module.
"""

import math
import os
from dataclasses import dataclass

import pandas as pd
import torch
from torch import Tensor

from toolkit.backends.contract import Unsupported
from toolkit.cases.case import Case
from toolkit.cases.files import load_case
from toolkit.deploy.dispatcher import plainly
from toolkit.diagnose.boundaries import Crossing, run_visiting
from toolkit.errors import UsageError
from toolkit.measure.accuracy import Expected, ratio
from toolkit.measure.instances import Instance, Reference
from toolkit.measure.oracle import Oracle
from toolkit.measure.subject import Subject
from toolkit.precisions import FP64, find_precision
from toolkit.runner.machine import device_problem, find_device

_ROOT, _INPUTS = "(root)", "(inputs)"
# Masks use the most negative float32, and lose nothing when a cast makes that minus infinity.
_MASKED = -1e30


def explain(
    case: Case | str | os.PathLike[str], precision: str = "fp16", *, device: str | None = None
) -> pd.DataFrame:
    """Where a precision's error, or its first NaN or Inf, arises: one row a module, worst first.

        tk.explain("case.py", precision="amp-fp16").iloc[0]["module"]

    `error` is the relative L2 error that the module's own code makes on the inputs that it really
    got, and `nonfinite` the NaN and Inf entries that it introduces. The case is left unchanged.
    """
    chosen, place = find_precision(precision), find_device(device)
    if problem := device_problem(place):
        raise UsageError(problem)
    if isinstance(case, str | os.PathLike):
        case = load_case(case)
    if not isinstance(case, Case):
        raise UsageError(
            f"explain takes a Case or a case file's path, not a {type(case).__name__}: write "
            "explain(tk.Case(model, (x,)))."
        )
    subject = Subject.of(case)
    try:
        with plainly():  # This refuses a random model, whose noise would be blamed on rounding.
            Oracle(subject, place).expected(subject.points[0])
    except Unsupported as error:
        raise UsageError(str(error)) from error
    instance, ledger = Instance(subject, chosen, place), _Ledger()
    run_visiting(instance, ledger.record)
    if not ledger.accounts:
        raise UsageError("A TorchScript module cannot be looked into: pass its original module.")
    run_visiting(Reference(subject, place, for_fp64=chosen == FP64), ledger.compare)
    types = {name: type(module).__name__ for name, module in instance.model.named_modules()}
    return ledger.frame(types, chosen.unit_roundoff)


@dataclass
class _Account:
    calls: int = 0
    error: float = 0.0
    nonfinite: int = 0
    first_nonfinite: float = math.inf
    """Its place in the order in which modules first gave a NaN or Inf."""


class _Ledger:
    def __init__(self) -> None:
        self.accounts: dict[str | None, _Account] = {}
        self._actual: dict[Crossing, list[Tensor]] = {}
        self._overflows = 0

    def record(self, crossing: Crossing, author: str | None, tensors: list[Tensor]) -> None:
        self._actual[crossing] = [tensor.detach().clone() for tensor in tensors]
        self.accounts.setdefault(author, _Account()).calls += crossing.leaving

    def compare(self, crossing: Crossing, author: str | None, tensors: list[Tensor]) -> None:
        actuals = self._actual.pop(crossing, None)
        if actuals is None and (crossing.leaving or author not in self.accounts):
            return  # Inside a call that only float64 makes, for which its caller was blamed.
        account = self.accounts.setdefault(author, _Account())
        if actuals is None or [t.shape for t in actuals] != [t.shape for t in tensors]:
            account.error = math.inf  # Rounding sent its code down another branch.
            return
        for tensor, actual in zip(tensors, actuals, strict=True):
            if tensor.layout == torch.strided and not tensor.is_nested:
                self._charge(account, tensor, actual)
                _overwrite(tensor, actual)

    def _charge(self, account: _Account, tensor: Tensor, actual: Tensor) -> None:
        if tensor.is_floating_point():
            tensor = tensor.masked_fill(tensor < _MASKED, -math.inf)
        expected = Expected(tensor)
        distance, nonfinite = expected.distance(actual)
        account.error = max(account.error, ratio(distance.l2, expected.size.l2))
        if nonfinite and not account.nonfinite:
            account.first_nonfinite, self._overflows = self._overflows, self._overflows + 1
        account.nonfinite += nonfinite

    def frame(self, types: dict[str, str], unit_roundoff: float) -> pd.DataFrame:
        accounts = dict(self.accounts)
        # Casting the inputs gets a row only when it costs more than a rounding: over- or underflow.
        if not accounts[None].nonfinite and accounts[None].error <= unit_roundoff:
            del accounts[None]
        ranked = sorted(accounts.items(), key=lambda p: (p[1].first_nonfinite, -p[1].error))
        return pd.DataFrame(
            {
                "module": _INPUTS if name is None else name or _ROOT,
                "type": "" if name is None else types[name],
                "calls": account.calls,
                "error": account.error,
                "nonfinite": account.nonfinite,
            }
            for name, account in ranked
        )


def _overwrite(tensor: Tensor, actual: Tensor) -> None:
    """In place, so that a residual or an in-place module that holds `tensor` sees it too."""
    for axis, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.shape[axis] > 1:  # An expanded axis has one place to write to.
            tensor, actual = tensor.narrow(axis, 0, 1), actual.narrow(axis, 0, 1)
    tensor.detach().copy_(actual)
