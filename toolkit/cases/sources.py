"""The code behind a case or a backend: the user's own files, and the libraries that it uses."""

import contextlib
import functools
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType, ModuleType

from toolkit.cases.fingerprint import is_installed, short_hash

# Their versions are in every row already.
_KNOWN = {"toolkit", "torch", "numpy", "cloudpickle", *sys.stdlib_module_names}


@dataclass(frozen=True)
class Code:
    files: dict[str, str]
    """The path of each of the user's modules."""
    libraries: dict[str, str]
    """The version of each installed package."""
    digest: str


def code_behind(modules: Iterable[str]) -> Code:
    """Follows what these modules import, as far as that is the user's own code."""
    files: dict[str, str] = {}
    libraries: dict[str, str] = {}
    waiting = list(modules)
    while waiting:
        name = waiting.pop()
        top, module = name.partition(".")[0], sys.modules.get(name)
        if name in files or name == "__main__" or module is None or top in _KNOWN:
            continue
        if is_installed(name):
            if isinstance(version := getattr(sys.modules.get(top), "__version__", None), str):
                libraries[top] = version
        elif file := vars(module).get("__file__"):
            files[name] = file
            waiting += [name.rpartition(".")[0], *_imported(module)]
    texts = {name: _text(file) for name, file in files.items()}
    return Code(files, dict(sorted(libraries.items())), short_hash(texts, libraries))


@functools.cache
def own_digest() -> str:
    """Of opgauge's measuring code, whose version number stays the same while it is edited."""
    root = Path(__file__).parents[1]
    folders = ("backends", "cases", "fusion", "measure", "ops")
    files = [file for folder in folders for file in (root / folder).rglob("*.py")]
    return short_hash([_text(file) for file in sorted([*files, *root.glob("*.py")])])


def _imported(module: ModuleType) -> Iterable[str]:
    for value in list(vars(module).values()):
        if isinstance(value, ModuleType):
            yield value.__name__
        else:
            owner = value if isinstance(value, type | FunctionType) else type(value)
            yield str(owner.__module__)


def _text(file: str | Path) -> str:
    with contextlib.suppress(OSError):
        return Path(file).read_text("latin-1")
    return ""
