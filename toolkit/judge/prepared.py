"""A private copy of a case in one precision: for real, or simulated in float64."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from toolkit.backends.contract import Program
from toolkit.base.precisions import FP64, Precision
from toolkit.cases.frozen import FrozenCase, InputSet
from toolkit.judge.chunks import chunks
from toolkit.judge.noise import Float64, Rounding, in_float64, widened
from toolkit.model import trees
from toolkit.precision.arithmetic import dtype_of, tf32_flags, with_autocast

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class PreparedModel:
    """The case with the precision's casts put in."""

    def __init__(self, frozen: FrozenCase, precision: Precision, device: torch.device) -> None:
        self.frozen, self.precision, self.device = frozen, precision, device
        copy, self._weights = frozen.snapshot.copy(
            lambda index, weight: self.hold(weight, self._storage(index))
        )
        if frozen.mode == "forward":
            copy.module.eval()
        for module in copy.module.modules():
            if isinstance(module, torch.nn.RNNBase):
                module.flatten_parameters()  # Or cuDNN would pack the weights on every call.
        self.schemes = copy.schemes
        for scheme in copy.schemes:
            scheme.device_type = device.type
            scheme.use(precision if precision.is_16_bit else None)
        self.model, self.loss, self._inputs = copy.module, copy.loss, copy.inputs
        self.module = self._wrap(copy.module)
        self._places = {id(weight): index for index, weight in enumerate(self._weights)}
        self.parameters = {n: p for n, p in self.model.named_parameters() if p.requires_grad}

    def hold(self, tensor: Tensor, dtype_name: str) -> Tensor:
        """A copy of `tensor` on the device, as that dtype holds it."""
        dtype = dtype_of(dtype_name)
        if tensor.is_complex():
            dtype = torch.complex128 if dtype == torch.float64 else torch.complex64
        elif not tensor.is_floating_point():
            dtype = tensor.dtype
        return tensor.to(self.device, dtype, copy=True)

    def arithmetic(self, backward: bool = False) -> contextlib.AbstractContextManager[Any]:
        """The context in which the model's ops run."""
        return tf32_flags(self.precision)

    def arguments(self, input_set: InputSet) -> Arguments:
        """Fresh `(args, kwargs)`, since a model may change its inputs."""
        storage = self._input_storage()
        tensors = trees.map_aliased(lambda tensor: self.hold(tensor, storage), input_set.tensors)
        if self.frozen.mode == "backward":
            for index in self.frozen.snapshot.inputs_with_grad:
                tensors[index].requires_grad_(tensors[index].is_floating_point())
        arguments: Arguments = trees.unflatten(self._inputs, tensors)
        return arguments

    def program(self) -> Program:
        args, kwargs = self.arguments(self.frozen.input_sets[0])
        needs_grad = self.frozen.mode != "forward"
        ranges = self.frozen.ranges
        return Program(self.module, args, kwargs, self.precision, self.device, ranges, needs_grad)

    def original(self, weight: Tensor) -> Tensor:
        """A weight as the user gave it, before any cast."""
        return self.frozen.snapshot.weights[self._places[id(weight)]]

    def storage_of(self, weight: Tensor) -> str:
        return self._storage(self._places[id(weight)])

    @torch.no_grad()
    def reset(self) -> None:
        """Undo what earlier calls did to buffers, and what training did to parameters."""
        training = self.frozen.mode == "train"
        for index, weight in enumerate(self._weights):
            if training or index not in self.frozen.snapshot.parameters:
                first = self.hold(self.frozen.snapshot.weights[index], self._storage(index))
                if weight.shape == first.shape:
                    weight.copy_(first)

    def _storage(self, index: int) -> str:
        snapshot, precision = self.frozen.snapshot, self.precision
        if precision.is_16_bit and (index >= snapshot.first_loss_weight or index in snapshot.kept):
            return "float32"
        return precision.master if index in snapshot.norm_weights else precision.storage

    def _input_storage(self) -> str:
        unrounded = self.frozen.snapshot.casts_inputs and self.precision.is_16_bit
        return "float32" if unrounded else self.precision.storage

    def _wrap(self, module: torch.nn.Module) -> torch.nn.Module:
        return with_autocast(module, self.precision, self.device)


class Reference(PreparedModel):
    """The case in float64, on the original inputs and weights.

    It is the same for every precision but fp64, which keeps float64's own `finfo` constants.
    """

    _nominal = FP64

    def __init__(self, frozen: FrozenCase, device: torch.device, for_fp64: bool = False) -> None:
        self._float32_constants = not for_fp64
        super().__init__(frozen, self._nominal, device)
        for scheme in self.schemes:
            scheme.use(None)

    def hold(self, tensor: Tensor, dtype_name: str) -> Tensor:
        return tensor.to(self.device, widened(tensor.dtype), copy=True)

    def arithmetic(self, backward: bool = False) -> contextlib.AbstractContextManager[Any]:
        return in_float64(Float64(), self._float32_constants)

    def _wrap(self, module: torch.nn.Module) -> torch.nn.Module:
        return module


class Simulation(Reference):
    """The case in float64, with the precision's rounding as noise, `gain` times too large.

    Each `series` has noise of its own.
    """

    def __init__(
        self,
        frozen: FrozenCase,
        precision: Precision,
        device: torch.device,
        gain: float,
        series: int,
        for_fp64: bool,
    ) -> None:
        self._nominal = precision
        super().__init__(frozen, device, for_fp64)
        self._gain = gain
        seed = frozen.generator(2 + series).initial_seed()
        self._generator = torch.Generator(device).manual_seed(seed)

    def hold(self, tensor: Tensor, dtype_name: str) -> Tensor:
        held = super().hold(tensor, dtype_name)
        if held.layout != torch.strided:
            return rounded(held, dtype_name)
        for (part,) in chunks(held.detach()):
            part.copy_(rounded(part, dtype_name))
        return held

    def arithmetic(self, backward: bool = False) -> contextlib.AbstractContextManager[Any]:
        # Unscaled float16 gradients underflow in any correct kernel. Elsewhere, leaving the
        # type's range is a failure of the precision and is reported as one.
        unscaled = backward and self.frozen.mode == "backward"
        underflow = unscaled and self.precision.compute == "float16"
        noise = Rounding(self.precision, self._gain, self._generator, underflow)
        for scheme in self.schemes if self.precision.is_16_bit else ():
            scheme.use(self.precision)
            scheme.simulator = noise
        return in_float64(noise, self._float32_constants)


def rounded(tensor: Tensor, dtype_name: str) -> Tensor:
    """Float64 values rounded to a dtype. An overflow is no rounding, so those stay as they are."""
    if not tensor.is_floating_point():
        return tensor
    narrow = tensor.to(dtype_of(dtype_name)).to(tensor.dtype)
    return torch.where(narrow.isinf(), tensor, narrow)
