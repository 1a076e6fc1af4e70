"""The ops at which a harmful overflow, underflow or NaN starts.

Healthy models leave float16's range all the time, in masks and in the tails of a softmax. So an op
counts only if losing its out-of-range values, and nothing else, spoils the output of a wide run.
"""

import bisect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from toolkit.cases.frozen import InputSet
from toolkit.deploy.dispatcher import plainly
from toolkit.diagnose.boundaries import Calls
from toolkit.diagnose.mixing import Mixer
from toolkit.diagnose.sources import Source, calling_line
from toolkit.diagnose.survey import floats
from toolkit.diagnose.yardstick import Yardstick
from toolkit.judge.noise import written_arguments
from toolkit.judge.prepared import PreparedModel
from toolkit.model import trees
from toolkit.model.tracing import TorchDispatchMode, op_name

_MOST_EVENTS = 4
# An underflow that costs a tensor less than this many roundings is only its tail.
_ROUNDINGS = 4


class Site(NamedTuple):
    """It names the same op in two runs of a model."""

    module: str
    op: str
    source: Source
    on_entry: bool = False
    """The cast of an input or a weight for the op, as opposed to its result."""


@dataclass(frozen=True)
class Event:
    kind: str
    """overflow, underflow or nan."""
    site: Site

    @property
    def op(self) -> str:
        return f"cast for {self.site.op}" if self.site.on_entry else self.site.op


def find_events(
    mixer: Mixer, input_set: InputSet, yardstick: Yardstick, harm: float, report: Callable[[], None]
) -> list[Event]:
    """In order, at most one for a module. `harm` is the output error that counts as spoilt."""
    real = PreparedModel(mixer.frozen, mixer.precision, mixer.device)
    watcher = _Watcher(Calls(real.model))
    args, kwargs = real.arguments(input_set)
    spoilt_by_nan = _run(real, watcher, args, kwargs, yardstick) == torch.inf

    def wide_run(clipped: Collection[Site] | None) -> tuple["_Clipper", float]:
        report()
        prepared = mixer.all_wide()
        clipper = _Clipper(Calls(prepared.model), watcher.dtypes, clipped)
        try:
            return clipper, yardstick.error(prepared.run(input_set, clipper))
        except Exception:  # The model checks for NaN, or indexes by one.
            return clipper, torch.inf

    scout, _ = wide_run(None)
    suspects, events = list(scout.suspects), list[Event]()
    while suspects and len(events) < _MOST_EVENTS and wide_run(suspects)[1] > harm:
        ends = range(1, len(suspects))
        first = suspects[bisect.bisect(ends, False, key=lambda n: wide_run(suspects[:n])[1] > harm)]
        events.append(Event(scout.suspects[first], first))
        suspects = [site for site in suspects if site.module != first.module]
    if spoilt_by_nan and not events:
        # Rounding led there, as in the root of a variance that came out negative.
        births = [e for e in watcher.births if e.site not in scout.nonfinite]
        events = [e for e in births if e.site not in scout.suspects][:1] or births[:1]
    return events


def _run(real: PreparedModel, mode: Any, args: Any, kwargs: Any, yardstick: Yardstick) -> float:
    with plainly(), torch.no_grad(), real.arithmetic(), mode:
        result = real.module(*args, **kwargs)
    return yardstick.error(trees.named_tensors(result, "output"))


class _Watcher(TorchDispatchMode):
    """Notes, in the real run, each op's dtypes and where NaN and Inf are born."""

    def __init__(self, calls: Calls) -> None:
        super().__init__()
        self._calls = calls
        self.dtypes: dict[Site, list[torch.dtype]] = {}
        self.births: list[Event] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.is_view or "empty" in op_name(op):
            return op(*args, **(kwargs or {}))
        operands = floats((args, kwargs))
        before = [t.clone() if i < written_arguments(op) else t for i, t in enumerate(operands)]
        result = op(*args, **(kwargs or {}))
        site, results = Site(self._calls.current, op_name(op), calling_line()), floats(result)
        self.dtypes[site] = [tensor.dtype for tensor in results]
        self.dtypes[site._replace(on_entry=True)] = [tensor.dtype for tensor in operands]
        if results and before and not _finite(results[0]):
            if results[0].isnan().any() and not any(t.isnan().any() for t in before):
                self.births.append(Event("nan", site))
            elif all(map(_finite, before)):
                self.births.append(Event("overflow", site))
        return result


