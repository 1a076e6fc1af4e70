"""Backends with planted faults."""

import os
import signal
import time
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from toolkit.backends.contract import Backend, Compiled


@dataclass(frozen=True)
class OddSame(Backend):
    """With SAME padding at stride 2, it pads an odd size one cell too little before."""

    name = "odd-same"

    def compile(self, program):
        model = program.module
        geometry = getattr(model, "geometry", {})
        if geometry.get("padding") != "SAME":
            return Compiled(model)
        stride, dilation = (torch.tensor(geometry[key]).expand(3) for key in ("stride", "dilation"))

        def run(x):
            pads = []
            for size, kernel, s, d in zip(
                x.shape[2:], model.weight.shape[2:], stride.tolist(), dilation.tolist(), strict=True
            ):
                total = max(0, (-(-size // s) - 1) * s + d * (kernel - 1) + 1 - size)
                before = max(0, total - 2) // 2 if s == 2 and size % 2 else total // 2
                pads = [before, total - before, *pads]
            settings = stride.tolist(), 0, dilation.tolist(), geometry["groups"]
            return F.conv3d(F.pad(x, pads), model.weight, model.bias, *settings)

        return Compiled(run)


class _OnSoftmax(TorchFunctionMode):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return self.fault(result) if func is torch.softmax else result


@dataclass(frozen=True)
class Moody(Backend):
    """Each fault has sizes of its own, in `softmax_linear`."""

    name = "moody"
    crash_from: int = 1000
    hang_from: int = 1000
    raise_from: int = 1000
    wrong_from: int = 1000

    def compile(self, program):
        def fault(y):
            batch, hidden = y.shape
            if batch >= self.crash_from:
                os.kill(os.getpid(), signal.SIGTERM)
            if batch >= self.hang_from:
                time.sleep(600)
            if batch >= self.raise_from:
                raise IndexError(f'tile {batch} of {list(y.shape)} at {id(y):#x} in C:\\Users """')
            return y * 1.01 if hidden >= self.wrong_from else y

        def run(*args):
            with _OnSoftmax(fault):
                return program.module(*args)

        return Compiled(run)
