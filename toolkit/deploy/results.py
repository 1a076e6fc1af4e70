"""Checking that an artifact's result has the structure, dtypes and shapes of eager's."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from toolkit.base.specs import format_value
from toolkit.model import trees
from toolkit.model.tracing import TorchDispatchMode

Form = dict[str, tuple[Any, tuple[int, ...] | None]]
"""For each path into a result, a tensor's dtype and shape, or another value's type and None."""

_SIZED_BY_DATA = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


def form_of(result: Any) -> Form:
    tensors, spec = trees.flatten(result)
    remaining, form = iter(tensors), Form()
    for path, part in trees.parts_by_path(spec, "result"):
        if not part:
            tensor = next(remaining)
            form[path] = tensor.dtype, () if tensor.is_nested else tuple(tensor.shape)
        else:
            form[path] = part[0], None
    return form


def difference(
    found: Form, eager: Form, casts: Mapping[torch.dtype, torch.dtype], sizes: bool
) -> str:
    """Describe the first difference, or return "". `casts` apply to eager's dtypes."""
    for path in {**eager, **found}:
        if path not in found or path not in eager:
            return f"{path} is {'missing' if path in eager else 'extra'}"
        (kind, shape), (wanted, wanted_shape) = found[path], eager[path]
        wanted = casts.get(wanted, wanted)
        same_shape = shape == wanted_shape if sizes else len(shape or ()) == len(wanted_shape or ())
        if not (_same_kind(kind, wanted) and same_shape):
            return f"{path} is {_in_words(kind, shape)}, not {_in_words(wanted, wanted_shape)}"
    return ""


def _same_kind(kind: Any, wanted: Any) -> bool:
    """A subclass will do. So will a class of the same name, since a copy may have its own."""
    if isinstance(kind, type) and isinstance(wanted, type):
        return issubclass(kind, wanted) or kind.__qualname__ == wanted.__qualname__
    return bool(kind == wanted)


def _in_words(kind: Any, shape: tuple[int, ...] | None) -> str:
    if shape is None:
        return f"a {kind.__name__}"
    return f"{str(kind).removeprefix('torch.')} of shape {format_value(shape) or '()'}"


class DataDependence(TorchDispatchMode):
    """Notices ops after which a size may depend on values, and so on how a backend rounds."""

    found = False

    def watch(self, model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self:
            return model(*args, **kwargs)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.found |= not _SIZED_BY_DATA.isdisjoint(op.tags)
        return op(*args, **(kwargs or {}))
