"""Small models and backends with planted faults."""

import copy
import os
from dataclasses import dataclass

import torch
from torch import nn

from toolkit.backends.contract import Backend, Compiled


class Scale(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return x * self.factor


class Wired(nn.Module):
    """A module made of given children and a function that connects them."""

    def __init__(self, wiring, **children):
        super().__init__()
        self.wiring = wiring
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, *args):
        return self.wiring(self, *args)


def padded_encoder():
    """With a padding mask, torch passes nested tensors between the layers."""
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2)
    for linear in (encoder.layers[1].linear1, encoder.layers[1].linear2):
        linear.weight.data *= 1e3
    return encoder, torch.randn(2, 6, 16), None, torch.arange(6) >= torch.tensor([[6], [4]])


class Cancels(nn.Module):
    """The identity on paper; in float16 it rounds to quarters."""

    def forward(self, x):
        return (x + 300) - 300


class Block(nn.Module):
    def __init__(self, width=16, gain=1.0):
        super().__init__()
        self.up, self.norm = nn.Linear(width, width), nn.LayerNorm(width)
        self.drop = nn.Dropout(0.1)
        self.up.weight.data *= gain

    def forward(self, x):
        return x + self.norm(self.drop(self.up(x).relu()).contiguous())


class Overflowing(nn.Module):
    """`blocks.1.up` gives values past 65504, which only its norm brings back."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block(gain=2e5), Block()])
        self.head = nn.Linear(16, 4)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def error(model, actual, *args):
    """Return the error against the model in float64, using none of the toolkit's code."""
    wide = [arg.double() if arg.is_floating_point() else arg for arg in args]
    with torch.no_grad():
        expected = copy.deepcopy(model).double().eval()(*wide)
    return float((actual.detach().double() - expected).norm() / expected.norm())


class _Patched(torch.overrides.TorchFunctionMode):
    def __init__(self, change):
        super().__init__()
        self.change, self.seen = change, []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.append(function.__name__)
        return self.change(self.seen, function(*args, **(kwargs or {})))


@dataclass(frozen=True)
class Faulty(Backend):
    name = "faulty"

    fault: str = "gelu"

    def compile(self, program):
        results = []

        def change(seen, result):
            if self.fault == "crash" and seen[-1] == "gelu":
                os.abort()
            wrong = {
                "gelu": seen[-1] == "gelu",
                "half gelu": seen[-1] == "gelu" and result.dtype == torch.float16,
                "large gelu": seen[-1] == "gelu" and result.max() > 20,
                "fusion": seen[-2:] == ["gelu", "tanh"],
            }
            return result * 1.5 if wrong.get(self.fault) else result

        def run(*args, **kwargs):
            with _Patched(change):
                results.append(program.module(*args, **kwargs))
            return results[0].clone() if self.fault == "stale" else results.pop()

        return Compiled(run)


def nested():
    inner = nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8), nn.GELU()))
    return nn.Sequential(nn.Linear(8, 8), inner, nn.Tanh())
