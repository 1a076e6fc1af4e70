"""Loads a bundle, and calls it as the model was called."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from toolkit.backends.saved import Loaded, Port, Ports, Saved, conditions, find_runtime
from toolkit.base.errors import UsageError, summarise
from toolkit.base.specs import format_value
from toolkit.deploy.bundle import manifest as manifests
from toolkit.deploy.bundle.arrays import Conversion, is_tensor
from toolkit.deploy.bundle.manifest import Damaged, Manifest, PathLike
from toolkit.deploy.bundle.structure import Parameters, builder

Shapes = tuple[tuple[int, ...], ...]


def load_bundle(path: PathLike) -> "Bundle":
    """Load what `tk.save_bundle` or `opgauge tune` saved, to call it as the model was called.

        fast = load_bundle("sst2")
        fast(input_ids=ids, attention_mask=mask)["logits"]

    Tensors give tensors, and NumPy arrays give arrays. An output class comes back as a dict, and
    `fast.manifest` says what was measured. An Inductor or TensorRT bundle holds machine code, so
    load only one that you trust.
    """
    folder = manifests.as_folder(path)
    manifest = manifests.read(folder)
    try:
        return Bundle(folder, manifest)
    except (LookupError, TypeError, AttributeError) as error:
        raise Damaged(folder / manifests.FILE, f"is malformed ({summarise(error)})") from error


class Bundle:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.path, self.manifest = folder, manifest
        inputs, outputs = (
            [Port(port["name"], port["dtype"]) for port in manifest[side]]
            for side in ("inputs", "outputs")
        )
        self.ports = Ports(inputs, outputs)
        self._inputs, self._outputs = [*map(Conversion, inputs)], [*map(Conversion, outputs)]
        self._parameters = Parameters(manifest["positional"], manifest["arguments"], len(inputs))
        self._result = builder(manifest["result"])
        entries = manifest["artifacts"]
        fields = [field.name for field in dataclasses.fields(Saved)]
        described = [Saved(**{name: entry[name] for name in fields}) for entry in entries]
        files = manifest["weights"]
        manifests.require_intact(folder, manifest, [*(one.file for one in described), *files])
        self._artifacts = [(saved, self._load(saved, files)) for saved in described]
        self._known = {
            tuple(map(tuple, shapes)): artifact
            for entry, artifact in zip(entries, self._artifacts, strict=True)
            for shapes in entry["shapes"]
        }
        self.artifact_for = functools.lru_cache(maxsize=4096)(self._artifact_for)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._result(self.run_flat(self._parameters.tensors(args, kwargs)))

    def __repr__(self) -> str:
        what = " ".join(self.manifest[key] for key in ("case", "backend", "precision"))
        return f"Bundle({str(self.path)!r}, {what})"

    def run_flat(self, values: Sequence[Any]) -> list[Any]:
        """Take and return the tensors in the order of the manifest's inputs and outputs."""
        device = None
        for conversion, value in zip(self._inputs, values, strict=True):
            conversion.require(value)
            if device is None and is_tensor(value):
                device = value.device
        saved, loaded = self.artifact_for(tuple([value.shape for value in values]))
        results = loaded.run(self.converted(values, saved, loaded))
        return [c.outward(r, device) for c, r in zip(self._outputs, results, strict=True)]

    def converted(self, values: Sequence[Any], saved: Saved, loaded: Loaded) -> list[Any]:
        """Return the inputs as this artifact takes them."""
        triples = zip(self._inputs, values, saved.takes, strict=True)
        return [conversion.inward(v, dtype, loaded.device) for conversion, v, dtype in triples]

    def _load(self, saved: Saved, files: list[str]) -> Loaded:
        try:
            return find_runtime(saved.runtime).load(self.path, saved, self.ports, files)
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(
                f"{self.path / saved.file} does not load ({summarise(error)}): install the "
                "versions that its manifest lists, or save it again here."
            ) from error

    def _artifact_for(self, shapes: Shapes) -> tuple[Saved, Loaded]:
        """No runtime checks the range, and outside it a graph can be silently wrong."""
        if shapes in self._known:
            return self._known[shapes]
        saved = self._artifacts[0][0]
        remedy = "pass a shape that the data had, or save a case whose data or dynamic has this one"
        for port, shape, (low, high) in zip(self.ports.inputs, shapes, saved.ranges, strict=True):
            sizes = zip(low, shape, high, strict=False)
            if len(shape) != len(low) or not all(a <= size <= b for a, size, b in sizes):
                span = _text(low) if low == high else f"{_text(low)} to {_text(high)}"
                raise UsageError(
                    f"{port.name} has shape {_text(shape)}, and the bundle takes {span}: {remedy}."
                )
        if not conditions.hold(saved.conditions, shapes):
            raise UsageError(
                f"The shapes {', '.join(map(_text, shapes))} are in range, but do not fit each "
                f"other or the compiled graph: {remedy}."
            )
        return self._artifacts[0]


def _text(shape: Sequence[int]) -> str:
    return format_value(tuple(shape)) or "()"
