"""Backends with a fault of the test's choosing."""

from toolkit.backends import Backend, Compiled


class Spoiled(Backend):
    """Eager, with `spoil(result, calls)` applied to each result."""

    name = "spoiled"
    differentiable = True

    def __init__(self, spoil):
        self.spoil = spoil

    def compile(self, program):
        calls = iter(range(10**9))
        return Compiled(lambda *a, **k: self.spoil(program.module(*a, **k), next(calls)))


class Replaced(Backend):
    """Runs another function in the model's place."""

    name = "replaced"

    def __init__(self, function):
        self.function = function

    def compile(self, program):
        return Compiled(self.function)
