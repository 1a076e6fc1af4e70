"""All that `inference` needs from torch's private APIs."""

import functools
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch

version = attrgetter("_version")
"""How often a tensor has been changed in place. A tensor made in inference mode has none."""

# The public forms of these two cost microseconds each, on every call.
set_grad_enabled = torch._C._set_grad_enabled
any_autocast = torch._C._is_any_autocast_enabled


@functools.cache
def dict_version() -> Callable[[dict[Any, Any]], int] | None:
    """Return a function whose result changes with a module's dict, if that works on this Python."""
    read = getattr(torch._C._dynamo.guards, "dict_version", None)
    if read is None:
        return None
    module, seen = torch.nn.Module(), set()
    for change in (module.eval, module.train, lambda: setattr(module, "new", 1), module.eval):
        change()
        seen.add(read(vars(module)))
    del module.new
    return read if len(seen | {read(vars(module))}) == 5 else None


def is_being_recorded() -> bool:
    """Whether this thread traces or counts ops, which a compiled artifact would hide from it."""
    return bool(torch._C._len_torch_dispatch_stack()) or torch._C._is_tracing()


def has_several_users(storage: torch.UntypedStorage) -> bool:
    """Whether more than one tensor uses this memory. The storage object counts as a user too."""
    return torch._C._storage_Use_Count(storage._cdata) > 2
