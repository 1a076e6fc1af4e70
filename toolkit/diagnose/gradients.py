"""Finds the op at which a NaN or Inf starts when the first forward pass has none."""

from typing import Any

import torch

from toolkit.base.precisions import FP32, Precision
from toolkit.cases.frozen import FrozenCase, InputSet
from toolkit.deploy.dispatcher import plainly
from toolkit.diagnose.boundaries import INPUTS, CallHooks
from toolkit.diagnose.events import Event, NonfiniteRecorder, Site
from toolkit.diagnose.output_error import forward_outputs
from toolkit.judge.prepared import PreparedModel
from toolkit.judge.routines import routine_for
from toolkit.model.names import ROOT


def find_gradient_event(
    frozen: FrozenCase, input_set: InputSet, precision: Precision, device: torch.device
) -> Event | None:
    """Return the first event of the backward pass, or of a later training step."""
    real = PreparedModel(frozen, precision, device)
    routine = routine_for(real)
    # This run also settles the loss scale. Overflows at a higher one are how it is found.
    if all(t.isfinite().all() for t in routine.observe(input_set).tensors.values()):
        return None
    calls = CallHooks(real.model)
    with plainly(), _GradientRecorder(calls) as recorder:
        routine.observe(input_set)
    # The forward pass survives its own, such as those of a mask, and float32 survives its own.
    with plainly(), _GradientRecorder(calls) as forward:
        forward_outputs(real, input_set)
    wide = PreparedModel(frozen, FP32, device)
    with plainly(), _GradientRecorder(CallHooks(wide.model)) as in_fp32:
        routine_for(wide).observe(input_set)
    origins = [e for e in recorder.origins if e not in forward.origins and e.site.module != INPUTS]
    return next(iter([e for e in origins if e not in in_fp32.origins] or origins), None)


class _GradientRecorder(NonfiniteRecorder):
    """Places each op of the backward pass at the forward op whose gradient it computes."""

    def __init__(self, calls: CallHooks) -> None:
        super().__init__(calls)
        self._sites: dict[int, Site] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Autograd numbers an op's node just before it lets the op run.
        if torch._C._current_autograd_node() is None:
            number = torch._C._autograd._get_sequence_nr() - 1
            self._sites.setdefault(number, super().site(op))
        return super().__torch_dispatch__(op, types, args, kwargs)

    def site(self, op: Any) -> Site:
        node = torch._C._current_autograd_node()
        if node is None or (forward := self._sites.get(node._sequence_nr())) is None:
            return super().site(op)
        # The loss and the casts of the inputs run outside every module.
        module = ROOT if forward.module == INPUTS else forward.module
        return Site(module, f"the gradient of {forward.op}", forward.source)
