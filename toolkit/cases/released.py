"""Recognising a family's case that the first release pickled, with a hash of another kind."""

import torch

from toolkit.base.errors import UsageError
from toolkit.cases.case import Case, contents
from toolkit.cases.catalog import FAMILIES
from toolkit.cases.targets import resolve
from toolkit.model.fingerprint import arrays_in, fingerprint


def is_as_its_family_makes_it(case: Case) -> bool:
    """Make the case again and compare. Seeded draws differ in their last bits by processor."""
    origin = case._origin
    if origin.family not in FAMILIES:
        return False
    try:
        (fresh,) = resolve(origin.target, seed=origin.seed)
    except UsageError:
        return False
    old, new = contents(case), contents(fresh)
    return fingerprint(old, data=False) == fingerprint(new, data=False) and all(
        a.device == b.device and torch.allclose(a, b, rtol=1e-6, atol=1e-6 * _largest(b))
        for a, b in zip(arrays_in(old), arrays_in(new), strict=True)
    )


def _largest(tensor: torch.Tensor) -> float:
    return float(tensor.detach().abs().max()) if tensor.numel() else 0.0
