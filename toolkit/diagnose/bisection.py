"""Finds the smallest submodule that a backend still gets wrong when it is compiled alone."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from toolkit.backends.contract import Backend
from toolkit.backends.registry import BASELINE, find_backend
from toolkit.base.errors import UsageError
from toolkit.base.precisions import FP32, Precision
from toolkit.base.rows import worst_status
from toolkit.base.settings import DEFAULT_SETTINGS
from toolkit.cases.case import Case
from toolkit.cases.files import CaseFile
from toolkit.cases.frozen import FrozenCase
from toolkit.diagnose.boundaries import CallHooks
from toolkit.diagnose.mixing import Mixer
from toolkit.diagnose.module_usage import MASKED, entries, floats
from toolkit.diagnose.output_error import forward_outputs
from toolkit.judge.prepared import PreparedModel
from toolkit.model import trees
from toolkit.model.names import ROOT, named_modules
from toolkit.precision.cast import dtype_of
from toolkit.runner.messages import WorkerFailed
from toolkit.runner.progress import Progress
from toolkit.runner.session import Session
from toolkit.trial.stages import CaseRunner

# One fault can give either status of a pair, depending on the model's size.
_SAME_FAULT = ({"inaccurate", "nonfinite"}, {"error", "crash"})
_MOST_CALLS = 4


@dataclass
class Bisection:
    smallest: str = ROOT
    statuses: dict[str, str] = field(default_factory=dict)
    """The status of each module that was compiled alone."""


def bisect(
    session: Session,
    case: Case | CaseFile,
    backend: Backend,
    precision: Precision,
    label: str,
    status: str,
    eager_is_fine: bool,
    report: Progress,
) -> Bisection:
    """Descend from the root, each time into the first child that fails as the whole model did.

    If eager passes on the whole model, a child that also fails alone in eager is skipped. Its
    failure, such as an overflow, does not harm the model.
    """
    wrong = next((group for group in _SAME_FAULT if status in group), {status})

    def verdict(name: str, runner: Backend) -> str:
        try:
            return str(session.call(judge_alone, case, name, runner, precision, label, wrong))
        except WorkerFailed as failure:
            return failure.status
        except UsageError:  # It cannot be made a case, as when it is passed a lock or a generator.
            return "unsupported"

    callees = session.call(call_tree, case)
    found = Bisection(statuses={ROOT: status})
    waiting = list(callees[ROOT])
    while waiting:
        if (name := waiting.pop(0)) in found.statuses:  # A shared module is compiled once.
            continue
        done = len(found.statuses)
        report(done, done + len(waiting) + 1, f"compiling {name} alone")
        found.statuses[name] = verdict(name, backend)
        fails = found.statuses[name] in wrong
        if fails and not (eager_is_fine and verdict(name, find_backend(BASELINE)) in wrong):
            found.smallest, waiting = name, list(callees[name])
        elif found.statuses[name] != "ok":  # Its children may still hold the fault.
            waiting += callees[name]
    return found


def call_tree(frozen: FrozenCase, device: torch.device, report: Progress) -> dict[str, list[str]]:
    """Map each module to the modules that it calls, in order, omitting those that run no op."""
    usages = Mixer(frozen, FP32, device).usage.by_module
    callees = {name: [n for n, entry in usages.items() if name in entry.callers] for name in usages}
    return {name: [n for n in own if usages[n].work or callees[n]] for name, own in callees.items()}


def judge_alone(
    frozen: FrozenCase,
    device: torch.device,
    report: Progress,
    name: str,
    backend: Backend,
    precision: Precision,
    label: str,
    wrong: set[str],
) -> str:
    """Return the module's status on the inputs that it gets in a float32 run of the model.

    The first call with a status in `wrong` decides. Without one, the worst status does.
    """
    input_set = next(input_set for input_set in frozen.input_sets if input_set.label == label)
    prepared = PreparedModel(frozen, FP32, device)
    recorder = _InputRecorder(prepared.model, name, torch.finfo(dtype_of(precision.storage)).min)
    forward_outputs(prepared, input_set)
    module = named_modules(PreparedModel(frozen, FP32, device).model)[name]
    statuses = ["ok"]
    for args, kwargs in [*recorder.calls.values(), *recorder.repeats][:_MOST_CALLS]:
        report(0, 1, name)
        torch.compiler.reset()
        settings = DEFAULT_SETTINGS
        if frozen.mode != "forward":  # A module has no loss of its own to train on.
            settings = replace(settings, mode="backward")
            for tensor in floats((args, kwargs)):
                tensor.requires_grad_()
        alone = replace(FrozenCase.of(Case(module, args, kwargs), settings), seed=frozen.seed)
        runner = CaseRunner(alone, device)
        statuses.append(runner.run(backend, precision, timed=False).row["status"])
        if statuses[-1] in wrong:
            return statuses[-1]
    return worst_status(*statuses)


class _InputRecorder(CallHooks):
    def __init__(self, model: torch.nn.Module, name: str, lowest: float) -> None:
        super().__init__(model)
        self._name, self._lowest = name, lowest
        self.calls: dict[Any, Any] = {}
        """The arguments of the first call with each set of shapes."""
        self.repeats: list[Any] = []
        """The arguments of later calls, since a fault may depend on the data."""

    def enter(self, name: str, args: Any, kwargs: Any) -> None:
        if name == self._name:
            shapes = tuple(tensor.shape for tensor in entries((args, kwargs)))
            if shapes not in self.calls:
                self.calls[shapes] = trees.map_tensors(self._copy, (args, kwargs))
            elif len(self.repeats) < _MOST_CALLS:
                self.repeats.append(trees.map_tensors(self._copy, (args, kwargs)))

    def _copy(self, tensor: Tensor) -> Tensor:
        """Copy a tensor, and rebuild its masks from the narrow dtype, as the model would."""
        copy = tensor.detach().clone()
        for data in floats(copy):
            if self._lowest > torch.finfo(data.dtype).min:
                data.masked_fill_((data < MASKED) & data.isfinite(), self._lowest)
        return copy
