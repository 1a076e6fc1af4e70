"""The code behind a case or a backend: the user's own files, and the libraries that it uses."""

import ast
import contextlib
import functools
import importlib.util
import sys
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from types import FunctionType, ModuleType

from toolkit.base.errors import UsageError
from toolkit.cases.source_text import read_source
from toolkit.model.fingerprint import short_hash
from toolkit.model.origins import is_installed

CASE_MODULE_PREFIX = "opgauge_case_"

# Their versions are in every row already.
_KNOWN = {"toolkit", "torch", "numpy", "cloudpickle", *sys.stdlib_module_names}
# No row depends on these packages. Any other counts, so that a new or moved one cannot be missed.
_PRESENTING = ("analysis", "cli", "jobs", "plots", "store")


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
            if version := _version(top):
                libraries[top] = version
        elif file := vars(module).get("__file__"):
            files[name] = file
            waiting += [name.rpartition(".")[0], *_imported(module)]
            # A constant, as in `from config import SCALE`, does not say where it came from.
            waiting += import_statements(_code(file), module.__package__ or "")
    # A case file's module is named after its folder, which is no part of its code.
    texts = {"" if is_case_module(name) else name: _text(file) for name, file in files.items()}
    return Code(files, dict(sorted(libraries.items())), short_hash(texts, libraries))


def foreign_modules(sources: dict[str, str]) -> frozenset[tuple[str, str]]:
    """The names and files of the modules that are neither opgauge's nor its own libraries'."""
    return frozenset(item for item in sources.items() if item[0].partition(".")[0] not in _KNOWN)


def is_case_module(name: str) -> bool:
    return name.startswith(CASE_MODULE_PREFIX)


@functools.cache
def own_digest() -> str:
    """The hash of opgauge's measuring code. An edit to that leaves the version number as it is."""
    root = Path(__file__).parents[1]
    files = (f for f in root.rglob("*.py") if f.relative_to(root).parts[0] not in _PRESENTING)
    return short_hash([_text(file) for file in sorted(files)])


@functools.lru_cache(maxsize=1024)
def import_statements(code: str, package: str = "") -> tuple[str, ...]:
    """The names that this code imports outside its functions, each of which may be a module."""

    def names(node: ast.AST) -> Iterator[str]:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (base, *(f"{base}.{alias.name}" for alias in node.names))
        elif not isinstance(node, ast.FunctionDef | ast.expr):
            for child in ast.iter_child_nodes(node):
                yield from names(child)

    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        return tuple(names(ast.parse(code)))
    return ()


def _version(package: str) -> str:
    if isinstance(version := getattr(sys.modules.get(package), "__version__", None), str):
        return version
    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return ""


def _imported(module: ModuleType) -> Iterable[str]:
    for value in list(vars(module).values()):
        if isinstance(value, ModuleType):
            yield value.__name__
        else:
            owner = value if isinstance(value, type | FunctionType) else type(value)
            yield str(owner.__module__)


def _code(file: str) -> str:
    with contextlib.suppress(OSError, UsageError):
        return read_source(Path(file)) if file.endswith(".py") else ""
    return ""


def _text(file: str | Path) -> str:
    with contextlib.suppress(OSError):
        return Path(file).read_text("latin-1")
    return ""
