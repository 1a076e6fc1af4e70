"""opgauge: which compiler and precision is fastest, and what does it cost in accuracy?

    import toolkit as tk

    df = tk.sweep("conv3d", backends=["eager", "inductor"], precisions=["fp32", "bf16"])
    tk.best(df)

Names are imported on first use, so reading results never loads torch.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from toolkit.base.moved import MOVED, MovedModules

__version__ = "0.1.0"

sys.meta_path.insert(0, MovedModules())

_HOMES = {
    "Case": "toolkit.cases.case",
    "ShapeRange": "toolkit.model.shapes",
    "UsageError": "toolkit.base.errors",
    "assert_matches": "toolkit.judge.matching",
    "best": "toolkit.analysis",
    "compare": "toolkit.analysis.comparison",
    "explain": "toolkit.diagnose",
    "frontier": "toolkit.analysis",
    "grid": "toolkit.cases.catalog",
    "inference": "toolkit.deploy",
    "load": "toolkit.store",
    "load_bundle": "toolkit.deploy.bundle",
    "load_case": "toolkit.cases.targets",
    "repair": "toolkit.diagnose",
    "save_bundle": "toolkit.deploy.bundle",
    "scan": "toolkit.diagnose.scanning",
    "sweep": "toolkit.runner.sweeping",
    "tune": "toolkit.tuning.tuner",
}
_SUBPACKAGES = ("backends", "ops", "plots")

__all__ = [
    "Case",
    "ShapeRange",
    "UsageError",
    "assert_matches",
    "backends",
    "best",
    "compare",
    "explain",
    "frontier",
    "grid",
    "inference",
    "load",
    "load_bundle",
    "load_case",
    "ops",
    "plots",
    "repair",
    "save_bundle",
    "scan",
    "sweep",
    "tune",
]

if TYPE_CHECKING:
    from toolkit import backends, ops, plots
    from toolkit.analysis import best, frontier
    from toolkit.analysis.comparison import compare
    from toolkit.base.errors import UsageError
    from toolkit.cases.case import Case
    from toolkit.cases.catalog import grid
    from toolkit.cases.targets import load_case
    from toolkit.deploy import inference
    from toolkit.deploy.bundle import load_bundle, save_bundle
    from toolkit.diagnose import explain, repair
    from toolkit.diagnose.scanning import scan
    from toolkit.judge.matching import assert_matches
    from toolkit.model.shapes import ShapeRange
    from toolkit.runner.sweeping import sweep
    from toolkit.store import load
    from toolkit.tuning import tune


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES or f"toolkit.{name}" in MOVED:
        return importlib.import_module(f"toolkit.{name}")
    if name in _HOMES:
        globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
        return globals()[name]
    raise AttributeError(f"module 'toolkit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
