"""Register the CPU, CUDA and fake implementations of an op in the `opgauge` namespace."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

# `torch.library.custom_op` would add its own checks to every timed call.
_LIBRARY = torch.library.Library("opgauge", "FRAGMENT")

Implementation = Callable[..., Any]


def define(schema: str, cpu: Implementation, cuda: Implementation, fake: Implementation) -> None:
    op, name = _LIBRARY.define(schema), schema.partition("(")[0]
    _LIBRARY.impl(name, functools.partial(_run, op, cpu), "CPU")
    _LIBRARY.impl(name, functools.partial(_run, op, cuda), "CUDA")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"opgauge::{name}", fake, lib=_LIBRARY)


def on_gpu(plans: str, x: Tensor, *arguments: Any) -> Any:
    """Run a plan of the module `kernels.<plans>`."""
    prepare, run, device = _kernels(plans).prepare, _kernels("choice").run, x.device
    for argument in arguments:
        if isinstance(argument, Tensor) and argument.device != device:
            raise RuntimeError(f"expected all tensors on {device}, got one on {argument.device}")
    if device.index == torch.cuda.current_device():
        return run(prepare(x, *arguments))
    with torch.cuda.device(device):
        return run(prepare(x, *arguments))


@functools.cache
def _kernels(module: str) -> Any:
    try:
        return importlib.import_module(f"toolkit.fusion.kernels.{module}")
    except ModuleNotFoundError as error:
        if error.name != "triton":
            raise
        raise RuntimeError("the fused ops need Triton on CUDA: pip install triton") from error


class _NoBackward(torch.autograd.Function):
    """Raises in the backward pass, where torch would only warn and leave gradients out."""

    @staticmethod
    def forward(context: Any, op: str, implementation: Implementation, *arguments: Any) -> Any:
        context.op = op
        # Detach, since autograd forbids later in-place ops on a view that was made in here.
        result = implementation(*arguments)
        return result.detach() if isinstance(result, Tensor) else tuple(t.detach() for t in result)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError(f"{context.op} is for inference: train the unfused model")


def _run(op: str, implementation: Implementation, *arguments: Any) -> Any:
    # `register_autograd` would double the cost of a small call, with gradients on or off.
    if torch.is_grad_enabled():
        return _NoBackward.apply(op, implementation, *arguments)
    return implementation(*arguments)
