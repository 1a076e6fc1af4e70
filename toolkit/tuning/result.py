"""`Tuned`: the choice that `tune` made, ready to call or to save."""

import functools
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from toolkit.base.errors import UsageError
from toolkit.cases.case import Case
from toolkit.deploy import inference
from toolkit.deploy.bundle import load_bundle, write_bundle
from toolkit.diagnose.mixes import model_of
from toolkit.diagnose.planning import float32_copy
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

    def __repr__(self) -> str:
        return self.message

    @functools.cached_property
    def model(self) -> Callable[..., Any]:
        """A copy of the model that runs as `row` did. It compiles on its first call."""
        case, choice = self.case, self._choice
        if isinstance(case.model, OnnxGraph):
            vars(self)["_folder"] = folder = tempfile.TemporaryDirectory()
            return load_bundle(self.save(Path(folder.name, "bundle")))
        model = model_of(case, choice.precision, choice.mix) if choice.mix else float32_copy(case)
        calibration = {"calibration": case} if choice.precision.calibrator else {}
        fast: Callable[..., Any] = inference(
            model.to(find_device(self.row["device"])),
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
        choice = self._choice
        model = "tuned.case.model" if choice.mix else "model"
        calibration = ", calibration=tuned.case" * bool(choice.precision.calibrator)
        how = f"backend={choice.spec!r}, precision={choice.precision.name!r}"
        return f"model = tk.inference({model}, {how}{calibration})"

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the choice as a bundle, for `tk.load_bundle` and `opgauge verify`."""
        if not self.can_bundle:
            raise UsageError(
                f"{self._choice.label} cannot be bundled: call tuned.model, or write {self.code}"
            )
        tuning = {"budget": self._budget.value, "metric": self._budget.metric, "met": self.met}
        tuning |= {"candidates": len(self.rows), "summary": self.message}
        row = {str(name): value for name, value in self.row.items()}
        return write_bundle(self.case, row, path, rows=self.rows, tuning=tuning)
