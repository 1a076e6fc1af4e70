"""Running a model on the backend and precision that a sweep picked.

`inference` is imported on first use, so that loading a bundle needs no torch.
"""

from typing import TYPE_CHECKING, Any

__all__ = ["inference"]

if TYPE_CHECKING:
    from toolkit.deploy.decorator import inference


def __getattr__(name: str) -> Any:
    if name == "inference":
        from toolkit.deploy.decorator import inference

        return inference
    raise AttributeError(f"module 'toolkit.deploy' has no attribute {name!r}")
