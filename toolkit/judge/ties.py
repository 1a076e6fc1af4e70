"""Equal entries in `sort`, `topk` and `argmax`, among which any choice is right."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from toolkit.judge.calls import Call, tensors_in

_SORTS = frozenset({"sort", "topk"})
_PICKS = frozenset({"argmax", "argmin", "max", "min", "kthvalue", "median", "nanmedian", "mode"})


@dataclass(frozen=True)
class Ranking:
    """What a tensor of indices points into."""

    keys: Tensor
    """The values that were ranked, one row for each slice along the op's axis."""
    rows: Tensor
    """For each index, its row of `keys`."""

    def canonical(self, actual: Tensor, expected: Tensor) -> Tensor:
        """Replace each index that is as good as the expected one with that one."""
        index, wanted, width = actual.long(), expected.long(), self.keys.shape[1]
        inside = index.clamp(0, width - 1)
        tied = (inside == index) & (self.keys[self.rows, inside] == self.keys[self.rows, wanted])
        repeated = _counts(self.rows * width + inside) > _counts(self.rows * width + wanted)
        return wanted.where(tied & ~repeated, index)


class Rankings:
    """Follows the indices of a run through views and copies, as far as its outputs."""

    def __init__(self) -> None:
        self.ranks = self.sorts = False
        self._by_storage = WeakIdKeyDictionary()

    def __call__(self, call: Call, values: list[Any], result: Any) -> None:
        for target in call.targets(values):
            if target.layout == torch.strided and not target.is_floating_point():
                self._by_storage.pop(target.untyped_storage(), None)
        if call.name in ("_to_copy", "clone") and not result.is_floating_point():
            if result.itemsize > 1 and (ranking := self.of(values[0])):
                self._remember(result, ranking.keys, ranking.rows)
        elif call.name in _PICKS or _has_free_order(call):
            self.sorts |= call.name in _SORTS
            x, made = values[0], tensors_in(result)
            if (len(made) == 2 or call.name.startswith("arg")) and x.dim() and x.numel():
                self.ranks = True
                axis = call.get("dim", None if call.name.startswith("arg") else -1)
                x, axis = (x.flatten(), 0) if axis is None else (x, axis)
                keys = x.movedim(axis, -1).reshape(-1, x.shape[axis]).clone()
                rows = torch.arange(len(keys), device=x.device).view(x.narrow(axis, 0, 1).shape)
                rows = rows if call.name in _SORTS else rows.view(made[-1].shape)
                self._remember(made[-1], keys, rows)

    def of(self, indices: Tensor) -> Ranking | None:
        if indices.dtype not in (torch.int64, torch.int32, torch.int16):
            return None
        if indices.layout != torch.strided or indices.untyped_storage() not in self._by_storage:
            return None
        keys, rows = self._by_storage[indices.untyped_storage()]
        geometry = indices.shape, indices.stride(), indices.storage_offset()
        return Ranking(keys, rows.as_strided(*geometry))

    def _remember(self, indices: Tensor, keys: Tensor, rows: Tensor) -> None:
        if not indices.storage_offset():
            rows = torch.empty_like(indices, dtype=torch.int64).copy_(rows)
            self._by_storage[indices.untyped_storage()] = keys, rows


class TieBreaker:
    """Orders equal entries by their index, as most runtimes do, or at random given a seed."""

    def __init__(self, seed: int | None = None) -> None:
        self._generator = None if seed is None else torch.Generator().manual_seed(seed)

    def __call__(self, call: Call, values: list[Any], result: Any) -> None:
        if not _has_free_order(call) or not (x := values[0]).dim():
            return
        axis, descending = call.get("dim", -1), call.get("descending", False)
        descending = call.get("largest", True) if call.name == "topk" else descending
        if self._generator is None:
            order = x.argsort(dim=axis, descending=descending, stable=True)
        else:
            shuffle = torch.rand(x.shape, generator=self._generator).argsort(axis).to(x.device)
            order = x.gather(axis, shuffle).argsort(dim=axis, descending=descending, stable=True)
            order = shuffle.gather(axis, order)
        found, indices = result
        indices.copy_(order.narrow(axis, 0, indices.shape[axis]))
        found.copy_(x.gather(axis, indices))


def _has_free_order(call: Call) -> bool:
    return call.name in _SORTS and not call.get("stable")


def _counts(values: Tensor) -> Tensor:
    """Return how often each entry's value occurs."""
    _, places, counts = values.unique(return_inverse=True, return_counts=True)
    return counts[places]
