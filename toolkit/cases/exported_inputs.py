"""The example inputs and the dynamic ranges of a `torch.export` program.

To build a larger model around a program, wrap `tk.Case(program).model`.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from toolkit.base.errors import UsageError, summarise
from toolkit.model import trees
from toolkit.model.exported import (
    call_with,
    graph_module,
    passes_guards,
    plain_module,
    size_bounds,
    traced_inputs,
)
from toolkit.model.exported_ops import require_shape
from toolkit.model.shapes import ShapeRange

# Every trial runs at a range's largest shape, in float64 too. So an axis without a maximum, or with
# one that makes an input this many times larger, is checked up to twice the example's size.
_MOST_GROWTH = 512
_OPEN_GROWTH = 2


def case_fields(
    program: Any, args: Any, kwargs: Any, dynamic: Mapping[str, ShapeRange] | None
) -> dict[str, Any]:
    """The fields of a `Case` for a program or its `.module()`. What the user gave is kept."""
    try:
        model = plain_module(source := graph_module(program))
    except Exception as error:
        raise UsageError(
            f"The exported program cannot be made a module ({summarise(error)}): use the model "
            "that it was exported from."
        ) from error
    if isinstance(args, tuple) and not args and not kwargs:
        args, kwargs = _example_inputs(program, source)
    args = tuple(args) if type(args) in (tuple, list) else (args,)
    if isinstance(kwargs, Mapping | None):
        traced = _tensors(model, *call_with(source, traced_inputs(source)))
        given = _tensors(model, args, dict(kwargs or {}))
        for name in traced.keys() & given.keys():
            bounds = tuple(size_bounds(source, size) for size in traced[name].shape)
            require_shape(name, given[name], bounds)
        if dynamic is None and traced.keys() == given.keys():
            dynamic = _ranges(source, traced, given)
    return {"model": model, "args": args, "kwargs": kwargs, "dynamic": dynamic}


def _example_inputs(program: Any, source: Any) -> tuple[Any, Any]:
    if isinstance(program, ExportedProgram) and program.example_inputs:
        args, kwargs = program.example_inputs
        return args, kwargs
    generator = torch.Generator().manual_seed(0)

    def drawn(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        shape = [s.node.hint if isinstance(s, torch.SymInt) else s for s in value.shape]
        if not value.is_floating_point() or None in shape:
            raise UsageError(
                "This exported program holds no example inputs, and they cannot be made up: "
                "give them, as in tk.Case(program, (x,))."
            )
        return torch.randn(shape, generator=generator).to(value.device, value.dtype)

    return call_with(source, [drawn(value) for value in traced_inputs(source)])


def _tensors(model: Any, args: Any, kwargs: Any) -> dict[str, Tensor]:
    arguments = trees.named_arguments(model, args, kwargs)
    found = (trees.named_tensors(value, name) for name, value in arguments.items())
    return {path: tensor for tensors in found for path, tensor in tensors.items()}


def _ranges(
    source: Any, traced: dict[str, Tensor], given: dict[str, Tensor]
) -> dict[str, ShapeRange] | None:
    axes = {
        name: [(_expression(size), size, n) for size, n in zip(t.shape, given[name].shape)]  # noqa: B905
        for name, t in traced.items()
    }
    everywhere = [axis for own in axes.values() for axis in own if axis[0] is not None]
    # A range cannot say that one size is twice another, so such sizes stay as they are.
    tied = {s for term, _, _ in everywhere if not term.is_Symbol for s in term.free_symbols}
    spans = {}
    for term, size, example in everywhere:
        if term.is_Symbol and term not in tied and example:
            low, high = size_bounds(source, size)
            spans[term] = min(low, example), max(high or _OPEN_GROWTH * example, example)
    growths = (
        math.prod(spans[term][1] / example for term, _, example in own if term in spans)
        for own in axes.values()
    )
    if max(growths, default=1) > _MOST_GROWTH:
        sizes = {term: example for term, _, example in everywhere}
        spans = {t: (low, min(high, _OPEN_GROWTH * sizes[t])) for t, (low, high) in spans.items()}
    ranges = {}
    for name, own in axes.items():
        if any(term in spans for term, _, _ in own) and given[name].numel():
            low, high = zip(*(spans.get(term, (n, n)) for term, _, n in own), strict=True)  # type: ignore[assignment]
            ranges[name] = ShapeRange(low, tuple(given[name].shape), high)  # type: ignore[arg-type]
    return ranges if ranges and _are_allowed(source, traced, given, ranges) else None


def _expression(size: Any) -> Any:
    is_symbolic = isinstance(size, torch.SymInt) and not size.node.expr.is_number
    return size.node.expr if is_symbolic else None


def _are_allowed(
    source: Any, traced: dict[str, Tensor], given: dict[str, Tensor], ranges: dict[str, ShapeRange]
) -> bool:
    """Whether the program takes each shape that a sweep checks. It may take only even sizes."""
    names = {id(tensor): name for name, tensor in traced.items()}

    def at(value: Any, label: str) -> Any:
        if not (name := names.get(id(value))):
            return value
        shape = ranges[name].checkpoints()[label] if name in ranges else given[name].shape
        return torch.empty(shape, dtype=value.dtype, device="meta")

    labels = next(iter(ranges.values())).checkpoints()
    inputs = traced_inputs(source)
    return all(passes_guards(source, [at(value, label) for value in inputs]) for label in labels)
