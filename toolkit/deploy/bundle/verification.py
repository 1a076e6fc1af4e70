"""Judges and times a bundle on this machine."""

import functools
from dataclasses import dataclass, field
from pathlib import Path

import torch

from toolkit.base.errors import UsageError, summarise
from toolkit.base.rows import Record
from toolkit.base.settings import USUAL_TIMING_S
from toolkit.base.specs import format_value
from toolkit.deploy.bundle import manifest as manifests
from toolkit.deploy.bundle import steps
from toolkit.deploy.bundle.loading import Bundle, load_bundle
from toolkit.deploy.bundle.manifest import Damaged, Manifest, PathLike
from toolkit.deploy.bundle.samples import Comparison, Sample
from toolkit.timing.paired import Work, time_pair
from toolkit.timing.threads import thread_count

_REMEDY = "tune and save the model on this machine"


@dataclass
class Verification:
    """It holds what was found before the first step that could not be done."""

    manifest: Manifest = field(default_factory=dict)
    intact: bool = False
    samples: dict[str, Comparison] = field(default_factory=dict)
    """The worst output of each sample, by the inputs' shapes."""
    layers: steps.Steps | None = None
    latencies: Record = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    """Each with its remedy. It passed if there is none."""


def verify(path: PathLike, timing_budget: float = USUAL_TIMING_S) -> Verification:
    """A folder that is no bundle, or has a newer format, raises. A budget of 0 skips the timing."""
    folder, found = manifests.as_folder(path), Verification()
    try:
        found.manifest = manifests.read(folder)
    except Damaged as error:
        return Verification(problems=[str(error)])
    try:
        _examine(folder, found, timing_budget)
    except UsageError as error:
        found.problems.append(str(error))
    except Exception as error:
        found.problems.append(f"The bundle fails to run ({summarise(error)}): {_REMEDY}.")
    return found


def _examine(folder: Path, found: Verification, timing_budget: float) -> None:
    manifest = found.manifest
    layers, names = manifest["steps"], manifest["samples"]
    used = [*names, *([layers["file"]] if layers else [])]
    manifests.require_intact(folder, manifest, dict.fromkeys([*manifest["checksums"], *used]))
    found.intact = True
    bundle = load_bundle(folder)
    for name in names:
        sample = Sample.read(folder / name, bundle.ports)
        shapes = ", ".join(format_value(array.shape) or "scalar" for array in sample.inputs)
        found.samples[shapes] = worst = worst_output(bundle, sample)
        if not worst.share_of_allowed <= 1:
            found.problems.append(
                f"At {shapes}, {worst.name} has error {worst.error:.2g}, and lies "
                f"{worst.share_of_allowed:.3g} times as far from float64 as it may: {_REMEDY}."
            )
    first = Sample.read(folder / names[0], bundle.ports)
    if layers:
        found.layers = steps.check(bundle, first.inputs, folder / layers["file"], layers["limit"])
        if found.layers.wrong:
            found.problems.append(_wrong_layers(found.layers))
    if timing_budget and not found.problems:  # A wrong answer's speed means nothing.
        found.latencies = _time(bundle, first, timing_budget)


def worst_output(bundle: Bundle, sample: Sample) -> Comparison:
    results = bundle.run_flat([array.copy() for array in sample.inputs])  # It may write to them.
    compared = sample.compare(results, bundle.ports)
    return max(compared, key=lambda one: (one.share_of_allowed, one.error))


def _wrong_layers(layers: steps.Steps) -> str:
    first = layers.wrong[0]
    return (
        f"{len(layers.wrong)} of {len(layers.errors)} tensors differ from the recorded run's, "
        f"{first} by {layers.errors[first]:.2g} (limit {layers.limit:.2g}). int8 that was tuned "
        f"on a CPU with VNNI saturates on one without: {_REMEDY}."
    )


def _time(bundle: Bundle, sample: Sample, budget_s: float) -> Record:
    """Time a whole call, on inputs that are on the artifact's device already."""
    place = bundle.artifact_for(tuple(array.shape for array in sample.inputs))[1].device
    inputs = sample.inputs
    if place:
        pairs = zip(inputs, bundle.ports.inputs, strict=True)
        inputs = [torch.from_numpy(a).to(place, getattr(torch, port.dtype)) for a, port in pairs]
    call = functools.partial(bundle.run_flat, inputs)
    with thread_count(bundle.manifest["threads"]):
        timing = time_pair(None, Work(lambda: call), torch.device(place or "cpu"), budget_s)
    return timing.latencies()
