"""The `train` mode: plain SGD on a compiled net, with master weights and loss scaling.

A run in `train` keeps two float64 copies of the weights for each step.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from toolkit.backends.contract import Compiled, Unsupported
from toolkit.cases.frozen import InputSet
from toolkit.judge.modes import Forward, Observation, TrainingStep, take_gradients
from toolkit.judge.prepared import Arguments, PreparedModel, Reference
from toolkit.judge.shadow import unwrapped, widened
from toolkit.model import trees
from toolkit.timing.first_call import Watch

FIRST_SCALE = 2.0**16


class Training(Forward):
    """Takes the case's training steps on one batch, and then computes the loss once more."""

    def __init__(self, prepared: PreparedModel, compiled: Compiled | None = None) -> None:
        super().__init__(prepared, compiled)
        if not prepared.parameters:
            raise Unsupported("The model has no parameter to train: use the backward mode.")
        self._parameters = list(prepared.parameters.values())
        self._simulated = isinstance(prepared, Reference)
        self._scaled = prepared.precision.compute == "float16" and not self._simulated
        self._scale = FIRST_SCALE if self._scaled else 1.0
        self._masters: list[Tensor] = []
        self._rate = prepared.frozen.settings.lr
        if prepared.precision.master == "bfloat16":  # A CPU's update rounds it, so the floor must.
            self._rate = float(torch.tensor(self._rate, dtype=torch.bfloat16))

    def observe(self, input_set: InputSet, watch: Watch = contextlib.nullcontext) -> Observation:
        # A step that overflows is skipped, as in real training, which would put this run out of
        # step with the reference. So the scale is settled by starting again with a lower one.
        while True:
            scale = self._scale
            self._input_set = input_set
            observation = super().observe(input_set, watch)
            if self._scale == scale:
                return replace(observation, steps=self._steps())
            watch = contextlib.nullcontext

    def _steps(self) -> tuple[TrainingStep, ...]:
        count, names = self.prepared.frozen.settings.steps, self.prepared.parameters
        steps = (
            TrainingStep(
                loss=f"step {number} loss",
                grads=tuple(f"step {number} grad {name}" for name in names),
                updates=tuple(f"step {number} update {name}" for name in names),
                loss_scale=self._scale,
            )
            for number in range(1, count + 1)
        )
        return *steps, TrainingStep(loss=f"step {count + 1} loss")

    def _observe(
        self, arguments: Arguments, watch: Watch
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        self._restart()
        found: dict[str, Tensor] = {}
        (*steps, final), scale = self._steps(), self._scale
        for step in steps:
            before = [self._wide_copy(master) for master in self._masters]
            with watch() if step is steps[0] else contextlib.nullcontext():
                loss, grads = self._step(arguments, self.prepared.arithmetic)
            found[step.loss] = loss.detach().clone()
            if self._scale != scale:
                return found, {}
            for index, (grad, master) in enumerate(zip(grads, self._masters, strict=True)):
                found[step.grads[index]] = self._wide_copy(grad) / scale
                found[step.updates[index]] = self._wide_copy(master) - before[index]
            arguments = self._fresh(self._input_set)
        with self.prepared.arithmetic():
            found[final.loss] = self._loss(arguments)
        return {steps[0].loss: found.pop(steps[0].loss)}, found

    def _call_again(self, input_set: InputSet) -> dict[str, Tensor]:
        return {}  # Each step is a call.

    def _wide_copy(self, tensor: Tensor) -> Tensor:
        return self.prepared.values(tensor).to(widened(tensor.dtype), copy=True)

    def _bind(self, arguments: Arguments) -> Callable[[], object]:
        return lambda: self._step(arguments, contextlib.nullcontext)

    @contextlib.contextmanager
    def _block(self) -> Iterator[None]:
        # Restart each block: thousands of steps on one batch end in slow subnormals or overflow.
        scale = self._scale
        self.prepared.reset()
        self._restart()
        with super()._block():
            yield
        self._scale = scale

    def _restart(self) -> None:
        prepared, master = self.prepared, self.prepared.precision.master
        self._masters = [
            p if prepared.storage_of(p) == master else prepared.hold(prepared.original(p), master)
            for p in self._parameters
        ]

    def _step(self, arguments: Arguments, arithmetic: Callable[..., Any]) -> tuple[Tensor, Any]:
        with arithmetic():
            loss = self._loss(arguments)
            scaled = loss * self._scale if self._scaled else loss
            found = take_gradients([scaled] if loss.requires_grad else [], None, self._parameters)
            grads = tuple(
                torch.zeros_like(parameter) if grad is None else grad.to_dense()
                for parameter, grad in zip(self._parameters, found, strict=True)
            )
        if self._scale > 1 and not torch.stack([grad.isfinite().all() for grad in grads]).all():
            self._scale /= 2
        else:
            self.update(grads)
        return loss, grads

    @torch.no_grad()
    def update(self, grads: tuple[Tensor, ...]) -> None:
        prepared, rate = self.prepared, self._rate / self._scale
        for parameter, master, grad in zip(self._parameters, self._masters, grads, strict=True):
            if isinstance(prepared, Reference):
                _simulate_update(prepared, parameter, master, rate * prepared.values(grad))
                continue
            if master.dtype == torch.float16:  # The rate over the scale is below float16's range.
                grad = grad.float()
            master.sub_(grad, alpha=rate)
            if master is not parameter:
                parameter.copy_(master)

    def _loss(self, arguments: Arguments) -> Tensor:
        result = self.run(*arguments[0], **arguments[1])
        if self.prepared.precision.is_16_bit:
            # As in AMP, the loss is taken in float32, where the user's targets are too.
            result = trees.map_tensors(lambda t: t.float() if t.is_floating_point() else t, result)
        if self.prepared.loss is None:
            return _mean_of_first_output(self.prepared.outputs(result))
        loss = self.prepared.loss(result)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise Unsupported("The loss must be a tensor of one element: end it with .mean().")
        return loss


def _simulate_update(prepared: Reference, parameter: Tensor, master: Tensor, step: Tensor) -> None:
    """The new weights are really rounded, except in float64, which needs simulated noise."""
    if master.dtype in (torch.float64, torch.complex128):
        with prepared.arithmetic():
            master.sub_(step)
    else:
        prepared.round(unwrapped(master).sub_(step), master.dtype)
    if master is not parameter:
        prepared.round(unwrapped(parameter).copy_(unwrapped(master)), parameter.dtype)


def _mean_of_first_output(outputs: dict[str, Tensor]) -> Tensor:
    for tensor in outputs.values():
        if tensor.is_floating_point():
            return tensor.mean()
    raise Unsupported("The model returns no floating-point tensor to train on: pass a loss.")
