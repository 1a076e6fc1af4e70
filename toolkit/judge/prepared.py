"""A private copy of a case in one precision: for real, or simulated in float64."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from toolkit.backends.contract import Program
from toolkit.base.precisions import FP64, Precision
from toolkit.cases.frozen import FrozenCase, InputSet
from toolkit.cases.snapshot import Loaded
from toolkit.judge.chunks import chunks
from toolkit.judge.noise import Float64, Rounding, in_float64, widened
from toolkit.model import trees
from toolkit.precision.cast import dtype_of, stored_dtype
from toolkit.precision.recipes import prepare, recipe_for
from toolkit.precision.tf32 import tf32_flags

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class PreparedModel:
    """A copy of the case with the precision's recipe applied."""

    def __init__(self, frozen: FrozenCase, precision: Precision, device: torch.device) -> None:
        self.frozen, self.precision, self.device = frozen, precision, device
        self._recipe = recipe_for(precision)
        loaded = self._load()
        self._given, self._inputs = loaded.weights, loaded.inputs
        tensors = [self._first_value(index) for index in range(len(self._given))]
        copy = prepare(loaded.copier, precision, tensors, loaded.loss)
        self.model, self.loss, self.schemes = copy.model, copy.loss, copy.schemes
        self.weights = copy.weights
        if frozen.mode == "forward":
            self.model.eval()
        for module in self.model.modules():
            if isinstance(module, torch.nn.RNNBase):
                module.flatten_parameters()  # Or cuDNN would pack the weights on every call.
        for scheme in self.schemes:
            scheme.device_type = device.type
        self.module = self._wrap(self.model)
        self._places = {id(weight): index for index, weight in enumerate(self.weights)}
        self.parameters = {n: p for n, p in self.model.named_parameters() if p.requires_grad}

    def hold(self, tensor: Tensor, dtype_name: str) -> Tensor:
        """Copy `tensor` to the device, as that dtype holds it."""
        return tensor.to(self.device, stored_dtype(tensor.dtype, dtype_name), copy=True)

    def arithmetic(self, backward: bool = False) -> contextlib.AbstractContextManager[Any]:
        """The context in which the model's ops run."""
        return tf32_flags(self.precision)

    def arguments(self, input_set: InputSet) -> Arguments:
        """Make fresh `(args, kwargs)`, since a model may change its inputs."""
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
        """Return a weight as the user gave it, before any cast."""
        return self._given[self._places[id(weight)]].original

    def storage_of(self, weight: Tensor) -> str:
        return self._storage(self._places[id(weight)])

    @torch.no_grad()
    def reset(self) -> None:
        """Undo what earlier calls did to buffers, and what training did to parameters."""
        training = self.frozen.mode == "train"
        for index, weight in enumerate(self.weights):
            if training or not isinstance(weight, torch.nn.Parameter):
                first = self._first_value(index)
                if weight.shape == first.shape:
                    weight.copy_(first)

    def _load(self) -> Loaded:
        """Load the case afresh, so that no two copies share a generator or a cache."""
        return self.frozen.snapshot.load()

    def _first_value(self, index: int) -> Tensor:
        return self.hold(self._given[index].original, self._storage(index))

    def _storage(self, index: int) -> str:
        return self._recipe.storage(self._given[index])

    def _input_storage(self) -> str:
        unrounded = self.frozen.snapshot.casts_inputs and self.precision.is_16_bit
        return "float32" if unrounded else self.precision.storage

    def _wrap(self, module: torch.nn.Module) -> torch.nn.Module:
        return self._recipe.wrap(module, self.device)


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
    """Round float64 values to a dtype. Values that would overflow stay as they are."""
    if not tensor.is_floating_point():
        return tensor
    narrow = tensor.to(dtype_of(dtype_name)).to(tensor.dtype)
    return torch.where(narrow.isinf(), tensor, narrow)
