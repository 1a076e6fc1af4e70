"""Putting a precision into effect: autocast inside the module, TF32 around its calls."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from toolkit.base.precisions import Precision

TF32_OVERRIDE = "NVIDIA_TF32_OVERRIDE"
"""Set to 0, it keeps all of NVIDIA's libraries from using TF32, whatever they are asked."""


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
    on_gpu = precision.tf32 and device.type == "cuda" and os.environ.get(TF32_OVERRIDE) != "0"
    return on_gpu and torch.cuda.get_device_capability(device) >= (8, 0)


@contextlib.contextmanager
def tf32_flags(precision: Precision) -> Iterator[None]:
    """cuDNN uses TF32 for float32 unless told not to, and `fp32` means fp32."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    on_gpu = [matmul, *(getattr(cudnn, name) for name in ("conv", "rnn"))]
    on_cpu = [getattr(torch.backends.mkldnn, name) for name in ("matmul", "conv", "rnn")]
    # torch has two sets of switches, and refuses to read the older once only the newer was set.
    with contextlib.ExitStack() as undo:
        for owner in on_gpu + on_cpu:
            undo.callback(setattr, owner, "fp32_precision", owner.fp32_precision)
        with contextlib.suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        for owner in (matmul, cudnn):
            with contextlib.suppress(RuntimeError):
                undo.callback(setattr, owner, "allow_tf32", owner.allow_tf32)
        matmul.allow_tf32 = cudnn.allow_tf32 = precision.tf32
        # The older switches leave these to a process-wide default, which may be a narrow one.
        for owner in on_cpu if precision.tf32 else on_gpu + on_cpu:
            if owner.fp32_precision in ("tf32", "bf16"):
                owner.fp32_precision = "ieee"
        yield
