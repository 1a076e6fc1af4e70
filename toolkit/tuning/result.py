"""`Tuned`: the choice that `tune` made, ready to call or to save."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
from torch import Tensor, nn

from toolkit.base.errors import UsageError
from toolkit.cases.case import Case
from toolkit.deploy import inference
from toolkit.deploy.bundle import write_bundle
from toolkit.diagnose.mixes import model_of
from toolkit.diagnose.planning import float32_copy
from toolkit.model.fingerprint import arrays_in, fingerprint
from toolkit.model.onnx_graph import OnnxGraph
from toolkit.runner.machine import find_device
from toolkit.tuning.budget import Budget
from toolkit.tuning.candidates import Candidate


@dataclass(frozen=True, eq=False, repr=False)
class Tuned:
    met: bool
    """Whether the confirmed figure is within the budget."""
    row: "pd.Series[Any]"
    """The choice's row, from its confirmation. If nothing meets the budget, the closest one's."""
    rows: pd.DataFrame
    """Every trial, in the order in which they were tried."""
    message: str
    case: Case
    """The case of `row`, with its kept layers and its calibration."""
    _choice: Candidate = field(kw_only=True)
    _budget: Budget = field(kw_only=True)
    _weights: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_weights", _hash_weights(self.case))

    def __repr__(self) -> str:
        return self.message

    @functools.cached_property
    def model(self) -> Callable[..., Any]:
        """A copy of the model that runs as `row` did. It compiles on its first call."""
        self._require_unchanged()
        case, choice = self.case, self._choice
        model = case.model
        if not isinstance(model, OnnxGraph):  # `inference` would change a module in place.
            copy = (
                model_of(case, choice.precision, choice.mix) if choice.mix else float32_copy(case)
            )
            model = copy.to(find_device(self.row["device"]))
        calibration = {"calibration": case} if choice.precision.calibrator else {}
        fast: Callable[..., Any] = inference(
            model,
            backend=choice.backend,
            precision=choice.precision.name,
            dynamic=case.dynamic,
            frozen=True,
            **calibration,
        )
        return fast

    @property
    def can_bundle(self) -> bool:
        return self._choice.backend.can_bundle

    @property
    def code(self) -> str:
        """The line of Python that runs a model as `row` did."""
        case, choice = self.case, self._choice
        arguments = ["tuned.case.model" if choice.mix else "model"]
        if isinstance(case.model, nn.Module) and any(m.training for m in case.model.modules()):
            arguments[0] += ".eval()"  # As in every trial.
        arguments += [f"backend={choice.spec!r}", f"precision={choice.precision.name!r}"]
        if case.dynamic:
            arguments.append("dynamic=tuned.case.dynamic")
        if choice.precision.calibrator:
            arguments.append("calibration=tuned.case")
        return f"model = tk.inference({', '.join(arguments)})"

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the choice as a bundle, for `tk.load_bundle` and `opgauge verify`."""
        if not self.can_bundle:
            raise UsageError(
                f"{self._choice.label} cannot be bundled: call tuned.model, or write {self.code}"
            )
        self._require_unchanged()
        tuning = {"budget": self._budget.value, "metric": self._budget.metric, "met": self.met}
        tuning |= {"candidates": len(self.rows), "summary": self.message}
        row = {str(name): value for name, value in self.row.items()}
        return write_bundle(self.case, row, path, rows=self.rows, tuning=tuning)

    def _require_unchanged(self) -> None:
        """The case holds the user's own model, which `row` would no longer describe."""
        if _hash_weights(self.case) != self._weights:
            raise UsageError(
                "The model's weights or buffers have changed since it was tuned, as a call in "
                "train mode can do: tune it again."
            )


def _hash_weights(case: Case) -> str:
    """Only those that a module saves count, since a call may fill its caches."""
    owner = case.model.state_dict() if isinstance(case.model, nn.Module) else case.model
    return fingerprint([a.detach().cpu() if isinstance(a, Tensor) else a for a in arrays_in(owner)])
