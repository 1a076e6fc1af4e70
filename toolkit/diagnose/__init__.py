"""Finding where a precision's error comes from."""

from toolkit.diagnose.blame import explain

__all__ = ["explain"]
