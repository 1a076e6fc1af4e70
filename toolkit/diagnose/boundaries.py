"""The tensors that cross module boundaries during one run."""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from toolkit import trees
from toolkit.deploy.dispatcher import plainly
from toolkit.measure.instances import Instance


class Crossing(NamedTuple):
    """One entry to a module or exit from it. It names the same event in two runs of a model."""

    module: str
    leaving: bool
    call: int


Visit = Callable[[Crossing, str | None, list[Tensor]], None]
"""Gets a crossing, the module whose own code led to it (None before the root) and its tensors."""


def run_visiting(instance: Instance, visit: Visit) -> None:
    """Run a private instance once on its given inputs. It keeps the hooks, so it is used up."""
    running: list[str] = []
    counts: Counter[tuple[str, bool]] = Counter()

    def cross(name: str, leaving: bool, author: str | None, values: Any) -> None:
        counts[name, leaving] += 1
        visit(Crossing(name, leaving, counts[name, leaving]), author, trees.flatten(values)[0])

    def enter(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        cross(name, False, running[-1] if running else None, (args, kwargs))
        running.append(name)

    def leave(name: str, module: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        # The arguments too, since an in-place module delivers its work through them.
        cross(name, True, running.pop(), (result, args, kwargs))

    for name, module in instance.model.named_modules():
        if not isinstance(module, torch.jit.ScriptModule):  # Those take no hooks.
            on_entry, on_exit = functools.partial(enter, name), functools.partial(leave, name)
            module.register_forward_pre_hook(on_entry, prepend=True, with_kwargs=True)
            module.register_forward_hook(on_exit, with_kwargs=True, always_call=True)
    args, kwargs = instance.arguments(instance.subject.points[0])
    with plainly(), torch.no_grad(), instance.arithmetic():
        instance.module(*args, **kwargs)
