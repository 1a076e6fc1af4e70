"""Saves a row as a bundle, and judges the written files before they get their name."""

import contextlib
import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch

import toolkit
from toolkit.backends.contract import Unsupported
from toolkit.backends.registry import shared_caches
from toolkit.backends.saved import Ports, Saved, onnx_file
from toolkit.base.errors import UsageError, is_disk_full
from toolkit.base.rows import Record
from toolkit.base.settings import Settings
from toolkit.cases.case import Case
from toolkit.cases.data import shapes_of
from toolkit.cases.description import describe
from toolkit.cases.frozen import FrozenCase, InputSet
from toolkit.cases.targets import Target, factories
from toolkit.deploy.bundle import manifest, steps, structure
from toolkit.deploy.bundle.folder import drafting, require_writable
from toolkit.deploy.bundle.loading import Bundle, load_bundle
from toolkit.deploy.bundle.manifest import Manifest, PathLike
from toolkit.deploy.bundle.rebuilding import Rebuilt
from toolkit.deploy.bundle.rows import Choice, as_frame, read_choice, require_same_case
from toolkit.deploy.bundle.samples import Sample
from toolkit.deploy.bundle.script import write_script
from toolkit.deploy.bundle.verification import worst_output
from toolkit.deploy.dispatcher import plainly
from toolkit.judge.modes import Observation
from toolkit.judge.prepared import same_values
from toolkit.model import trees
from toolkit.model.onnx_graph import OnnxGraph
from toolkit.precision.autocast import outside_autocast
from toolkit.timing.threads import thread_count

_REPORT, _STEPS = "report.html", "steps.npz"
_ABOUT = ("case", "backend", "options", "precision", "quantisation", "calibration", "threads")
_WHERE = ("device", "machine", "versions", "created_at")
_FIGURES = (
    *("error", "max_error", "floor", "excess", "weak_check", "emulated"),
    *("latency_ms", "baseline", "baseline_ms", "speedup", "speedup_low", "speedup_high"),
    *("inconclusive", "metric", "examples", "score"),
    *("score_drop", "score_drop_low", "score_drop_high"),
)
# Every sample is judged. Beyond the first, those that would exceed this are not kept.
_SAMPLE_BYTES = 64 * 2**20
# One machine gives the same error again, to far more digits than this.
_SAME_ERROR = 1e-4

Judged = tuple[InputSet, Observation, Sample]


def save_bundle(case: Target, row: Any, path: PathLike) -> Path:
    """Save a sweep's `ok` forward row as a folder that `tk.load_bundle` runs without the model.

        save_bundle(case, tk.best(df).iloc[0], "bundle")

    `case` is the `Case` or the one target that was swept. It is compiled and judged again, in this
    process. `path` must be new, empty or a bundle.
    """
    choice = read_choice(row)
    require_writable(path)
    if len(found := factories(case, choice.row["seed"] or 0)) != 1:
        raise UsageError(f"A bundle holds one case, and this is {len(found)}: name the row's.")
    frozen = _frozen(loaded := found[0](), choice)
    require_same_case(choice.row, describe(loaded, frozen))
    return _write(loaded, frozen, choice, path, row_error=choice.row["error"])


def write_bundle(
    case: Case,
    row: Record,
    path: PathLike,
    *,
    rows: pd.DataFrame | None = None,
    tuning: Mapping[str, Any] | None = None,
) -> Path:
    """As `save_bundle`, but the caller vouches that `case` has the row's model and calibration.

    `rows` are the trials for the report, and `tuning` goes into the manifest.
    """
    choice = read_choice(row)
    return _write(case, _frozen(case, choice), choice, path, rows, tuning)


def _frozen(case: Case, choice: Choice) -> FrozenCase:
    return FrozenCase.of(case, Settings(threads=choice.row["threads"]))


def _write(
    case: Case,
    frozen: FrozenCase,
    choice: Choice,
    path: PathLike,
    rows: pd.DataFrame | None = None,
    tuning: Mapping[str, Any] | None = None,
    row_error: float | None = None,
) -> Path:
    folder, row = require_writable(path), choice.row
    about: Manifest = {name: row[name] for name in (*_ABOUT, *_WHERE)} | {
        "case": row["case"] or case.name,
        "options": choice.backend.options,
        "saved_by": f"opgauge {toolkit.__version__}",
        "figures": {name: row[name] for name in _FIGURES},
        "tuning": tuning,
    }
    with _as_in_a_worker(choice, folder), drafting(folder) as draft:
        rebuilt = Rebuilt(frozen, choice)
        judged = [(inputs, *rebuilt.judged(inputs)) for inputs in rebuilt.input_sets()]
        ports = rebuilt.ports(case.model, case.args, case.kwargs)
        content = about | {"kept_layers": rebuilt.kept_layers} | _interface(case, rebuilt, ports)
        content |= _write_artifacts(draft, rebuilt, ports, judged)
        manifest.write(draft, content)
        bundle = load_bundle(draft)
        for one in judged:
            _require_as_judged(bundle, rebuilt, *one)
        content["samples"] = _write_samples(draft, ports, judged)
        content["steps"], notes = _write_steps(bundle, rebuilt, judged[0][2])
        first = bundle.artifact_for(shapes_of(frozen.snapshot.inputs))[0]
        write_script(draft, first, ports, content["samples"][0])
        doubts = _compare_errors(row_error, rebuilt.error)
        doubts += _write_report(draft, as_frame(row) if rows is None else rows)
        manifest.write(draft, content | {"notes": notes + doubts})
    for doubt in doubts:
        warnings.warn(doubt, stacklevel=3)
    return folder


