"""One eager run before compiling, to learn what a call does besides returning a result."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from toolkit.deploy.internals import version
from toolkit.deploy.results import Form, form_of
from toolkit.deploy.watch import same_data
from toolkit.model import trees
from toolkit.model.places import Items
from toolkit.model.state import CapturedState


@dataclass
class Effects:
    """What running a model changed, by path, and what it returned."""

    objects: list[str] = field(default_factory=list)
    """Attributes, variables and containers."""
    buffers: dict[str, Tensor] = field(default_factory=dict)
    parameters: list[str] = field(default_factory=list)
    random: bool = False
    inputs: list[int] = field(default_factory=list)
    """The places of the input tensors that it changed in place."""
    arguments: bool = False
    """Whether it changed the lists, dicts or objects that hold the inputs."""
    result: Form = field(default_factory=dict)


def detect_side_effects(
    module: Callable[..., Any],
    state: CapturedState,
    spec: trees.Spec,
    tensors: list[Tensor],
    device: torch.device,
) -> Effects:
    """Run the model on copies of its inputs. If it rejects them, its own error is raised."""
    with torch.inference_mode(False):  # Or the copies would not count their changes.
        copies = trees.map_aliased(lambda tensor: tensor.detach().clone(), tensors)
    versions = list(map(version, copies))
    arguments = trees.unflatten(spec, copies)
    with undone(state, device) as effects:
        effects.result = form_of(module(*arguments[0], **arguments[1]))
    after, spec_after = trees.flatten(arguments)
    reshaped = [t.shape for t in copies] != [t.shape for t in tensors]
    effects.arguments = spec_after != spec or not all(map(is_, after, copies)) or reshaped
    effects.inputs = [
        index
        for index, tensor in enumerate(copies)
        if version(tensor) != versions[index] or not same_data(tensor, tensors[index])
    ]
    return effects


@contextlib.contextmanager
def undone(state: CapturedState, device: torch.device) -> Iterator[Effects]:
    """Take back what extra runs of a model do, since its caller asked for one call only."""
    named = [(state.path_of(tensor), tensor) for tensor in state.tensors]
    # Keeping the parameters too would double the memory, for the sake of very few models.
    buffers = [(p, t, t.detach().clone()) for p, t in named if not isinstance(t, nn.Parameter)]
    versions = [(p, t, version(t)) for p, t in named if not t.is_inference()]
    contents = [(Items(held), Items(held).copy(), path) for held, path in state.containers]
    effects, gpus = Effects(), [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        generators = _generator_states(gpus)
        try:
            yield effects
        finally:
            effects.random = not all(map(torch.equal, generators, _generator_states(gpus)))
            for path, tensor, count in versions:
                if version(tensor) == count:
                    continue
                if isinstance(tensor, nn.Parameter):
                    effects.parameters.append(path)
                else:  # Even if to the same values, which another input would not give.
                    effects.buffers[path] = tensor
            for path, tensor, before in buffers:
                if not same_data(tensor, before):  # Batch norm's kernel leaves the version alone.
                    effects.buffers[path] = tensor
                    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                        tensor.resize_as_(before).copy_(before)
            effects.objects = _put_back(state, contents)


def _generator_states(gpus: list[torch.device]) -> list[Tensor]:
    return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)]


def _put_back(state: CapturedState, contents: list[tuple[Items, Any, str]]) -> list[str]:
    changed = []
    for items, before, path in contents:
        if keys := before.keys() ^ items.keys():
            changed += [f"{path}.{k}".lstrip(".") if isinstance(k, str) else path for k in keys]
            items.restore(before)
    for container, key, value, path in state.slots:
        if container[key] is not value:
            changed.append(path)
            container[key] = value
    return changed
