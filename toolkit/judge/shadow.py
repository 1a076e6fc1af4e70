"""A tensor that reports the dtype which the model would really have, and holds wider values.

The model, autocast and autograd all see the reported dtype, so they take the path that they would
really take. `Float64` sits below them and computes on the values.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from toolkit.judge.calls import Call, is_inexact, like, map_nested
from toolkit.judge.result_dtypes import result_dtypes
from toolkit.model.control_flow import plain_control_flow, run_higher_order
from toolkit.model.tracing import TorchDispatchMode

aten = torch.ops.aten

Observer = Callable[[Call, list[Any], Any], None]
"""Gets each op with its widened arguments and its result, and may change the result in place."""

outside_modes = torch._C._DisableTorchDispatch
"""A context in which ops on plain tensors skip every dispatch mode."""

# These read a few rows of their first operand, so only the result needs widening.
_GATHERS = frozenset({"embedding", "index", "index_select", "gather"})
# A view of these kinds is only a flag on the tensor, which nothing below a dispatch mode reads.
_LAZY_VIEWS = {
    aten._conj.default: aten.conj_physical.default,
    aten._neg_view.default: aten.neg.default,
}


class Memory:
    """What the views of one shadow tensor share."""

    __slots__ = ("borrowed", "moved")

    def __init__(self, borrowed: bool = False) -> None:
        self.borrowed = borrowed
        """The values are the user's own weights. Each op widens them, and a write copies them."""
        self.moved: Tensor | None = None
        """The flat tensor that replaced the values, if one did."""