@contextlib.contextmanager
def _as_in_a_worker(choice: Choice, folder: Path) -> Iterator[None]:
    """Give this process a trial's settings, and turn a trial's failures into wrong calls."""
    try:
        with (
            shared_caches(),
            thread_count(choice.row["threads"]),
            outside_autocast(choice.device.type),
            torch.inference_mode(False),
            torch.random.fork_rng(devices=[]),
            plainly(),
        ):
            yield
    except Unsupported as error:
        raise UsageError(f"The row cannot be built again here. {error}") from error
    except Exception as error:
        if is_disk_full(error):
            raise UsageError(f"The disk is full, so {folder} was not saved: free some.") from error
        raise


def _interface(case: Case, rebuilt: Rebuilt, ports: Ports) -> Manifest:
    model = case.model
    if isinstance(model, OnnxGraph):
        names, values = model.names_in(case.args, case.kwargs), (*case.args, *case.kwargs.values())
        arguments, positional = dict(zip(names, values, strict=True)), model.inputs
    else:
        arguments = trees.named_arguments(model, case.args, case.kwargs)
        count = len(case.args)
        positional = (*list(arguments)[:count], *trees.positional_names(model)[count:])
    return asdict(ports) | {
        "positional": positional,
        "arguments": structure.describe(trees.flatten(arguments)[1]),
        "result": structure.describe(trees.flatten(rebuilt.result)[1]),
    }


def _write_artifacts(draft: Path, rebuilt: Rebuilt, ports: Ports, judged: list[Judged]) -> Manifest:
    """The main artifact comes first. Each lists the shapes that the trial gave to it."""
    others, data = rebuilt.artifacts.others, rebuilt.frozen.data
    saved: list[Saved] = []
    for number, compiled in enumerate([rebuilt.artifacts.main, *others.values()]):
        if compiled.save is None:
            raise UsageError(f"{rebuilt.choice.backend.name} gives no way to save: use another.")
        saved.append(compiled.save(draft / (f"model-{number}" if number else "model"), ports))
    if len(saved) > 1 and saved[0].is_onnx:
        onnx_file.share_weights([draft / one.file for one in saved])
    on_ones = rebuilt.conditions_on_ones(saved[0])
    saved[0] = replace(saved[0], conditions=[*saved[0].conditions, *on_ones])
    seen = {shapes_of(inputs.tensors) for inputs, _, _ in judged} | {*(data.shapes if data else ())}
    shapes = [sorted(seen - others.keys()), *([own] for own in others)]
    return {
        "artifacts": [asdict(s) | {"shapes": own} for s, own in zip(saved, shapes, strict=True)],
        "weights": sorted({path.name for path in draft.iterdir()} - {one.file for one in saved}),
    }


def _require_as_judged(
    bundle: Bundle, rebuilt: Rebuilt, inputs: InputSet, trial: Observation, sample: Sample
) -> None:
    """The files must give the trial's very result, or else pass the trial's judge themselves."""
    given = [tensor.to(rebuilt.choice.device, copy=True) for tensor in inputs.tensors]
    results = [*map(torch.as_tensor, bundle.run_flat(given))]  # With no input, they are arrays.
    if not all(map(same_values, results, rebuilt.as_the_user_gets([*trial.outputs.values()]))):
        rebuilt.require_ok(Observation(dict(zip(trial.outputs, results, strict=True))), inputs)
    if not (worst := worst_output(bundle, sample)).share_of_allowed <= 1:
        raise UsageError(
            f"At {inputs.shape}, the written bundle's {worst.name} has error {worst.error:.2g}, "
            "which the trial's has not, so it was not saved: save another row."
        )


def _write_samples(draft: Path, ports: Ports, judged: list[Judged]) -> list[str]:
    names: list[str] = []
    room = _SAMPLE_BYTES
    for _, _, sample in judged:
        if not names or sample.nbytes <= room:
            room -= sample.nbytes if names else 0
            names.append(f"sample-{len(names)}.npz")
            sample.write(draft / names[-1], ports)
    return names


def _write_steps(bundle: Bundle, rebuilt: Rebuilt, sample: Sample) -> tuple[Any, list[str]]:
    """Return the manifest's entry, and a note if a quantised model's layers cannot be checked."""
    kind, path = rebuilt.choice.precision.quantised, bundle.path / _STEPS
    limit, reason = steps.limit_for(rebuilt.is_narrow_between_layers), ""
    try:  # A user's ONNX file may be quantised in any precision.
        if kind != "fp8" and steps.record(bundle, sample.inputs, path):
            if not steps.check(bundle, sample.inputs, path, limit).wrong:
                return {"file": _STEPS, "limit": limit}, []
            reason = "Exposing its quantised tensors changes them"
    except Exception as error:
        if is_disk_full(error):
            raise
        reason = f"Its quantised tensors cannot be exposed ({type(error).__name__})"
    path.unlink(missing_ok=True)
    if not (reason or kind):
        return None, []
    reason = reason or "It has no int8 tensor to expose"
    return None, [f"{reason}, so verify judges it end to end, where a small fault can hide."]


def _compare_errors(measured: float | None, rebuilt: float) -> list[str]:
    """A case file's key does not cover a checkpoint that it reads, but its error shows a change."""
    if measured is None or math.isclose(measured, rebuilt, rel_tol=_SAME_ERROR, abs_tol=1e-14):
        return []
    return [
        f"The row's error is {measured:.4g} and the bundle's is {rebuilt:.4g}, so the machine or "
        "the weights have changed since the sweep: sweep again for figures that describe it."
    ]


def _write_report(draft: Path, rows: pd.DataFrame) -> list[str]:
    try:
        from toolkit.plots.report import html_report

        page = html_report(rows)
    except ImportError:
        return [f"The bundle has no {_REPORT}: pip install plotly for one."]
    (draft / _REPORT).write_text(page, encoding="utf-8")
    return []
