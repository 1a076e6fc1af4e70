"""A bundle's ONNX file: the trial's graph under the model's own names and dtypes."""

import hashlib
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from toolkit.backends.saved import Port, Ports, imported
from toolkit.base.errors import UsageError

_SHARED, _ALIGNMENT = "weights.bin", 64
# Shape inference cannot read another file, and needs only small tensors.
_LEAST_SHARED_BYTES = 1024
# NumPy lacks some of these, and ONNX Runtime the others.
_CARRIED_AS = {
    "bfloat16": "float32",
    "float8_e4m3fn": "float32",
    "complex64": "float32",
    "complex128": "float64",
}


def carried(port: Port) -> str:
    """The dtype that the file has for this port."""
    return _CARRIED_AS.get(port.dtype, port.dtype)


def read(path: Path) -> Any:
    """Return the model without the weights that are in other files."""
    return imported("onnx").load(path, format="protobuf", load_external_data=False)


def write(
    source: Path,
    target: Path,
    inputs: Mapping[str, Port],
    outputs: Mapping[str, Port],
    shapes: Mapping[str, Sequence[int]],
) -> None:
    """The mappings go by the source's names. An output in `shapes` is reshaped to its own."""
    model = read(source)
    graph, ports = model.graph, {**inputs, **outputs}
    for value in graph.input:
        if value.name in inputs:
            _convert_input(graph, value, inputs[value.name])
    for value in graph.output:
        _convert_output(graph, value, outputs[value.name], shapes.get(value.name))
    names = {port.name: f"{port.name}/inner" for port in ports.values()}
    rename(graph, names | {old: port.name for old, port in ports.items()})
    for part in _parts(graph):  # The exporter notes each node's source, with its path.
        for field in {"metadata_props", "doc_string"} & set(part.DESCRIPTOR.fields_by_name):
            part.ClearField(field)
    copies: dict[str, str] = {}
    for entry in _locations(model):
        if entry.value not in copies:
            copies[entry.value] = f"{target.name}.data{len(copies) or ''}"
            shutil.copyfile(source.parent / entry.value, target.with_name(copies[entry.value]))
        entry.value = copies[entry.value]
    target.write_bytes(model.SerializeToString())


def share_weights(paths: Sequence[Path]) -> None:
    """Move the weights of one model's graphs into one file, which holds each of them once."""
    folder, old_files = paths[0].parent, set()
    offsets: dict[bytes, int] = {}
    with (folder / _SHARED).open("wb") as shared:
        for path in paths:
            old_files |= weight_files(model := read(path))
            for tensor in (part for part in _parts(model) if part.DESCRIPTOR.name == "TensorProto"):
                content = _content(tensor, folder)
                if len(content) < _LEAST_SHARED_BYTES and not tensor.external_data:
                    continue
                if (key := hashlib.sha256(content).digest()) not in offsets:
                    shared.write(bytes(-shared.tell() % _ALIGNMENT))
                    offsets[key] = shared.tell()
                    shared.write(content)
                tensor.ClearField("raw_data")
                tensor.ClearField("external_data")
                tensor.data_location = tensor.EXTERNAL
                place = {"location": _SHARED, "offset": offsets[key], "length": len(content)}
                for name, value in place.items():
                    tensor.external_data.add(key=name, value=str(value))
            path.write_bytes(model.SerializeToString())
    for name in old_files | (set() if offsets else {_SHARED}):
        (folder / name).unlink()


def rename(graph: Any, new: Mapping[str, str]) -> None:
    """Rename values, also in the bodies of branches and loops."""
    for body in (part for part in _parts(graph) if part.DESCRIPTOR.name == "GraphProto"):
        for value in (*body.input, *body.output, *body.initializer, *body.value_info):
            value.name = new.get(value.name, value.name)
        for node in body.node:
            node.input[:] = [new.get(name, name) for name in node.input]
            node.output[:] = [new.get(name, name) for name in node.output]


def weight_files(model: Any) -> set[str]:
    return {entry.value for entry in _locations(model)}


def checked_path(folder: Path, file: str, files: Collection[str]) -> Path:
    """Return the path of a file that is ONNX, and reads weights from none but these files."""
    if not file.endswith(".onnx"):  # A runtime picks its reader by the suffix.
        raise UsageError(f"{file} is no ONNX file: save the bundle again.")
    if outside := weight_files(read(folder / file)) - set(files):
        raise UsageError(
            f"{file} reads weights from {min(outside)!r}, which is no file of the bundle: save "
            "the bundle again."
        )
    return folder / file


def names(ports: Ports) -> tuple[list[str], list[str]]:
    return [port.name for port in ports.inputs], [port.name for port in ports.outputs]


def _content(tensor: Any, folder: Path) -> bytes:
    if not (place := {entry.key: entry.value for entry in tensor.external_data}):
        return bytes(tensor.raw_data)
    with (folder / place["location"]).open("rb") as file:
        file.seek(int(place.get("offset", 0)))
        return bytes(file.read(int(place.get("length", -1))))


def _element_type(port: Port) -> int:
    import numpy as np
    from onnx import helper

    return int(helper.np_dtype_to_tensor_dtype(np.dtype(carried(port))))


def _convert_input(graph: Any, value: Any, port: Port) -> None:
    from onnx import helper

    outer, kind = value.name, value.type.tensor_type
    if kind.elem_type != (wanted := _element_type(port)):
        rename(graph, {outer: f"{outer}/cast"})
        graph.node.insert(0, helper.make_node("Cast", [outer], [value.name], to=kind.elem_type))
        value.name, kind.elem_type = outer, wanted


def _convert_output(graph: Any, value: Any, port: Port, shape: Sequence[int] | None) -> None:
    from onnx import helper

    outer, kind = value.name, value.type.tensor_type

    def append(op: str, *operands: str, **attributes: Any) -> None:
        rename(graph, {outer: f"{outer}/before{op}"})
        graph.node.append(helper.make_node(op, [value.name, *operands], [outer], **attributes))
        value.name = outer

    if shape is not None:
        sizes = helper.make_tensor(f"{outer}/shape", 7, [len(shape)], shape)
        graph.initializer.append(sizes)
        append("Reshape", sizes.name)  # Some translations ignore `keepdim`.
        kind.CopyFrom(helper.make_tensor_type_proto(kind.elem_type, shape).tensor_type)
    if kind.elem_type != (wanted := _element_type(port)):
        append("Cast", to=wanted)
        kind.elem_type = wanted


def _parts(message: Any) -> Iterator[Any]:
    """The message and each one inside it, so that no place for a tensor is overlooked."""
    yield message
    if message.DESCRIPTOR.name in ("TensorProto", "TypeProto"):  # Listing would copy the data.
        return
    for field, value in message.ListFields():
        if field.message_type:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from _parts(inner)


def _locations(model: Any) -> list[Any]:
    tensors = (part for part in _parts(model) if part.DESCRIPTOR.name == "TensorProto")
    return [entry for t in tensors for entry in t.external_data if entry.key == "location"]
