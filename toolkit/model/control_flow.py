"""Runs `torch.cond`, `while_loop` and compiled functions as plain Python.

Eager PyTorch compiles them with Dynamo, which hides their ops from a dispatch mode.
`inference_mode` would hide the parts of ops such as `linear` and `to`, so it becomes `no_grad`.
"""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch


@contextlib.contextmanager
def plain_control_flow() -> Iterator[None]:
    with (
        torch.compiler.set_stance("force_eager"),
        mock.patch.object(type(torch.ops.higher_order.cond), "__call__", _cond),
        mock.patch.object(type(torch.ops.higher_order.while_loop), "__call__", _while_loop),
        mock.patch.object(torch._C, "_InferenceMode", _without_gradients),
    ):
        yield


def run_higher_order(op: Any, args: Any, kwargs: Any) -> Any:
    """Run any other operator that takes functions, such as `scan`, from inside a dispatch mode."""
    return op.py_kernels[torch._C.DispatchKey.CompositeExplicitAutograd](*args, **kwargs)


def _without_gradients(mode: bool) -> torch.set_grad_enabled:
    return torch.set_grad_enabled(not mode)


def _cond(op: Any, pred: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
    return (if_true if pred else if_false)(*operands)


def _while_loop(op: Any, goes_on: Any, body: Any, carried: Any, constant: Any, **_: Any) -> Any:
    while goes_on(*carried, *constant):
        carried = body(*carried, *constant)
    return carried
