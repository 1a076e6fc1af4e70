"""Models and backends whose order by speed is certain: they wait, where a real one would work."""

import os
import time
from dataclasses import dataclass

import torch
from torch import nn

import toolkit as tk
from toolkit.backends import Backend, Compiled


class Classifier(nn.Module):
    """Only eager PyTorch waits. With a `spike`, int8 has few steps left for `fragile`'s input."""

    def __init__(self, spike=0.0):
        super().__init__()
        self.first, self.fragile, self.last = (nn.Conv1d(16, n, 1, bias=False) for n in (16, 16, 4))
        self.fragile.weight.data[:, 0] = 0
        self.register_buffer("spike", spike * torch.eye(16)[:, :1])

    def forward(self, features):
        if not (torch.compiler.is_compiling() or torch.is_inference_mode_enabled()):
            time.sleep(0.004)
        hidden = self.first(features[..., None]) + self.spike
        return {"logits": self.last(self.fragile(hidden).tanh())[..., 0]}


def classifier_case(spike=0.0, sizes=(16,) * 12, metric="agreement"):
    data = [torch.randn(size, 16) for size in sizes]
    return tk.Case(Classifier(spike).eval(), data[0], data=data, metric=metric, name="net")


@dataclass(frozen=True)
class Waiting(Backend):
    name = "waiting"

    ms: float = 0.0
    wrong_from: tuple[float, ...] = ()
    """It is wrong on each batch whose first entry is one of these."""
    compile_s: float = 0.0
    crashes: bool = False

    def compile(self, program):
        if self.crashes:
            os.abort()
        time.sleep(self.compile_s)

        def run(features):
            time.sleep(self.ms / 1e3)
            sign = -1 if features[0, 0].item() in self.wrong_from else 1
            with torch.inference_mode():
                logits = program.module(features)["logits"]
            return {"logits": sign * logits}

        return Compiled(run, covers=lambda shapes: True)
