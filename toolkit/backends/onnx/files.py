"""Hands a user's ONNX file to a backend in the form that an exported module has."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from toolkit.backends.cache import Entry, cached
from toolkit.backends.contract import Program
from toolkit.backends.exported import FlatFunction
from toolkit.backends.onnx.signature import input_name, output_name
from toolkit.backends.saved.onnx_file import rename
from toolkit.model import trees
from toolkit.model.fingerprint import short_hash
from toolkit.model.onnx_graph import OnnxGraph, save
from toolkit.model.shapes import Shape, ShapeRange


@dataclass(frozen=True)
class FileForm:
    """It has what backends use of both `Exported` and `Signature`."""

    model: OnnxGraph
    ranges: tuple[ShapeRange, ...]
    dtypes: set[torch.dtype]
    sized_by_data: bool = True
    """A file does not say whether the inputs' values decide a result's shape."""

    def covers(self, shapes: Sequence[Shape]) -> bool:
        return all(shape in span for shape, span in zip(shapes, self.ranges, strict=True))

    def size_conditions(self) -> list[Any]:
        return []

    def reshaped(self) -> dict[str, Shape]:
        return {}

    def wrap(self, function: FlatFunction) -> FlatFunction:
        return function

    def structured(self, function: FlatFunction) -> Callable[..., Any]:
        result = self.model.result
        return lambda *args, **kwargs: result(function(trees.flatten((args, kwargs))[0]))


def from_file(graph: OnnxGraph, program: Program, name: str) -> tuple[FileForm, Entry, str]:
    """Save it as `name`, changed only in its ports' names. The last result is a key for it."""
    names = graph.names_in(program.args, program.kwargs)
    tensors = trees.flatten((program.args, program.kwargs))[0]
    given = zip(program.ranges or [None] * len(tensors), tensors, strict=True)
    ranges = tuple(span or ShapeRange(*[tensor.shape] * 3) for span, tensor in given)

    def build(folder: Path) -> None:
        model = graph.read()
        _number_ports(model.graph, names)
        save(model, folder / name)

    entry = cached(f"onnx-{short_hash(graph.digest, names)}", build)
    form = FileForm(graph, ranges, {tensor.dtype for tensor in tensors})
    return form, entry, short_hash(graph.digest, names, repr(ranges))


def _number_ports(graph: Any, inputs: list[str]) -> None:
    from onnx import helper

    new = {name: input_name(index) for index, name in enumerate(inputs)}
    made = {name for node in graph.node for name in node.output}
    for index, port in enumerate(graph.output):
        if port.name in new or port.name not in made:  # It repeats an input, output or weight.
            copy = f"{port.name}/copy{index}"
            graph.node.append(helper.make_node("Identity", [port.name], [copy]))
            port.name = copy
        new[port.name] = output_name(index)
    rename(graph, {taken: f"{taken}/inner" for taken in new.values()} | new)
