"""Equal entries in `sort`, `topk` and `argmax`, among which any choice is right."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from toolkit.judge.calls import Call, tensors_in
from toolkit.judge.sites import Locator, Site

_SORTS = frozenset({"sort", "topk"})
_MIDDLES = frozenset({"kthvalue", "median", "nanmedian", "mode"})
_PICKS = _MIDDLES | {"argmax", "argmin", "max", "min"}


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
        self.ranks = False
        self._by_storage = WeakIdKeyDictionary()

    def __call__(self, call: Call, values: list[Any], result: Any) -> None:
        for target in call.targets(values):
            if target.layout == torch.strided and not target.is_floating_point():
                self._by_storage.pop(target.untyped_storage(), None)
        if call.name in ("_to_copy", "clone") and not result.is_floating_point():
            if result.itemsize > 1 and (ranking := self.of(values[0])):
                self._remember(result, ranking.keys, ranking.rows)
        elif ranked := ranked_keys(call, values, result):
            (x, axis), indices, self.ranks = ranked, tensors_in(result)[-1], True
            keys = x.movedim(axis, -1).reshape(-1, x.shape[axis]).clone()
            rows = torch.arange(len(keys), device=x.device).view(x.narrow(axis, 0, 1).shape)
            self._remember(indices, keys, rows if call.name in _SORTS else rows.view(indices.shape))
        # A stable sort has no free choice, but rounding may still change its order.
        self.ranks |= call.name in _SORTS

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
    """Orders equal entries by their index, as most runtimes do, and then turns each group of them.

    Over the turns, every member of a group gets every place. A negative turn reverses the groups.
    """

    def __init__(self, locator: Locator, turn: int) -> None:
        self._locator, self._turn = locator, turn
        self.largest = 1
        """The size of the largest group that was chosen from."""
        self.first: tuple[str, Site] | None = None
        """The first op that met a tie."""

    def __call__(self, call: Call, values: list[Any], result: Any) -> None:
        if (ranked := ranked_keys(call, values, result)) is None or call.name in _MIDDLES:
            return
        x, axis = ranked
        descending = call.get("largest", call.name == "topk" or "max" in call.name)
        keys, order = x.movedim(axis, -1).sort(
            dim=-1, descending=call.get("descending", descending), stable=True
        )
        places = torch.arange(keys.shape[-1], device=x.device).expand(keys.shape)
        groups = (keys != keys.roll(1, -1)).cumsum(-1).contiguous()
        start = torch.searchsorted(groups, groups)
        size = torch.searchsorted(groups, groups, right=True) - start
        within = places - start + self._turn if self._turn >= 0 else start - places - 1
        *found, indices = tensors_in(result)
        count = indices.shape[axis] if call.name in _SORTS else 1
        chosen = order.gather(-1, start + within % size)[..., :count].movedim(-1, axis)
        indices.copy_(chosen.reshape(indices.shape))
        for tensor in found:
            tensor.copy_(x.gather(axis, chosen).reshape(tensor.shape))
        if count and (largest := int(size[..., :count].max())) > 1:
            self.largest = max(self.largest, largest)
            self.first = self.first or (call.name, self._locator.here())


def nearer(actual: Tensor, one: Tensor, other: Tensor) -> Tensor:
    """Return, entry by entry, the one of two right answers that is closer to `actual`."""
    if not actual.shape == one.shape == other.shape:
        return other if actual.shape == other.shape else one
    actual = actual.to(one)
    if one.is_floating_point() or one.is_complex():
        return other.where((actual - other).abs() < (actual - one).abs(), one)
    return other.where(actual == other, one)


def ranked_keys(call: Call, values: list[Any], result: Any) -> tuple[Tensor, int] | None:
    """Return the keys and the axis of an op that gives indices and may choose among ties."""
    if call.name not in _PICKS and not _has_free_order(call):
        return None
    x, only_indices = values[0], call.name.startswith("arg")
    if not (only_indices or len(tensors_in(result)) == 2) or not x.dim() or not x.numel():
        return None
    axis = call.get("dim", None if only_indices else -1)
    return (x.flatten(), 0) if axis is None else (x, axis)


def _has_free_order(call: Call) -> bool:
    return call.name in _SORTS and not call.get("stable")


def _counts(values: Tensor) -> Tensor:
    """Return how often each entry's value occurs."""
    _, places, counts = values.unique(return_inverse=True, return_counts=True)
    return counts[places]
