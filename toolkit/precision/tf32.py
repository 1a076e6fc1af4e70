"""The TF32 recipe. The model stays in float32, and torch's process-wide flags do the rest.

Every other precision needs those flags too, to turn TF32 off.
"""

import contextlib
import os
from collections.abc import Iterator

import torch

from toolkit.base.precisions import Precision
from toolkit.precision import cast

Recipe = cast.Recipe

TF32_OVERRIDE = "NVIDIA_TF32_OVERRIDE"
"""Set to 0, it keeps all of NVIDIA's libraries from using TF32, whatever they are asked."""


def tf32_in_force(precision: Precision, device: torch.device) -> bool:
    on_gpu = precision.tf32 and device.type == "cuda" and os.environ.get(TF32_OVERRIDE) != "0"
    return on_gpu and torch.cuda.get_device_capability(device) >= (8, 0)


@contextlib.contextmanager
def tf32_flags(precision: Precision) -> Iterator[None]:
    """Allow TF32 only if the precision asks for it. cuDNN uses it unless it is told not to."""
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
