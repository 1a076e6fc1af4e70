"""Module paths that released pickles and programs name, and where each module is now."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {
    "toolkit.arithmetic": "toolkit.precision.autocast",
    "toolkit.cases.shapes": "toolkit.model.shapes",
    "toolkit.errors": "toolkit.base.errors",
    "toolkit.home": "toolkit.base.home",
    "toolkit.limits": "toolkit.base.limits",
    "toolkit.mixed": "toolkit.precision.mixed",
    "toolkit.precisions": "toolkit.base.precisions",
    "toolkit.scanning": "toolkit.diagnose.scanning",
    "toolkit.scanning.findings": "toolkit.diagnose.scanning.findings",
    "toolkit.scanning.scanner": "toolkit.diagnose.scanning.scanner",
    "toolkit.tracing": "toolkit.model.tracing",
    "toolkit.trees": "toolkit.model.trees",
}


class MovedModules(MetaPathFinder, Loader):
    """Importing an old path gives the very module that is at the new one."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])
