"""Checking, fast enough for every call, that slots and containers hold the same objects."""

from operator import getitem, is_
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from toolkit.deploy.internals import dict_version
from toolkit.model.state import CONTENTS, HOOKS, Slot


class _Exact:
    """Each check is one C-level loop over flat lists."""

    def __init__(self, slots: list[Slot], containers: list[Any]) -> None:
        self._holders = [slot.container for slot in slots]
        self._keys = [slot.key for slot in slots]
        self._values = [slot.value for slot in slots]
        self._empty = [container for container in containers if not container]
        self._filled = [container for container in containers if container]
        self._lengths = list(map(len, self._filled))

    def same(self) -> bool:
        try:
            return (
                not any(self._empty)
                and list(map(len, self._filled)) == self._lengths
                and all(map(is_, map(getitem, self._holders, self._keys), self._values))
            )
        except LookupError:
            return False


class Identities:
    """Skips the slots of modules, which are most of them, while no cheaper sign shows a change.

    The signs are each dict's version, and the count of hooks ever registered in the process.
    """

    def __init__(self, slots: list[Slot], containers: list[Any], modules: list[nn.Module]) -> None:
        self._all = _Exact(slots, containers)
        self._stamp = dict_version() or id
        owners = [vars(module) for module in modules] if dict_version() else []
        own = {id(d) for owner in owners for d in (owner, *map(owner.get, CONTENTS))}
        self._stamped = [c for c in containers if c and id(c) in own]
        self._stamps, self._hooks = list(map(self._stamp, self._stamped)), RemovableHandle.next_id
        covered = set(map(id, self._stamped))
        covered |= {id(owner[name]) for owner in owners for name in HOOKS if not owner[name]}
        self._rest = _Exact(
            [slot for slot in slots if id(slot.container) not in covered],
            [container for container in containers if id(container) not in covered],
        )

    def same(self) -> bool:
        stamps, hooks = list(map(self._stamp, self._stamped)), RemovableHandle.next_id
        if stamps == self._stamps and hooks == self._hooks:
            return self._rest.same()
        if unchanged := self._all.same():
            self._stamps, self._hooks = stamps, hooks
        return unchanged