class Shadow(Tensor):
    _stored_values: Tensor
    memory: Memory
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, values: Tensor, dtype: torch.dtype, memory: Memory | None = None) -> "Shadow":
        shadow: Shadow = Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), None, dtype,
            device=values.device,
        )  # fmt: skip
        shadow._stored_values, shadow.memory = values, memory or Memory()
        return shadow

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _modes[-1].dispatch(op, args, kwargs or {})

    @property
    def held(self) -> Tensor:
        """The values. They are narrower than the arithmetic's while they are borrowed."""
        values, moved = self._stored_values, self.memory.moved
        if moved is None:
            return values
        with outside_modes():
            return moved.as_strided(values.shape, values.stride(), values.storage_offset())

    def move(self, convert: Callable[[Tensor], Tensor]) -> None:
        """Replace the values of this tensor and all its views with a converted copy."""
        held = self.held
        with outside_modes():
            flat = held.as_strided([held.untyped_storage().nbytes() // held.itemsize], [1], 0)
            self.memory.moved, self.memory.borrowed = convert(flat), False

    def bits(self) -> Tensor:
        """Round the values to the reported dtype for good, for code that reads or writes bits."""
        if self.held.dtype != self.dtype or self.memory.borrowed:
            self.move(lambda flat: flat.to(self.dtype, copy=True))
        return self.held

    @property
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, other: Tensor) -> None:
        other = other if isinstance(other, Shadow) else Shadow(other.detach(), other.dtype)
        Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        self._stored_values, self.memory = other._stored_values, other.memory

    def data_ptr(self) -> int:
        return self.bits().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.bits().untyped_storage()

    def __reduce_ex__(self, protocol: Any) -> Any:
        with outside_modes():
            return self.held.to(self.dtype).__reduce_ex__(protocol)

    def numpy(self, *, force: bool = False) -> Any:
        with outside_modes():
            return self.bits().numpy(force=force)

    def tolist(self) -> Any:
        with outside_modes():
            return self.held.tolist()

    def __dlpack__(self, **options: Any) -> Any:
        with outside_modes():
            return self.bits().__dlpack__(**options)

    def __float__(self) -> float:
        """`torch.tensor([a, b])` reads its items with dispatch to Python turned off."""
        with outside_modes():
            return float(self.held)

    def __deepcopy__(self, memo: Any) -> Tensor:
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        return torch.nn.Parameter(twin, self.requires_grad) if "_is_param" in vars(self) else twin

    def __repr__(self) -> str:  # type: ignore[override]
        with outside_modes():
            return f"Shadow({self.held}, {self.dtype})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.dim() == 0 else repr(self)


def unwrapped(tensor: Tensor) -> Tensor:
    return tensor.held if isinstance(tensor, Shadow) else tensor


def is_borrowed(tensor: Tensor) -> bool:
    return isinstance(tensor, Shadow) and tensor.memory.borrowed


def widened(dtype: torch.dtype) -> torch.dtype:
    return like(torch.float64, dtype) if is_inexact(dtype) else dtype


class Float64(TorchDispatchMode):
    """Computes each op on wide values. Only a cast to a type narrower than float32 rounds."""

    supports_higher_order_operators = True

    def __init__(self, least: torch.dtype = torch.float64) -> None:
        super().__init__()
        self.least = least
        """The narrowest dtype in which values are held."""
        self.observers: list[Observer] = []
        self._libraries = _libraries_in_use()

    @contextlib.contextmanager
    def active(self, device: torch.device) -> Iterator[None]:
        """Run under this mode. The model is steered away from kernels that have no float64."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(plain_control_flow())
            stack.callback(_use_libraries, *self._libraries)
            _use_libraries(False, False)
            if device.type != "cpu":
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            # Attention that is written out in torch would widen itself, and other kernels do not.
            allow = torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp
            stack.callback(allow, torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed())
            allow(True)
            _modes.append(self)
            stack.callback(_modes.pop)
            with self:
                yield

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(op, torch._ops.HigherOrderOperator):
            return run_higher_order(op, args, kwargs or {})
        return self.dispatch(op, args, kwargs or {})

    def wide(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype in which values of a reported dtype are held."""
        exact = dtype in (torch.float64, torch.complex128)
        return dtype if exact or not is_inexact(dtype) else like(self.least, dtype)

    def wrap(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        """Sparse, nested and meta tensors cannot be wrapped, so those really get the dtype."""
        dense = values.layout == torch.strided and not values.is_nested
        if not is_inexact(dtype) or not dense or values.is_meta:
            return values.to(dtype)
        return Shadow(values.to(self.wide(dtype)), dtype)

    def read(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, Shadow):
            return tensor.to(self.wide(tensor.dtype)) if is_inexact(tensor.dtype) else tensor
        if tensor.memory.borrowed:
            return self._stored(tensor.held, tensor.dtype)
        return tensor.held.to(self.wide(tensor.dtype))

    def dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op is aten._efficientzerotensor.default:  # Its result has no memory to compute on.
            op = aten.zeros.default
        call = Call(_LAZY_VIEWS.get(op, op), args, kwargs)
        if call.facts.is_view:
            return self._view(call)
        if call.facts.reshapes and isinstance(args[0], Shadow):
            return self._reshape(call)
        if call.name in _GATHERS and is_borrowed(table := args[0]):
            rows = call.invoke([table.held, *call.given[1:]])
            return self.wrap(self._stored(rows, table.dtype), table.dtype)
        libraries = _libraries_in_use()
        _use_libraries(*self._libraries)
        try:
            return self._compute(call)
        finally:
            _use_libraries(*libraries)

    def _compute(self, call: Call) -> Any:
        targets = call.targets(call.given)
        for target in targets:
            if isinstance(target, Shadow) and target.memory.borrowed:
                target.move(functools.partial(self._private, dtype=target.dtype))
        values = [self._argument(value) for value in call.given]
        call.dtypes = result_dtypes(call, values)
        result = self._execute(call, values)
        if call.is_cast:
            self._round(result, call.dtypes[0])
        for observer in self.observers:
            observer(call, values, result)
        written = dict(zip(map(id, call.targets(values)), targets, strict=True))
        for target, value in zip(targets, call.targets(values), strict=True):
            _write_back(target, value)
        dtypes = call.each_dtype()

        def wrap(tensor: Tensor) -> Tensor:
            dtype = like(next(dtypes), tensor.dtype) if is_inexact(tensor.dtype) else None
            if id(tensor) in written:
                return written[id(tensor)]
            return tensor if dtype is None else self.wrap(tensor, dtype)

        return map_nested(wrap, result)

    def _execute(self, call: Call, values: list[Any]) -> Any:
        """Run the op on these values. One without a wide kernel runs in the real dtypes."""
        if not self._needs_real_bits(call):
            try:
                with _default_dtype(self.least) if call.uses_default else contextlib.nullcontext():
                    return call.invoke(values)
            except Exception as error:
                if not call.may_lack_kernel(error):
                    raise
        real = call.narrowed(values)
        result = call.invoke(real)
        written = {}
        for narrow, wide in zip(call.targets(real), call.targets(values), strict=True):
            written[id(narrow)] = wide.resize_as_(narrow).copy_(narrow)
        return map_nested(lambda t: written[id(t)] if id(t) in written else self.read(t), result)

    def _needs_real_bits(self, call: Call) -> bool:
        return call.facts.needs_real_bits

    def _round(self, values: Tensor, dtype: torch.dtype) -> None:
        """Round, in place, the result of a cast to `dtype`."""
        if dtype.itemsize < 4:
            values.copy_(values.to(dtype))

    def _stored(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the wide values of a borrowed weight that reports `dtype`."""
        return weight.to(self.wide(dtype))

    def _private(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        stored = self._stored(weight, dtype)
        return stored.clone() if stored is weight else stored

    def _argument(self, value: Any) -> Any:
        return self.wide(value) if isinstance(value, torch.dtype) else map_nested(self.read, value)

    def _view(self, call: Call) -> Any:
        base = call.given[0]
        if call.op is aten.lift_fresh.default:  # `torch.tensor` made a constant.
            if isinstance(base, Shadow):
                return base
            # Memory that cannot be resized is a NumPy array's, which must see every write.
            shared = is_inexact(base.dtype) and not base.untyped_storage().resizable()
            return Shadow(base, base.dtype) if shared else self.wrap(base, base.dtype)
        others = [map_nested(unwrapped, value) for value in call.given[1:]]
        if not isinstance(base, Shadow):
            return call.invoke([base, *others])
        if call.op is aten.view.dtype and others[0] != base.dtype:
            return call.invoke([base.bits(), *others])
        views = (
            aten.alias(base.held)
            if call.op is aten.view.dtype
            else call.invoke([base.held, *others])
        )

        def wrap(view: Tensor) -> Tensor:
            if view.is_nested or view.layout != torch.strided:
                return view.to(base.dtype)
            if view.is_complex() == base.is_complex():
                return Shadow(view, base.dtype, base.memory)
            return Shadow(view, like(base.dtype, view.dtype), Memory(base.memory.borrowed))

        return map_nested(wrap, views)

    def _reshape(self, call: Call) -> Tensor:
        """Run an op that changes a tensor's shape or storage in place, such as `unsqueeze_`."""
        shadow, *others = call.given
        values = aten.alias(shadow.held)
        if call.name == "set" and others and isinstance(others[0], Tensor):
            source = others[0] if isinstance(others[0], Shadow) else Shadow(others[0], shadow.dtype)
            values, shadow.memory = aten.alias(source.held), source.memory
        elif call.name == "set" and others:  # A storage holds real bits.
            values, shadow.memory = values.new_empty(0, dtype=shadow.dtype), Memory()
        call.invoke([values, *(map_nested(unwrapped, value) for value in others)])
        _adopt_shape(shadow, values)
        return shadow


class Observed(TorchDispatchMode):
    """Shows an observer the ops of a real run."""

    supports_higher_order_operators = True

    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._observer = observer

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(op, torch._ops.HigherOrderOperator):
            return run_higher_order(op, args, kwargs or {})
        call = Call(op, args, kwargs or {})
        self._observer(call, call.given, result := call.invoke(call.given))
        return result


def _write_back(target: Tensor, values: Tensor) -> None:
    """Deliver a write that went to a wider copy, or that resized an `out` argument."""
    held = unwrapped(target)
    if values.dtype != held.dtype:
        (held if held.shape == values.shape else held.resize_as_(values)).copy_(values)
        values = held
    if isinstance(target, Shadow) and target.shape != values.shape:
        _adopt_shape(target, values)


def _adopt_shape(shadow: Shadow, values: Tensor) -> None:
    shadow._stored_values = values
    twin = Shadow(values, shadow.dtype)
    # The wrapper has no memory, so only the meta kernel can change its shape.
    with outside_modes(), torch._C._PreserveDispatchKeyGuard():
        torch._C._set_meta_in_tls_dispatch_include(True)
        aten.set_.source_Storage_storage_offset(
            shadow,
            Tensor.untyped_storage(twin),
            values.storage_offset(),
            values.shape,
            values.stride(),
        )


def _libraries_in_use() -> tuple[bool, bool]:
    return torch._C._get_mkldnn_enabled(), torch._C._get_cudnn_enabled()


def _use_libraries(mkldnn: bool, cudnn: bool) -> None:
    torch._C._set_mkldnn_enabled(mkldnn)
    torch._C._set_cudnn_enabled(cudnn)


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """An op without a floating-point operand, such as `arange(8) / 3`, computes in this dtype."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.promote_types(dtype, before))
    try:
        yield
    finally:
        torch.set_default_dtype(before)


_modes = [Float64()]
"""The last one computes the ops on shadow tensors that reach no dispatch mode."""
