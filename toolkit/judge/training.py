"""The `train` mode: plain SGD on a compiled net, with master weights and loss scaling."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from toolkit.backends.contract import Compiled, Unsupported
from toolkit.cases.frozen import InputSet
from toolkit.judge.modes import Forward, Observation, Watch
from toolkit.judge.prepared import Arguments, PreparedModel, Reference
from toolkit.model import trees

FIRST_SCALE = 2.0**16


def loss_name(step: int) -> str:
    return f"step {step} loss"


class Training(Forward):
    """Takes the subject's steps on one batch, and then the loss once more."""

    def __init__(self, prepared: PreparedModel, compiled: Compiled | None = None) -> None:
        super().__init__(prepared, compiled)
        if not prepared.parameters:
            raise Unsupported("The model has no parameter to train: use the backward mode.")
        self._parameters = list(prepared.parameters.values())
        self._simulated = isinstance(prepared, Reference)
        self._scaled = prepared.precision.compute == "float16" and not self._simulated
        self._scale = FIRST_SCALE if self._scaled else 1.0
        self._masters: list[Tensor] = []

    def observe(self, input_set: InputSet, watch: Watch = contextlib.nullcontext) -> Observation:
        # A step that overflows is skipped, as in real training, which would put this run out of
        # step with the reference. So the scale is settled by starting again with a lower one.
        while True:
            scale = self._scale
            self._input_set = input_set
            observation = super().observe(input_set, watch)
            if self._scale == scale:
                return replace(
                    observation, loss_scales=(scale,) * self.prepared.frozen.settings.steps
                )
            watch = contextlib.nullcontext

    def _observe(
        self, arguments: Arguments, watch: Watch
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        self._restart()
        found: dict[str, Tensor] = {}
        steps, scale = self.prepared.frozen.settings.steps, self._scale
        for step in range(1, steps + 1):
            before = [master.detach().to(torch.float64, copy=True) for master in self._masters]
            with watch() if step == 1 else contextlib.nullcontext():
                loss, grads = self._step(arguments, self.prepared.arithmetic)
            found[loss_name(step)] = loss.detach().clone()
            if self._scale != scale:
                return found, {}
            for name, grad, master, old in zip(
                self.prepared.parameters, grads, self._masters, before, strict=True
            ):
                found[f"step {step} grad {name}"] = grad.double() / scale
                found[f"step {step} update {name}"] = master.detach().double() - old
            arguments = self._fresh(self._input_set)
        with self.prepared.arithmetic():
            found[loss_name(steps + 1)] = self._loss(arguments)
        return {loss_name(1): found.pop(loss_name(1))}, found

    def _bind(self, arguments: Arguments) -> Callable[[], object]:
        return lambda: self._step(arguments, contextlib.nullcontext)

    @contextlib.contextmanager
    def _block(self) -> Iterator[None]:
        # Thousands of steps on one batch would end in subnormals or overflow, and time those.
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
            if loss.requires_grad:
                grads = torch.autograd.grad(scaled, self._parameters, materialize_grads=True)
            else:
                grads = tuple(torch.zeros_like(parameter) for parameter in self._parameters)
            grads = tuple(grad.to_dense() for grad in grads)
        if self._scale > 1 and not torch.stack([grad.isfinite().all() for grad in grads]).all():
            self._scale /= 2
        else:
            self.update(grads)
        return loss, grads

    @torch.no_grad()
    def update(self, grads: tuple[Tensor, ...]) -> None:
        prepared, rate = self.prepared, self.prepared.frozen.settings.lr / self._scale
        for parameter, master, grad in zip(self._parameters, self._masters, grads, strict=True):
            if self._simulated:
                # `hold` rounds the step for real, except to float64, where noise must stand in.
                exact = prepared.precision.master != "float64"
                with contextlib.nullcontext() if exact else prepared.arithmetic():
                    stepped = master - rate * grad
                master.copy_(prepared.hold(stepped, prepared.precision.master))
                parameter.copy_(prepared.hold(master, prepared.storage_of(parameter)))
                continue
            if master.dtype == torch.float16:  # The rate over the scale is below float16's range.
                grad = grad.float()
            master.sub_(grad, alpha=rate)
            if master is not parameter:
                parameter.copy_(master)

    def _loss(self, arguments: Arguments) -> Tensor:
        result = self.run(*arguments[0], **arguments[1])
        if self.prepared.precision.is_16_bit and not self._simulated:
            # As in AMP, the loss is taken in float32, where the user's targets are too.
            result = trees.map_tensors(lambda t: t.float() if t.is_floating_point() else t, result)
        loss = (self.prepared.loss or _mean_of_first_output)(result)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise Unsupported("The loss must be a tensor of one element: end it with .mean().")
        return loss


def _mean_of_first_output(result: Any) -> Tensor:
    for tensor in trees.flatten(result)[0]:
        if tensor.is_floating_point():
            return tensor.mean()
    raise Unsupported("The model returns no floating-point tensor to train on: pass a loss.")
