"""The recipe of a repaired model, which has casts around the `forward` of some of its modules.

The model keeps its class and its `state_dict` keys. The casts are ordinary ops, so compilers and
exporters see them. `toolkit.diagnose.mixing` decides where they go.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, Literal

import torch
from torch import Tensor, nn

from toolkit.base.precisions import Precision
from toolkit.model import trees
from toolkit.model.state import Opaque
from toolkit.precision.cast import dtype_of

Target = Literal["low", "wide", "caller"] | torch.dtype | None
"""What to cast to. `caller` is the dtype of the call's first float, and None leaves it alone."""

Port = str | int
"""An argument's name or place, or a result's place in its tuple."""

_16_BITS = (torch.float16, torch.bfloat16)


class Originals(Opaque):
    """Which weights are kept in float32, and what the others were before their cast.

    A sweep's reference and baseline need that. Slots rather than tensors are remembered, since
    `.to()` replaces buffers.
    """

    def __init__(self, slots: Iterable[tuple[dict[Any, Any], Any, Tensor | None]] = ()) -> None:
        self.slots = list(slots)
        """A container, a key, and the original, or None for a weight that is kept."""

    def kept(self) -> set[int]:
        return {id(held.get(key)) for held, key, original in self.slots if original is None}

    def unrounded(self) -> dict[int, Tensor]:
        """Map the `id` of each cast weight to its original, unless the weight has changed since."""
        found = {}
        for held, key, original in self.slots:
            weight = held.get(key)
            if original is not None and weight is not None and weight.shape == original.shape:
                original = original.to(weight.device)
                if torch.equal(original.to(weight.dtype), weight):
                    found[id(weight)] = original
        return found


class Scheme:
    """The precision and the kept modules, which all of one model's boundaries share."""

    def __init__(
        self, precision: Precision, kept: Iterable[str], device_type: str, wide: torch.dtype
    ) -> None:
        self.kept, self.device_type, self.wide = frozenset(kept), device_type, wide
        self.originals = Originals()
        self.use(precision)

    def use(self, precision: Precision | None) -> None:
        """Run what is not kept in this precision. With None there are no casts at all."""
        self.active, self.precision_name = precision is not None, precision and precision.name
        self.low = self.autocast = None
        if precision:
            self.low = dtype_of(precision.storage)
            self.autocast = dtype_of(precision.compute) if precision.autocast else None
            if self.autocast and self.low == self.wide:
                self.low = None  # Autocast narrows what it wants to by itself.

    def region(self, wide: bool, device_type: str) -> Any:
        if self.autocast is None:
            return contextlib.nullcontext()
        return torch.autocast(device_type, self.autocast, enabled=not wide)


@dataclass(frozen=True)
class Casts:
    """The casts on one side of a call."""

    usual: Target
    targets: dict[Port, Target] = field(default_factory=dict)
    masks: tuple[Port, ...] = ()
    """The ports that hold their dtype's lowest number, which must not become minus infinity."""
    objects: tuple[Port, ...] = ()
    """The ports whose tensors are in an object's attributes."""


@dataclass(eq=False, repr=False)
class Boundary:
    """A module's `forward`, with casts on the way in and out."""

    module: nn.Module
    scheme: Scheme
    wide: bool
    switches: bool
    """Whether its caller may compute in the other precision."""
    entering: Casts
    leaving: Casts
    names: tuple[str, ...]
    """The positional parameters, so that an argument has one port however it is passed."""
    written: tuple[Port, ...]
    """The arguments that it changes in place."""
    inner: Callable[..., Any] | None
    """The instance's own `forward`, if it had one."""
    is_root: bool = False
    wraps_function: bool = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self.scheme.active:
            return self._forward(*args, **kwargs)
        given: dict[Any, Any] = {
            self.names[i] if i < len(self.names) else i: v for i, v in enumerate(args)
        }
        ports, given = list(given), {**given, **kwargs}
        first = _first_float(given)
        caller = first.dtype if first is not None and first.dtype in _16_BITS else self.scheme.wide
        device_type = self.scheme.device_type if first is None else first.device.type
        with (
            self.scheme.region(self.wide, device_type)
            if self.switches
            else contextlib.nullcontext()
        ):
            own = self._entered(given, caller)
            result = self._forward(*[own[p] for p in ports], **{p: own[p] for p in kwargs})
        for port in self.written:
            if isinstance(given.get(port), Tensor) and own[port] is not given[port]:
                given[port].copy_(own[port])
        if type(result) is tuple:
            return tuple([self._cast(self.leaving, i, v, caller) for i, v in enumerate(result)])
        return self._cast(self.leaving, 0, result, caller)

    def _entered(self, given: dict[Any, Any], caller: torch.dtype) -> dict[Any, Any]:
        """A tensor that is passed twice stays one tensor: attention asks if `query is key`."""
        own: dict[Any, Any] = {}
        for port, value in given.items():
            cast = self._cast(self.entering, port, value, caller)
            for other in own:
                if isinstance(value, Tensor) and given[other] is value:
                    cast = own[other] if own[other].dtype == cast.dtype else cast
            own[port] = cast
        return own

    def _forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.inner is not None:
            return self.inner(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def _cast(self, casts: Casts, port: Port, value: Any, caller: torch.dtype) -> Any:
        scheme, target = self.scheme, casts.targets.get(port, casts.usual)
        named: dict[str, Any] = {"low": scheme.low, "wide": scheme.wide, "caller": caller}
        dtype = named[target] if isinstance(target, str) else target
        if dtype is None:
            return value

        def convert(tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point() or tensor.dtype == dtype:
                return tensor
            if self.is_root and casts is self.leaving and tensor.dtype not in _16_BITS:
                return tensor  # A result may need all of float32's range.
            if port in casts.masks:
                tensor = tensor.clamp_min(max(torch.finfo(t).min for t in (dtype, tensor.dtype)))
            return tensor.to(dtype)

        apply = trees.map_tensors if port in casts.objects else trees.replace_tensors
        return apply(convert, value)

    @property
    def __signature__(self) -> inspect.Signature:
        module: Any = self.module
        plain = self.inner or type(module).forward.__get__(module)
        return inspect.signature(module.function if self.wraps_function else plain)

    @property
    def __code__(self) -> CodeType:
        """`torch.export` reads this of a module's `forward`."""
        return type(self.module).forward.__code__


def boundary_of(target: Any) -> Boundary | None:
    """Find the boundary of a module or of its `forward`, under any decorator."""
    forward = vars(target).get("forward") if isinstance(target, nn.Module) else target
    forward = getattr(forward, "__wrapped__", forward)
    return forward if isinstance(forward, Boundary) else None


def casts_its_inputs(target: Any) -> bool:
    """Whether this is a whole mixed-precision model, whose kept modules may need them unrounded."""
    return (boundary := boundary_of(target)) is not None and boundary.is_root


def _first_float(value: Any) -> Tensor | None:
    """The first floating-point tensor, or failing that any tensor, for its device."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    trees.replace_tensors(note, value)
    found = [tensor for tensor in found if tensor.is_floating_point()] + found
    return found[0] if found else None