class _Clipper(TorchDispatchMode):
    """Gives the chosen sites of a wide run the real run's range, but not its rounding.

    With none chosen it lists the suspects: those where that would change anything.
    """

    def __init__(
        self, calls: Calls, dtypes: dict[Site, list[torch.dtype]], chosen: Collection[Site] | None
    ) -> None:
        super().__init__()
        self._calls, self._dtypes = calls, dtypes
        self._chosen = None if chosen is None else set(chosen)
        self.suspects: dict[Site, str] = {}
        self.nonfinite: set[Site] = set()
        self._made = WeakIdKeyDictionary()  # Storages that were narrow already, and how they fared.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view or "empty" in op_name(op):
            return op(*args, **kwargs)
        site = Site(self._calls.current, op_name(op), calling_line())
        entry, operands = site._replace(on_entry=True), floats((args, kwargs))
        if self._chosen is None:
            return self._scout(site, operands, lambda: op(*args, **kwargs))
        if entry in self._chosen:
            clipped = {id(t): _clipped(t, dtype) for t, dtype in self._narrowed(entry, operands)}
            for tensor in operands[: written_arguments(op)]:
                tensor.copy_(clipped.pop(id(tensor), tensor))
            args, kwargs = trees.map_tensors(lambda t: clipped.get(id(t), t), (args, kwargs))
        result = op(*args, **kwargs)
        if site in self._chosen:
            for tensor, dtype in self._narrowed(site, floats(result)):
                tensor.copy_(_clipped(tensor, dtype))
        return result

    def _scout(self, site: Site, operands: list[Tensor], run: Callable[[], Any]) -> Any:
        entry, inherited = site._replace(on_entry=True), set()
        for tensor, dtype in self._narrowed(entry, operands):
            storage = tensor.untyped_storage()
            if storage not in self._made and (kind := _loss(tensor, dtype)):
                self.suspects.setdefault(entry, kind)
            inherited.add(self._made.get(storage))
        result = run()
        if not all(map(_finite, floats(result)[:1])):
            self.nonfinite.add(site)
        for tensor, dtype in self._narrowed(site, floats(result)):
            kind = self._made[tensor.untyped_storage()] = _loss(tensor, dtype)
            # Even a few lost entries matter where they are divided by, or their log is taken.
            if (kind := kind or "underflow" * bool(_tiny(tensor, dtype).any())) not in inherited:
                if kind:
                    self.suspects.setdefault(site, kind)
            elif kind == "overflow" and tensor.max() > torch.finfo(dtype).max > max(
                float(t.max()) for t in operands if t.numel()
            ):
                self.suspects.setdefault(site, kind)  # What it inherited was only a mask.
        return result

    def _narrowed(self, site: Site, tensors: list[Tensor]) -> list[tuple[Tensor, torch.dtype]]:
        pairs = zip(tensors, self._dtypes.get(site, ()), strict=False)
        return [(t, dtype) for t, dtype in pairs if dtype.itemsize < t.itemsize and t.numel()]


def _finite(tensor: Tensor) -> bool:
    return bool(tensor.isfinite().all())


def _tiny(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return (tensor.abs() < torch.finfo(dtype).smallest_normal) & (tensor != 0)


def _clipped(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    info, size = torch.finfo(dtype), tensor.abs()
    outside = (size < info.smallest_normal) | (size > info.max)
    # Such a mask comes from `finfo`, and is the narrow type's own most negative number there.
    masks = tensor == torch.finfo(torch.float32).min
    return torch.where(outside, tensor.to(dtype).to(tensor.dtype), tensor).masked_fill(
        masks, info.min
    )


def _loss(tensor: Tensor, dtype: torch.dtype) -> str:
    """What the dtype's range does to the tensor as a whole, if anything."""
    info, size = torch.finfo(dtype), tensor.abs().nan_to_num(0.0, 0.0)
    if (peak := float(size.max())) > info.max:
        return "overflow"
    if peak == 0 or peak > info.smallest_normal / info.eps:
        return ""
    lost = (_clipped(size, dtype) - size).double().div(peak).norm()
    return "underflow" if lost > _ROUNDINGS * info.eps * size.double().div(peak).norm() else ""
