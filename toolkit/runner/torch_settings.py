"""The process-wide state through which one case could change the rows of another."""

import os
import threading
from collections.abc import Hashable

import psutil
import torch
import torch._dynamo.config
import torch._inductor.config
from torch import backends, nn


def global_settings() -> Hashable:
    """A value that changes whenever one of them does. TF32 is left out, as each trial sets it."""
    cuda, cudnn = backends.cuda, backends.cudnn
    return (
        (torch.get_default_dtype(), torch.get_default_device(), os.getcwd()),  # noqa: PTH109
        (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_anomaly_enabled()),
        (torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")),
        (torch.are_deterministic_algorithms_enabled(), torch.get_num_threads()),
        (backends.mkldnn.enabled, backends.mkldnn.deterministic, torch._C._get_nnpack_enabled()),
        (cudnn.enabled, cudnn.benchmark, cudnn.deterministic),
        (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled()),
        (cuda.cudnn_sdp_enabled(), backends.mha.get_fastpath_enabled()),
        cuda.matmul.allow_fp16_reduced_precision_reduction,
        cuda.matmul.allow_bf16_reduced_precision_reduction,
        cuda.matmul.allow_fp16_accumulation,
        _flushes_subnormals(),
    )


def patchable_state() -> object:
    """The environment, threads, children, global hooks, compiler options and torch's functions."""
    # Dynamo patches `Module` itself, even for an eager `torch.cond`.
    layers = (v for v in vars(nn).values() if isinstance(v, type) and v is not nn.Module)
    owners = (torch, torch.Tensor, torch.fft, torch.linalg, torch.special, nn.functional, *layers)
    hooks = nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks
    return (
        (dict(os.environ), set(threading.enumerate()), set(psutil.Process().children())),
        [list(held) for held in hooks],
        [config.get_hash() for config in (torch._dynamo.config, torch._inductor.config)],
        [value for owner in owners for value in vars(owner).values() if callable(value)],
    )


def _flushes_subnormals(least: float = 5e-324) -> bool:
    """`torch.set_flush_denormal` has no getter, but it acts on Python's own arithmetic too."""
    return not least * 2
