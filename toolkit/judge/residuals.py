"""Summarises the size and position of a tensor's errors in records small enough to store."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from toolkit.base.rows import Record
from toolkit.judge.accuracy import Finding, Verdict
from toolkit.judge.chunks import chunks
from toolkit.judge.modes import Observation

_PROFILE_CELLS, _PLANE_CELLS = 32, 16
_BINS_PER_DECADE, _DECADES_SHOWN = 4, 8
_LOWEST_DECADE, _HIGHEST_DECADE = -46, 39  # The errors are held in float32.


def residual_records(verdict: Verdict, observed: Observation) -> list[Record]:
    """Summarise the first output, and the tensor that is furthest over its floor."""
    names = [finding.name for finding in verdict.findings if finding.is_output]
    actual = dict(zip(names, observed.outputs.values(), strict=False)) | observed.derived
    usable = [f for f in verdict.counted if f.name in actual and f.expected.fits(actual[f.name])]
    usable = [finding for finding in usable if finding.expected.values.numel()]
    if not usable:
        return []
    worst = max(usable, key=lambda f: (f.status == verdict.status, f.excess))
    chosen = {finding.name: finding for finding in (usable[0], worst)}
    return [_record(finding, actual[name]) for name, finding in chosen.items()]


def _record(finding: Finding, actual: Tensor) -> Record:
    errors = finding.expected.errors(actual)
    axes = range(errors.dim())
    profiles = [_coarse(errors, (axis,), _PROFILE_CELLS) for axis in axes]
    plane = None
    if errors.dim() > 1:
        # Take the two axes along which the error is most uneven. Later axes win ties.
        pair = sorted(sorted(axes, key=lambda axis: _unevenness(profiles[axis]))[-2:])
        plane = {"axes": pair, "values": _listed(_coarse(errors, tuple(pair), _PLANE_CELLS))}
    place, index = int(errors.argmax()), []
    for size in reversed(errors.shape):
        place, position = divmod(place, size)
        index.append(position)
    return {
        "tensor": finding.name,
        "dims": list(errors.shape),
        "worst_index": index[::-1],
        "histogram": _histogram(errors),
        "profiles": [_listed(profile) for profile in profiles],
        "plane": plane,
    }


def _coarse(errors: Tensor, axes: tuple[int, ...], cells: int) -> Tensor:
    """Return the largest error along these axes, in at most `cells` equal stretches of each."""
    others = [axis for axis in range(errors.dim()) if axis not in axes]
    peaks = errors.amax(others) if others else errors
    for axis, size in enumerate(peaks.shape):
        if size > cells:
            edges = [-(-cell * size // cells) for cell in range(1, cells)]
            peaks = torch.stack([p.amax(axis) for p in peaks.tensor_split(edges, axis)], axis)
    return peaks


def _unevenness(profile: Tensor) -> tuple[bool, float]:
    peak, usual = float(profile.max()), float(profile.median())
    return len(profile) > 1, 1.0 if peak == usual else peak / usual if usual else math.inf


def _histogram(errors: Tensor) -> Record:
    bins = _BINS_PER_DECADE * (_HIGHEST_DECADE - _LOWEST_DECADE)
    # Zero and infinity land in two more bins at the ends.
    counts = torch.zeros(bins + 2, dtype=torch.int64, device=errors.device)
    for (part,) in chunks(errors):
        places = part.log10().sub_(_LOWEST_DECADE).mul_(_BINS_PER_DECADE).add_(1)
        counts += places.clamp_(0, bins + 1).int().flatten().bincount(minlength=bins + 2)
    exact, *between, nonfinite = counts.tolist()
    filled = [place for place, count in enumerate(between) if count]
    low, high = (filled[0], filled[-1] + 1) if filled else (0, 0)
    start = max(low, high - _BINS_PER_DECADE * _DECADES_SHOWN)
    # A long thin tail of tiny errors becomes one wide first bin.
    edges = [low, *range(start + 1, high + 1)] if filled else []
    return {
        "exact": exact,
        "nonfinite": nonfinite,
        "log10_edges": [_LOWEST_DECADE + edge / _BINS_PER_DECADE for edge in edges],
        "counts": [sum(between[a:b]) for a, b in itertools.pairwise(edges)],
    }


def _listed(values: Tensor) -> list[Any]:
    def short(value: Any) -> Any:
        if isinstance(value, list):
            return [short(item) for item in value]
        return float(f"{value:.2g}") if math.isfinite(value) else None

    rows: list[Any] = short(values.tolist())
    return rows
