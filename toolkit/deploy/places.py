"""Places in which Python keeps a value, each made to read and write like a dict."""

import dis
import functools
import site
import sysconfig
from collections.abc import Container
from pathlib import Path
from types import CellType, CodeType, MemberDescriptorType, ModuleType
from typing import Any

import toolkit
from toolkit.model.fingerprint import global_names

_UNSET = object()
_INSTALLED = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *site.getsitepackages(),
    site.getusersitepackages(),
    str(Path(toolkit.__file__).parent) + "/",
    "<frozen",
)


class Cell:
    """A variable that a function closes over."""

    def __init__(self, cell: CellType) -> None:
        self._cell = cell

    def __getitem__(self, name: str) -> Any:
        try:
            return self._cell.cell_contents
        except ValueError:
            return _UNSET

    def __setitem__(self, name: str, value: Any) -> None:
        self._cell.cell_contents = value


class Attributes:
    """A class's own attributes, or an object's `__slots__`."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Any:
        if isinstance(self._owner, type):  # `getattr` would bind a class method anew each time.
            return self._owner.__dict__.get(name, _UNSET)
        return getattr(self._owner, name, _UNSET)

    def __setitem__(self, name: str, value: Any) -> None:
        if value is _UNSET:
            delattr(self._owner, name)
        else:
            setattr(self._owner, name, value)


class Members:
    """Whether a set holds an item."""

    def __init__(self, members: set[Any]) -> None:
        self._members = members

    def __getitem__(self, item: Any) -> bool:
        return item in self._members

    def __setitem__(self, item: Any, held: bool) -> None:
        self._members.add(item)


def slot_names(kind: type) -> list[str]:
    members = (item for base in kind.__mro__ for item in vars(base).items())
    return [name for name, value in members if isinstance(value, MemberDescriptorType)]


@functools.lru_cache(maxsize=4096)
def globals_read(code: CodeType) -> tuple[str, ...]:
    """Unlike `co_names`, without attribute names, which often match an unrelated global."""
    own = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    inner = [name for c in code.co_consts if isinstance(c, CodeType) for name in globals_read(c)]
    return tuple(dict.fromkeys(own + inner))


def names_in(code: CodeType, known: Container[str]) -> list[str]:
    return [name for name in dict.fromkeys(global_names(code)) if name in known]


def is_installed(file: str) -> bool:
    """Following a library's globals would lead through all of torch."""
    return file.startswith(_INSTALLED)


def is_own_module(module: ModuleType | None) -> bool:
    if module is None or module.__name__ == "__main__":
        return True
    file = vars(module).get("__file__")
    return isinstance(file, str) and not is_installed(file)
