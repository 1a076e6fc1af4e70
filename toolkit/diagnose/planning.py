"""A copy of a model that knows which of its layers to quantise, and to what ranges."""

from dataclasses import replace

import torch
from torch import nn

from toolkit.backends.contract import Unsupported
from toolkit.base.errors import UsageError
from toolkit.base.precisions import FP32, Precision
from toolkit.cases.case import Case
from toolkit.cases.frozen import FrozenCase
from toolkit.deploy import inference
from toolkit.diagnose.selection import Selection
from toolkit.judge.prepared import PreparedModel
from toolkit.model.copying import Copier, Function
from toolkit.model.names import named_modules
from toolkit.model.state import CapturedState
from toolkit.precision.cast import stored_dtype
from toolkit.precision.quantised import PLAN, Plan
from toolkit.precision.recipes import prepare, weights_of
from toolkit.quantisation.quantiser import Quantiser
from toolkit.quantisation.statistics import save_calibration


def planned_model(
    case: Case, precision: Precision, selection: Selection, device: torch.device
) -> nn.Module:
    """Called directly, it computes in float32. A sweep and `tk.inference` quantise it."""
    model = float32_copy(case)
    wide = selection.wide(list(named_modules(model)))
    frozen = FrozenCase.of(replace(case, model=model))
    prepared, quantiser = PreparedModel(frozen, precision, device), Quantiser.of(frozen)
    try:
        with prepared.arithmetic():
            calibration = quantiser.calibration(program := prepared.program())
            names = dict.fromkeys(layer.name for layer in quantiser.graph(program).layers)
    except Unsupported as error:
        raise UsageError(str(error)) from error
    kept = tuple(name for name in names if name in wide)
    ranges = save_calibration(calibration) if calibration else b""
    vars(model)[PLAN] = Plan(precision.name, kept, ranges)
    return model


def float32_copy(case: Case) -> nn.Module:
    """The case's model as a trial gets it: a plain copy, in eval mode."""
    copier = Copier(CapturedState(case.model), same_classes=True)
    originals = (weight.original for weight in weights_of(copier))
    tensors = [t.to(stored_dtype(t.dtype, FP32.storage), copy=True) for t in originals]
    model = prepare(copier, FP32, tensors).model.eval()
    for module in named_modules(model).values():
        inference.undo(module)
    if isinstance(model, Function):  # Its inputs keep the names of the function's parameters.
        vars(model)["forward"] = model.function
    return model
