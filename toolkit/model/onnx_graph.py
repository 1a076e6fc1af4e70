"""An ONNX file in the place of a module, and the reading of such files."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from toolkit.base.errors import UsageError

QUANTISERS = ("QuantizeLinear", "DynamicQuantizeLinear")

# From here on, every op means what it does today. Before 13, Softmax flattens its operand.
_LEAST_OPSET = 14
# A protobuf message holds at most 2 GiB.
_MOST_INLINE_BYTES = 2**30


class OnnxGraph(nn.Module):
    """Stands for the graph in a file. A backend that reads ONNX can run it, and torch cannot."""

    def __init__(self, path: Path) -> None:
        import onnx

        super().__init__()
        model = onnx.load(path, format="protobuf", load_external_data=False)
        stored = {tensor.name for tensor in model.graph.initializer}
        self.path, self.opset = path, opset_of(model)
        self.inputs = tuple(port.name for port in model.graph.input if port.name not in stored)
        self.outputs = tuple(port.name for port in model.graph.output)
        self.files = (path, *(path.parent / name for name in external_files(model)))
        self.digest = _digest(self.files)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        raise UsageError(
            f"{self.path.name} is an ONNX graph and has no torch module to call: sweep it, or run "
            "it through tk.inference."
        )

    def read(self) -> Any:
        """Return a `ModelProto` of its own, with the weights."""
        import onnx

        if not all(file.is_file() for file in self.files) or _digest(self.files) != self.digest:
            raise UsageError(f"{self.path} changed after it was loaded, or is gone: load it again.")
        model = onnx.load(self.path, format="protobuf", load_external_data=False)
        # onnx's own loader refuses links, of which the Hugging Face cache consists.
        for tensor in _external_tensors(model):
            place = {entry.key: entry.value for entry in tensor.external_data}
            with (self.path.parent / place["location"]).open("rb") as file:
                file.seek(int(place.get("offset", 0)))
                tensor.raw_data = file.read(int(place.get("length", -1)))
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
        return model

    def names_in(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[str]:
        """The input that each argument of a call feeds."""
        names = [*self.inputs[: len(args)], *kwargs]
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        if sorted(names) != sorted(self.inputs) or len(tensors) != len(names):
            raise UsageError(
                f"{self.path.name} takes {', '.join(self.inputs)}: pass one tensor for each."
            )
        return names

    def result(self, tensors: Sequence[Tensor]) -> Any:
        """One output is returned bare, as a module would, and several by their names."""
        return tensors[0] if len(tensors) == 1 else dict(zip(self.outputs, tensors, strict=True))


def opset_of(model: Any) -> int:
    own = (entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    return int(next(own, _LEAST_OPSET))


def graphs_in(graph: Any) -> Iterator[Any]:
    """The graph, and the bodies of its branches and loops."""
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        for body in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            yield from graphs_in(body)


def nodes_in(model: Any) -> Iterator[Any]:
    return (node for graph in graphs_in(model.graph) for node in graph.node)


def tensors_in(model: Any) -> Iterator[Any]:
    for graph in graphs_in(model.graph):
        yield from graph.initializer
        yield from (a.t for node in graph.node for a in node.attribute if a.HasField("t"))


def external_files(model: Any) -> dict[str, int]:
    """Each file that holds weights, relative to the model's, and the bytes that it must have."""
    sizes: dict[str, int] = {}
    for tensor in _external_tensors(model):
        place = {entry.key: entry.value for entry in tensor.external_data}
        name, end = place["location"], int(place.get("offset", 0)) + int(place.get("length", 0))
        sizes[name] = max(sizes.get(name, 0), end)
    return sizes


def modernised(model: Any) -> Any:
    """The same computation without local functions, in an opset that every tool knows."""
    from onnx import helper, inliner, version_converter

    model = inliner.inline_local_functions(model) if model.functions else model
    if (opset := opset_of(model)) >= _LEAST_OPSET:
        return model
    stored = {tensor.name for tensor in model.graph.initializer}
    model.ir_version = max(model.ir_version, 7)  # Before 4, each weight had to be an input too.
    model = version_converter.convert_version(model, _LEAST_OPSET)
    ports = [port for port in model.graph.input if port.name not in stored]
    del model.graph.input[:]
    model.graph.input.extend(ports)
    # The converter gives an old Resize the new defaults, which sample other points.
    old = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    for node in (node for node in nodes_in(model) if node.op_type == "Resize" and opset < 11):
        kept = [attribute for attribute in node.attribute if attribute.name not in old]
        del node.attribute[:]
        node.attribute.extend([*kept, *(helper.make_attribute(*pair) for pair in old.items())])
    return model


def is_large(model: Any) -> bool:
    return sum(tensor.ByteSize() for tensor in tensors_in(model)) > _MOST_INLINE_BYTES


def save(model: Any, path: Path) -> None:
    import onnx

    onnx.save(model, path, save_as_external_data=is_large(model), location=f"{path.name}.data")


def _external_tensors(model: Any) -> list[Any]:
    return [tensor for tensor in tensors_in(model) if tensor.data_location == tensor.EXTERNAL]


def _digest(files: Sequence[Path]) -> str:
    total = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()[:16]
