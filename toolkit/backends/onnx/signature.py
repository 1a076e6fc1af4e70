"""Conversions between torch's tensors and the inputs and outputs of an ONNX graph."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from toolkit.backends.contract import Unsupported
from toolkit.backends.exported import Exported, FlatFunction

ELEMENT_TYPES = {
    torch.float32: 1,
    torch.uint8: 2,
    torch.int8: 3,
    torch.uint16: 4,
    torch.int16: 5,
    torch.int32: 6,
    torch.int64: 7,
    torch.bool: 9,
    torch.float16: 10,
    torch.float64: 11,
    torch.uint32: 12,
    torch.uint64: 13,
    torch.bfloat16: 16,
    torch.float8_e4m3fn: 17,
}
"""ONNX's number for each dtype that ONNX Runtime can exchange with torch."""


def input_name(index: int) -> str:
    return f"input_{index}"


def output_name(index: int) -> str:
    return f"output_{index}"


def as_real(tensor: Tensor) -> Tensor:
    """The exporter stores a complex number as a pair of reals, along a new last axis."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


@dataclass
class _Output:
    """One tensor of the result, as eager PyTorch returns it."""

    index: int
    dtype: torch.dtype
    shape: torch.Size | None
    """None if it depends on a dynamic size or on the data."""
    strict: bool
    """Whether any other shape is wrong. Within a range, tracing may have assumed too much."""
    was_reshaped: bool = False

    def restore(self, tensor: Tensor) -> Tensor:
        if self.dtype.is_complex:
            if tensor.shape[-1:] != (2,):
                raise self._mismatch(tensor, f"{self.dtype} pairs")
            tensor = torch.view_as_complex(tensor.to(self.dtype.to_real()).contiguous())
        elif tensor.dtype != self.dtype:  # ONNX keeps a norm's statistics in float32, for example.
            tensor = tensor.to(self.dtype)
        if self.shape is None or tensor.shape == self.shape:
            return tensor
        if list(tensor.squeeze().shape) == [size for size in self.shape if size != 1]:
            self.was_reshaped = True
            return tensor.reshape(self.shape)  # Some translations ignore `keepdim`.
        if self.strict:
            raise self._mismatch(tensor, f"shape {list(self.shape)}")
        return tensor

    def _mismatch(self, tensor: Tensor, expected: str) -> Unsupported:
        return Unsupported(
            f"The ONNX graph gives output {self.index} the shape {list(tensor.shape)}, where torch "
            f"gives {expected}: replace the op that produces it, or use inductor."
        )


class Signature:
    """The dtypes and shapes that a model takes and returns in torch."""

    def __init__(self, exported: Exported) -> None:
        nodes = exported.output_nodes()
        if not nodes:
            raise Unsupported("The model returns no tensor, and an ONNX graph needs an output.")
        inputs = [node.meta["val"] for node in exported.input_nodes()]
        outputs = [node.meta["val"] for node in nodes]
        self.dtypes = {tensor.dtype for tensor in (*inputs, *outputs)}
        self.sized_by_data = any(free_unbacked_symbols(tensor) for tensor in outputs)
        self._takes_complex = any(tensor.is_complex() for tensor in inputs)
        static = not any(exported.program.ranges)
        self._first_places = [nodes.index(node) for node in nodes]
        self._outputs = [
            _Output(index, tensor.dtype, _static_shape(tensor), static)
            for index, tensor in enumerate(outputs)
        ]

    def reshaped(self) -> dict[str, torch.Size]:
        """The shape of each real output that calls had to reshape. The graph declares torch's."""
        found = (o for o in self._outputs if o.was_reshaped and not o.dtype.is_complex)
        return {output_name(o.index): o.shape for o in found if o.shape is not None}

    def wrap(self, function: FlatFunction) -> FlatFunction:
        """Make a function that runs the ONNX graph take and return the tensors that torch does."""
        takes_complex, outputs, places = self._takes_complex, self._outputs, self._first_places

        def run(tensors: list[Tensor]) -> Sequence[Tensor]:
            results = function([*map(as_real, tensors)] if takes_complex else tensors)
            restored = [output.restore(results[output.index]) for output in outputs]
            return [restored[place] for place in places]  # A repeated tensor stays one object.

        return run


def _static_shape(tensor: Tensor) -> torch.Size | None:
    return tensor.shape if all(isinstance(size, int) for size in tensor.shape) else None
