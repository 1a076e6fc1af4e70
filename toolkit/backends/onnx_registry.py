"""One table of ONNX translations for all exports. This file holds the private API that it takes."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

_built: dict[str, Any] = {}


@contextlib.contextmanager
def shared_registry() -> Iterator[None]:
    """The exporter parses the source of some 500 functions for each export, over half its time."""
    try:
        from torch.onnx._internal.exporter._registration import ONNXRegistry

        build = ONNXRegistry.from_torchlib
    except (ImportError, AttributeError):  # Another torch, where exports are only slower.
        yield
        return

    def once(*args: Any, **kwargs: Any) -> Any:
        if (key := repr((args, kwargs))) not in _built:
            _built[key] = build(*args, **kwargs)
        return _built[key]

    with mock.patch.object(ONNXRegistry, "from_torchlib", staticmethod(once)):
        yield
