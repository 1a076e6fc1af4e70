"""Runs the float64 reference and, if that fails, finds out whether float64 is to blame."""

import traceback

import torch
from torch import Tensor, nn

from toolkit.backends.contract import Unsupported
from toolkit.base.limits import TooLarge
from toolkit.base.precisions import FP32
from toolkit.cases.frozen import FrozenCase
from toolkit.judge.oracle import Oracle, routine_for
from toolkit.judge.prepared import PreparedModel
from toolkit.model.origins import is_installed
from toolkit.trial.health import is_out_of_memory, is_sound


class ModelError(Exception):
    """The model fails in its own dtypes too."""

    def __init__(self, error: BaseException, model: nn.Module | None) -> None:
        self.error, self.place = error, _locate(error, model)


def run_reference(oracle: Oracle) -> None:
    try:
        for input_set in oracle.frozen.input_sets:
            oracle.expected(input_set)
        return
    except (Exception, SystemExit) as error:
        if isinstance(error, Unsupported | TooLarge) or is_out_of_memory(error):
            raise
        if not is_sound(oracle.device):  # An index out of range breaks CUDA for any later run.
            raise ModelError(error, None) from error
        float64_error = error
    # This runs outside the handler, so that the two errors are not chained.
    _run_as_given(oracle.frozen, oracle.device)
    raise float64_error


class _AsGiven(PreparedModel):
    """The case with every tensor in the dtype that the user gave it."""

    def hold(self, tensor: Tensor, dtype_name: str) -> Tensor:
        return tensor.to(self.device, copy=True)


def _run_as_given(frozen: FrozenCase, device: torch.device) -> None:
    model = None
    try:
        prepared = _AsGiven(frozen, FP32, device)
        model, routine = prepared.model, routine_for(prepared)
        for _ in range(2):  # The reference also runs twice, and a model with state may fail late.
            routine.observe(frozen.input_sets[0])
    except (Exception, SystemExit) as error:
        raise ModelError(error, model) from error


def _locate(error: BaseException, model: nn.Module | None) -> str:
    """Name the user's innermost line, or else the innermost layer of the model."""
    frames = list(traceback.walk_tb(error.__traceback__))[::-1]
    for frame, line in frames:
        if not is_installed(frame.f_globals.get("__name__") or ""):
            return f" at {frame.f_code.co_filename}, line {line}"
    names = {id(layer): name for name, layer in model.named_modules()} if model is not None else {}
    for frame, _ in frames:
        layer = frame.f_locals.get("self")
        if id(layer) in names and not type(layer).__module__.startswith("toolkit."):
            kind = f"{type(layer).__module__}.{type(layer).__qualname__}"
            return f" in layer {names[id(layer)]} ({kind})" if names[id(layer)] else f" in {kind}"
    return ""
