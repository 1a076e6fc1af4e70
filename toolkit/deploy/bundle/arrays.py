"""Converts between the caller's arrays or tensors and those that an artifact takes and gives."""

import sys
from typing import Any

import numpy as np

from toolkit.backends.saved import Port
from toolkit.base.errors import UsageError

_NOT_IN_NUMPY = ("bfloat16", "float8")
_ARRAYS = np.ndarray, np.generic


def is_tensor(value: Any) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.Tensor)


def to_numpy(tensor: Any) -> Any:
    """A dtype that NumPy lacks becomes float32, which holds each of its values."""
    lacks = tensor.itemsize < 4 and any(name in str(tensor.dtype) for name in _NOT_IN_NUMPY)
    return (tensor.float() if lacks else tensor).numpy(force=True)


class Conversion:
    """For one input or output."""

    def __init__(self, port: Port) -> None:
        self._name, self._dtype = port.name, port.dtype
        self._in_numpy = np.dtype("float32" if port.dtype.startswith(_NOT_IN_NUMPY) else port.dtype)
        self._in_torch = f"torch.{port.dtype}"
        self._is_complex = self._in_numpy.kind == "c"

    def require(self, value: Any) -> None:
        if isinstance(value, _ARRAYS):
            if value.dtype != self._in_numpy:
                raise self._wrong(value.dtype, self._in_numpy, f".astype('{self._in_numpy}')")
        elif not is_tensor(value):
            raise UsageError(
                f"{self._name} is a {type(value).__name__}: pass a NumPy array or a torch tensor."
            )
        elif str(value.dtype) != self._in_torch:
            raise self._wrong(value.dtype, self._in_torch, f".to({self._in_torch})")

    def inward(self, value: Any, dtype: str, device: str) -> Any:
        """Return a dense tensor on the device, or without a device an array."""
        pairs = self._is_complex and not dtype.startswith("complex")
        if not device:
            array = np.asarray(to_numpy(value) if is_tensor(value) else value, order="C")
            return np.stack([array.real, array.imag], -1) if pairs else array
        torch = sys.modules["torch"]
        if not isinstance(value, torch.Tensor):
            value = torch.from_numpy(np.require(value, requirements=["C", "W"]))
        value = value.detach() if value.requires_grad else value
        value = torch.view_as_real(value.resolve_conj()) if pairs else value
        return value.to(device, getattr(torch, dtype)).contiguous()

    def outward(self, value: Any, device: Any) -> Any:
        """Return a tensor on the device, or with None an array, in the user's dtype."""
        if self._is_complex and "complex" not in str(value.dtype):
            value = value[..., 0] + 1j * value[..., 1]
        if device is None:
            array = value if isinstance(value, _ARRAYS) else to_numpy(value)
            return np.asarray(array, self._in_numpy)
        torch = sys.modules["torch"]
        if not isinstance(value, torch.Tensor):
            value = torch.from_numpy(np.asarray(value))
        dtype = getattr(torch, self._dtype)
        return value if value.dtype is dtype and value.device == device else value.to(device, dtype)

    def _wrong(self, found: Any, wanted: Any, cast: str) -> UsageError:
        return UsageError(f"{self._name} is {found}, and the bundle takes {wanted}: use {cast}.")
