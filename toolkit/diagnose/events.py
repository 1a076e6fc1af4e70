"""Finds the ops at which a harmful overflow, underflow or NaN starts.

Healthy models leave float16's range all the time, in masks and in the tails of a softmax. So an op
counts only if losing its out-of-range values, and nothing else, harms the output of a wide run.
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
from toolkit.diagnose.boundaries import CallHooks
from toolkit.diagnose.mixing import Mixer
from toolkit.diagnose.module_usage import floats
from toolkit.diagnose.output_error import ReferenceOutputs
from toolkit.judge.prepared import PreparedModel
from toolkit.model import trees
from toolkit.model.sources import Source, calling_line
from toolkit.model.tracing import TorchDispatchMode, op_name, written_arguments

_MOST_EVENTS = 4
# An underflow that costs less than this many roundings only affects a tensor's smallest values.
_ROUNDINGS = 4


class Site(NamedTuple):
    """Identifies an op across runs of a model."""

    module: str
    op: str
    source: Source
    on_entry: bool = False
    """True for the cast of the op's input or weight, and False for its result."""


@dataclass(frozen=True)
class Event:
    kind: str
    """One of overflow, underflow and nan."""
    site: Site

    @property
    def op(self) -> str:
        return f"cast for {self.site.op}" if self.site.on_entry else self.site.op


def find_events(
    mixer: Mixer,
    input_set: InputSet,
    expected: ReferenceOutputs,
    harm: float,
    report: Callable[[], None],
) -> list[Event]:
    """List the events in order, at most one per module. An error above `harm` is harmful."""
    real = PreparedModel(mixer.frozen, mixer.precision, mixer.device)
    recorder = NonfiniteRecorder(CallHooks(real.model))
    args, kwargs = real.arguments(input_set)
    is_nonfinite = _run(real, recorder, args, kwargs, expected) == torch.inf

    def wide_run(clipped: Collection[Site] | None) -> tuple["_Clipper", float]:
        report()
        prepared = mixer.all_wide()
        clipper = _Clipper(CallHooks(prepared.model), recorder.dtypes, clipped)
        try:
            return clipper, expected.error(prepared.run(input_set, clipper))
        except Exception:  # The model checks for NaN, or indexes by one.
            return clipper, torch.inf

    unclipped, _ = wide_run(None)
    suspects, events = list(unclipped.suspects), list[Event]()
    while suspects and len(events) < _MOST_EVENTS and wide_run(suspects)[1] > harm:
        ends = range(1, len(suspects))
        first = suspects[bisect.bisect(ends, False, key=lambda n: wide_run(suspects[:n])[1] > harm)]
        events.append(Event(unclipped.suspects[first], first))
        suspects = [site for site in suspects if site.module != first.module]
    if is_nonfinite and not events:
        # Rounding caused the NaN, as in the root of a variance that came out negative.
        origins = [e for e in recorder.origins if e.site not in unclipped.nonfinite]
        events = [e for e in origins if e.site not in unclipped.suspects][:1] or origins[:1]
    return events


def _run(
    real: PreparedModel, mode: Any, args: Any, kwargs: Any, expected: ReferenceOutputs
) -> float:
    with plainly(), torch.no_grad(), real.arithmetic(), mode:
        result = real.module(*args, **kwargs)
    return expected.error(trees.named_tensors(result, "output"))


class NonfiniteRecorder(TorchDispatchMode):
    """Records each op's dtypes in the real run, and the ops that first produce NaN or Inf."""

    def __init__(self, calls: CallHooks) -> None:
        super().__init__()
        self._calls = calls
        self.dtypes: dict[Site, list[torch.dtype]] = {}
        self.origins: list[Event] = []

    def site(self, op: Any) -> Site:
        return Site(self._calls.current, op_name(op), calling_line())

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.is_view or "empty" in op_name(op):
            return op(*args, **(kwargs or {}))
        operands = floats((args, kwargs))
        before = [t.clone() if i < written_arguments(op) else t for i, t in enumerate(operands)]
        result = op(*args, **(kwargs or {}))
        site, results = self.site(op), floats(result)
        self.dtypes[site] = [tensor.dtype for tensor in results]
        self.dtypes[site._replace(on_entry=True)] = [tensor.dtype for tensor in operands]
        if results and before and not _finite(results[0]):
            if results[0].isnan().any() and not any(t.isnan().any() for t in before):
                self.origins.append(Event("nan", site))
            elif all(map(_finite, before)):
                self.origins.append(Event("overflow", site))
        return result


class _Clipper(TorchDispatchMode):
    """Gives the chosen sites of a wide run the real run's range, but not its rounding.

    With `chosen=None` it only lists the suspects, the sites where that would change a value.
    """

    def __init__(
        self,
        calls: CallHooks,
        dtypes: dict[Site, list[torch.dtype]],
        chosen: Collection[Site] | None,
    ) -> None:
        super().__init__()
        self._calls, self._dtypes = calls, dtypes
        self._chosen = None if chosen is None else set(chosen)
        self.suspects: dict[Site, str] = {}
        self.nonfinite: set[Site] = set()
        self._losses = WeakIdKeyDictionary()  # Maps each narrow result's storage to its range loss.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view or "empty" in op_name(op):
            return op(*args, **kwargs)
        site = Site(self._calls.current, op_name(op), calling_line())
        entry, operands = site._replace(on_entry=True), floats((args, kwargs))
        if self._chosen is None:
            return self._find_suspects(site, operands, lambda: op(*args, **kwargs))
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

    def _find_suspects(self, site: Site, operands: list[Tensor], run: Callable[[], Any]) -> Any:
        entry, inherited = site._replace(on_entry=True), set()
        for tensor, dtype in self._narrowed(entry, operands):
            storage = tensor.untyped_storage()
            if storage not in self._losses and (kind := _range_loss(tensor, dtype)):
                self.suspects.setdefault(entry, kind)
            inherited.add(self._losses.get(storage))
        result = run()
        if not all(map(_finite, floats(result)[:1])):
            self.nonfinite.add(site)
        for tensor, dtype in self._narrowed(site, floats(result)):
            kind = self._losses[tensor.untyped_storage()] = _range_loss(tensor, dtype)
            # Even a few lost entries matter where they are divided by, or their log is taken.
            if (kind := kind or "underflow" * bool(_tiny(tensor, dtype).any())) not in inherited:
                if kind:
                    self.suspects.setdefault(site, kind)
            elif kind == "overflow" and tensor.max() > torch.finfo(dtype).max > max(
                float(t.max()) for t in operands if t.numel()
            ):
                self.suspects.setdefault(site, kind)  # Its operands overflowed only in a mask.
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


def _range_loss(tensor: Tensor, dtype: torch.dtype) -> str:
    """Return overflow or underflow if the dtype's range harms the whole tensor, or else nothing."""
    info, size = torch.finfo(dtype), tensor.abs().nan_to_num(0.0, 0.0)
    if (peak := float(size.max())) > info.max:
        return "overflow"
    if peak == 0 or peak > info.smallest_normal / info.eps:
        return ""
    lost = (_clipped(size, dtype) - size).double().div(peak).norm()
    return "underflow" if lost > _ROUNDINGS * info.eps * size.double().div(peak).norm() else ""
