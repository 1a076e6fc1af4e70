"""Whether code is the user's own or a library's, and whether another process can import it."""

import site
import sys
import sysconfig
from pathlib import Path
from typing import Any

_LIBRARY_FOLDERS = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *site.getsitepackages(),
    site.getusersitepackages(),
    f"{Path(__file__).parents[1]}/",
    "<frozen",
)


def is_installed(module: str) -> bool:
    """Whether a module is a library's. Its code is known by name, and is never followed."""
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    if isinstance(file, str):
        return is_installed_file(file) or _package(module) == "torch"
    return _package(module) == "torch" or _package(module) in sys.stdlib_module_names


def is_installed_file(file: str) -> bool:
    # A checkout of torch is a library too.
    torch_file = getattr(sys.modules.get("torch"), "__file__", None)
    return file.startswith(_LIBRARY_FOLDERS) or (
        torch_file is not None and file.startswith(torch_file.removesuffix("__init__.py"))
    )


def is_found_by_name(value: Any) -> bool:
    """Whether `pickle` can save this class or function in this process."""
    found: Any = sys.modules.get(getattr(value, "__module__", None) or "")
    for name in getattr(value, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found is value


def is_importable(module: str) -> bool:
    """Whether another process can import the module, by its name or from its file."""
    found = sys.modules.get(module)
    if found is None or module == "__main__":
        return False
    # Importing a module that is still running would run its sweep again.
    running = getattr(found.__spec__, "_initializing", False)
    return not running and bool(found.__spec__ or getattr(found, "__file__", None))


def _package(module: str) -> str:
    return module.partition(".")[0]
