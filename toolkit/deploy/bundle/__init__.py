"""Bundles: folders that hold a measured artifact, and run without the model's source.

Names are imported on first use, so that loading a bundle needs no torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

_HOMES = {
    "load_bundle": "loading",
    "require_writable": "folder",
    "save_bundle": "saving",
    "write_bundle": "saving",
}
__all__ = ["load_bundle", "require_writable", "save_bundle", "write_bundle"]

if TYPE_CHECKING:
    from toolkit.deploy.bundle.folder import require_writable
    from toolkit.deploy.bundle.loading import load_bundle
    from toolkit.deploy.bundle.saving import save_bundle, write_bundle


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
