"""Places in which Python keeps a value, each made to read and write like a dict."""

from collections import OrderedDict, deque
from types import CellType, MemberDescriptorType
from typing import Any

UNSET = object()
CONTAINERS = (OrderedDict, dict, list, deque, set)


class Cell:
    """A variable that a function closes over."""

    def __init__(self, cell: CellType) -> None:
        self._cell = cell

    def __getitem__(self, name: str) -> Any:
        try:
            return self._cell.cell_contents
        except ValueError:
            return UNSET

    def __setitem__(self, name: str, value: Any) -> None:
        self._cell.cell_contents = value


class Attributes:
    """A class's own attributes, or an object's `__slots__`."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Any:
        if isinstance(self._owner, type):  # `getattr` would bind a class method anew each time.
            return self._owner.__dict__.get(name, UNSET)
        try:
            return object.__getattribute__(self._owner, name)
        except AttributeError:
            return UNSET

    def __setitem__(self, name: str, value: Any) -> None:
        if value is UNSET:
            delattr(self._owner, name)
        else:
            setattr(self._owner, name, value)


class Items:
    """What a container really stores. A subclass's own methods may load, count or hide items."""

    def __init__(self, container: Any) -> None:
        self._container: Any = container._container if isinstance(container, Items) else container
        self._base: Any = next(base for base in CONTAINERS if isinstance(self._container, base))

    def __len__(self) -> int:
        return int(self._base.__len__(self._container))

    def __getitem__(self, key: Any) -> Any:
        """For a set, the key is the item itself."""
        if self._base is set:
            return key if set.__contains__(self._container, key) else UNSET
        if issubclass(self._base, dict):
            return dict.get(self._container, key, UNSET)
        return self._base.__getitem__(self._container, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        if self._base is set:
            set.add(self._container, key)
        else:
            self._base.__setitem__(self._container, key, value)

    def keys(self) -> list[Any]:
        numbered = self._base in (list, deque)
        return list(range(len(self)) if numbered else self._base.__iter__(self._container))

    def copy(self) -> dict[Any, Any]:
        return {key: self[key] for key in self.keys()}

    def restore(self, before: dict[Any, Any]) -> None:
        """Put back the items that were removed, and remove those that were added."""
        if issubclass(self._base, dict):  # Other threads may be reading an object's `__dict__`.
            for key in self.keys() - before.keys():
                self._base.__delitem__(self._container, key)
            for key in before.keys() - self.keys():
                self[key] = before[key]
        else:
            self._base.clear(self._container)
            (set.update if self._base is set else self._base.extend)(
                self._container, before.values()
            )


def slot_names(kind: type) -> list[str]:
    members = (item for base in kind.__mro__ for item in vars(base).items())
    return [name for name, value in members if isinstance(value, MemberDescriptorType)]
