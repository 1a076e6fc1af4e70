"""The user's code that the fixtures refer to by name.

Add only at the end, and change nothing: the release hashed this bytecode into the keys of
`case-rows.db`, and a pickled method is filed under its line number.
"""

from dataclasses import dataclass

import torch
from torch import nn

import toolkit as tk
from toolkit.backends import Backend, Compiled, Probe


def values(*shape, start=0):
    """Multiples of 1/64 within [-1, 1]. Unlike seeded draws, they are the same on every CPU."""
    steps = torch.arange(start, start + torch.Size(shape).numel())
    return ((steps * steps * 37 + steps * 11) % 127 - 63).reshape(shape) / 64


def filled(module):
    for place, weight in enumerate(module.parameters()):
        weight.data = values(*weight.shape, start=7 * place + 1)
    return module.eval()


class Block(nn.Module):
    """It has a site that the `fused` backend takes."""

    def __init__(self):
        super().__init__()
        self.fc, self.norm = nn.Linear(8, 8), nn.LayerNorm(8)

    def forward(self, x):
        return self.norm(self.fc(x) + x)


def block(x):
    return nn.functional.layer_norm(x @ x.new_ones(8, 8).tril() + x, (8,))


class Methods(Block):
    @tk.inference(
        backend="eager", precision="fp16", dynamic={"x": tk.ShapeRange((2, 8), (4, 8), (16, 8))}
    )
    def eager(self, x):
        return self.forward(x)

    @tk.inference(backend="inductor:fullgraph=true")
    def inductor(self, x):
        return self.forward(x)

    @tk.inference(backend="onnxruntime:optimize=basic")
    def onnxruntime(self, x):
        return self.forward(x)

    @tk.inference(backend="tensorrt:workspace=64MiB")
    def tensorrt(self, x):
        return self.forward(x)

    @tk.inference(backend="fused")
    def fused(self, x):
        return self.forward(x)


def overflowing():
    """The second layer's results are too large for float16, and no weight is exact in it."""
    layers = nn.Linear(8, 8), nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 4)
    model = filled(nn.Sequential(*layers))
    for weight in model.parameters():
        weight.data /= 3
    model[1].weight.data *= 2**20
    return model


def overflowing_function(x):
    return nn.functional.layer_norm(x * 2**20, (8,))


def squared(output):
    return output.square().mean()


def stored_cases():
    """The cases of `case-rows.db`: of torch's classes alone, of the user's, and of a function."""
    x, rows = values(4, 8), tk.ShapeRange((2, 8), (4, 8), (16, 8))
    return [
        tk.Case(filled(nn.Sequential(nn.Linear(8, 8), nn.Tanh())), (x,), name="library"),
        tk.Case(filled(Block()), (x,), name="module", dynamic={"x": rows}, loss=squared),
        tk.Case(block, kwargs={"x": x}, name="function"),
    ]


@dataclass(frozen=True)
class Absent(Backend):
    """Gives rows without running anything."""

    name = "absent"
    differentiable = True
    level: int = 1

    def probe(self, device):
        return Probe(problem="It is never installed.")

    def compile(self, program):
        raise AssertionError("An unavailable backend was asked to compile.")


@dataclass(frozen=True)
class Wrong(Backend):
    name = "wrong"

    def compile(self, program):
        return Compiled(lambda *args, **kwargs: program.module(*args, **kwargs) + 1)
