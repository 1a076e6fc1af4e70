"""Putting a precision into effect: autocast inside the module, TF32 around its calls."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from toolkit.precisions import Precision


def dtype_of(name: str) -> torch.dtype:
    return getattr(torch, name)


class Autocast(nn.Module):
    def __init__(self, model: nn.Module, device_type: str, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.device_type, self.dtype = model, device_type, dtype
        self.training = model.training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(self.device_type, self.dtype):
            return self.model(*args, **kwargs)


def with_autocast(module: nn.Module, precision: Precision, device: torch.device) -> nn.Module:
    if not precision.autocast:
        return module
    return Autocast(module, device.type, dtype_of(precision.compute))


def tf32_in_force(precision: Precision, device: torch.device) -> bool:
    on_gpu = precision.tf32 and device.type == "cuda"
    return on_gpu and torch.cuda.get_device_capability(device) >= (8, 0)


@contextlib.contextmanager
def tf32_flags(precision: Precision) -> Iterator[None]:
    """cuDNN uses TF32 for float32 unless told not to, and `fp32` means fp32."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    # torch has two sets of switches, and refuses to read the older once only the newer was set.
    switches: list[tuple[Any, str]] = [(matmul, "allow_tf32"), (cudnn, "allow_tf32")]
    switches += [
        (owner, "fp32_precision")
        for owner in (matmul, *(getattr(cudnn, n) for n in ("conv", "rnn")))
    ]
    before = []
    for owner, name in switches:
        with contextlib.suppress(RuntimeError):
            before.append((owner, name, getattr(owner, name)))
    matmul.allow_tf32 = cudnn.allow_tf32 = precision.tf32
    try:
        yield
    finally:
        for owner, name, value in before:
            setattr(owner, name, value)
