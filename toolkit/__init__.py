"""opgauge: which compiler and precision is fastest, and what does it cost in accuracy?

    import toolkit as tk

    df = tk.sweep("conv3d", backends=["eager", "inductor"], precisions=["fp32", "bf16"])
    tk.best(df)

Names are imported on first use, so reading results never loads torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_HOMES = {
    "Case": "toolkit.cases.case",
    "ShapeRange": "toolkit.cases.shapes",
    "UsageError": "toolkit.errors",
    "best": "toolkit.analysis",
    "compare": "toolkit.analysis.comparison",
    "explain": "toolkit.diagnose",
    "frontier": "toolkit.analysis",
    "grid": "toolkit.cases.catalog",
    "inference": "toolkit.deploy",
    "load": "toolkit.store",
    "load_case": "toolkit.cases.files",
    "repair": "toolkit.diagnose",
    "scan": "toolkit.scanning",
    "sweep": "toolkit.runner.sweeping",
}
_SUBPACKAGES = ("backends", "ops", "plots")

__all__ = [
    "Case",
    "ShapeRange",
    "UsageError",
    "backends",
    "best",
    "compare",
    "explain",
    "frontier",
    "grid",
    "inference",
    "load",
    "load_case",
    "ops",
    "plots",
    "repair",
    "scan",
    "sweep",
]

if TYPE_CHECKING:
    from toolkit import backends, ops, plots
    from toolkit.analysis import best, frontier
    from toolkit.analysis.comparison import compare
    from toolkit.cases.case import Case
    from toolkit.cases.catalog import grid
    from toolkit.cases.files import load_case
    from toolkit.cases.shapes import ShapeRange
    from toolkit.deploy import inference
    from toolkit.diagnose import explain, repair
    from toolkit.errors import UsageError
    from toolkit.runner.sweeping import sweep
    from toolkit.scanning import scan
    from toolkit.store import load


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"toolkit.{name}")
    if name in _HOMES:
        globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
        return globals()[name]
    raise AttributeError(f"module 'toolkit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
