"""Running a model on the backend and precision that a sweep picked."""

from toolkit.deploy.decorator import inference

__all__ = ["inference"]
