"""Checks each layer of an int8 bundle by itself, with no model to compare with.

On another processor one rounding flips, and that spreads until it hides a real fault. So a bundle
keeps the integers that each quantised tensor had for its first sample. The check cuts the graph
there: every layer reads the recorded integers, and must give the next ones again.
"""

import math
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from toolkit.backends.saved import Port, Ports, find_runtime, onnx_file
from toolkit.deploy.bundle.loading import Bundle
from toolkit.model.onnx_graph import QUANTISERS

# Float32 moves a value by under 1e-3 steps, so only one this near to a tie may round either way.
_NEAR_A_TIE = 0.02
# The mean error that a tensor may have, as a share of its mean size. With float32 between the
# layers, a healthy one has under 1e-6. A scale that is 1% off gives 1e-2, or a tenth of that where
# the layer adds to a larger residual.
_WIDE_LIMIT = 2e-4
# With bfloat16 between them, each of some dozen ops adds up to 2**-8.
_NARROW_LIMIT = 12 * 2**-8


@dataclass(frozen=True)
class Steps:
    errors: dict[str, float]
    """Of each quantised tensor in order, and then of each floating-point output."""
    limit: float

    @property
    def wrong(self) -> list[str]:
        return [name for name, error in self.errors.items() if not error <= self.limit]


def limit_for(narrow_between_layers: bool) -> float:
    return _NARROW_LIMIT if narrow_between_layers else _WIDE_LIMIT


def record(bundle: Bundle, inputs: Sequence[Any], path: Path) -> bool:
    """Write the integers of one run. Return False if the graph has none."""
    from onnx import helper

    if not (graph := _Graph(bundle, inputs)).quantisers:
        return False
    wanted = []
    for node in graph.quantisers:
        scale = node.output[1] if len(node.output) > 1 else node.input[1]
        steps = f"{node.output[0]}/steps"
        graph.model.graph.node.append(helper.make_node("Div", [node.input[0], scale], [steps]))
        wanted += [*node.output, steps]
    found = graph.run({}, wanted)
    arrays = {name: found[name] for name in graph.outputs}
    for node in graph.quantisers:
        arrays |= {name: found[name] for name in node.output}
        steps = found[f"{node.output[0]}/steps"].astype(np.float64)
        near = np.abs(steps - np.floor(steps) - 0.5) < _NEAR_A_TIE
        arrays[f"{node.output[0]}/near a tie"] = np.packbits(near.ravel())
    np.savez_compressed(path, **{f"tensor:{name}": array for name, array in arrays.items()})
    return True


def check(bundle: Bundle, inputs: Sequence[Any], path: Path, limit: float) -> Steps:
    with np.load(path, allow_pickle=False) as arrays:
        recorded = {key.removeprefix("tensor:"): arrays[key] for key in arrays}
    graph = _Graph(bundle, inputs)
    cuts = {name: f"{name}/recorded" for node in graph.quantisers for name in node.output}
    for node in graph.model.graph.node:
        node.input[:] = [cuts.get(name, name) for name in node.input]
    names = [node.output[0] for node in graph.quantisers]
    found = graph.run({cut: recorded[name] for name, cut in cuts.items()}, names)
    errors = {
        name: _integer_error(found[name], recorded[name], recorded[f"{name}/near a tie"])
        for name in names
    }
    for name in graph.outputs:
        if recorded[name].dtype.kind == "f":
            errors[name] = _float_error(found[name], recorded[name])
    return Steps(errors, limit)


def _integer_error(found: Any, recorded: Any, near_a_tie: Any) -> float:
    if found.shape != recorded.shape:
        return math.inf
    wanted = recorded.ravel().astype(np.int32)
    excused = np.unpackbits(near_a_tie, count=wanted.size)
    beyond = np.maximum(np.abs(found.ravel() - wanted) - excused, 0).sum()
    return float(beyond / max(1, np.abs(wanted - np.median(wanted)).sum())) if beyond else 0.0


def _float_error(found: Any, recorded: Any) -> float:
    if found.shape != recorded.shape:
        return math.inf
    finite = np.isfinite(recorded)
    wanted = recorded[finite].astype(np.float64)
    distance, size = np.abs(found[finite] - wanted).sum(), np.abs(wanted).sum()
    # A float16 output may round the other way.
    distance = max(distance - size * np.finfo(recorded.dtype).eps, 0.0)
    return float(distance / size if size else math.inf) if distance else 0.0


class _Graph:
    """A copy of the graph that takes these inputs, to change and then run on its own runtime."""

    def __init__(self, bundle: Bundle, inputs: Sequence[Any]) -> None:
        self._bundle = bundle
        self._saved, loaded = bundle.artifact_for(tuple(array.shape for array in inputs))
        names, self.outputs = onnx_file.names(bundle.ports)
        self.quantisers: list[Any] = []
        if self._saved.is_onnx and not loaded.device:  # On a GPU, the integers are simulated.
            converted = bundle.converted(inputs, self._saved, loaded)
            self._feed = dict(zip(names, converted, strict=True))
            self.model = onnx_file.read(bundle.path / self._saved.file)
            weights = {tensor.name for tensor in self.model.graph.initializer}
            nodes = (node for node in self.model.graph.node if node.op_type in QUANTISERS)
            self.quantisers = [node for node in nodes if node.input[0] not in weights]

    def run(self, more: dict[str, Any], wanted: list[str]) -> dict[str, Any]:
        from onnx import helper

        graph, feed = self.model.graph, self._feed | more
        for name, array in more.items():
            kind = helper.np_dtype_to_tensor_dtype(array.dtype)
            graph.input.append(helper.make_tensor_value_info(name, kind, array.shape))
        wanted = [name for name in wanted if name not in self.outputs]
        graph.output.extend(map(helper.make_empty_tensor_value_info, wanted))
        names = [*self.outputs, *wanted]
        ports = Ports([Port(name, "") for name in feed], [Port(name, "") for name in names])
        with tempfile.TemporaryDirectory() as scratch:
            saved, weights = replace(self._saved, file="cut.onnx"), self._bundle.manifest["weights"]
            for name in weights:  # A runtime reads them only from beside the graph.
                shutil.copyfile(self._bundle.path / name, Path(scratch, name))
            Path(scratch, saved.file).write_bytes(self.model.SerializeToString())
            loaded = find_runtime(saved.runtime).load(Path(scratch), saved, ports, weights)
            return dict(zip(names, loaded.run([*feed.values()]), strict=True))
