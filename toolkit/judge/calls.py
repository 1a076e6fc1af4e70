"""One op with its arguments, as a dispatch mode sees it."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from toolkit.model.tracing import computes, op_name

# A seeded generator draws other numbers in another dtype.
_REAL_BITS = re.compile(
    r"quantize|_fq_helper|nextafter|_scaled_mm|_int[48]pack_mm|^(randn?(_like)?|uniform|normal)$"
)
_COMPARES = re.compile(r"equal|allclose|isin|_?unique.*")
_PRODUCTS = re.compile(r"mm$|mv$|^v?dot$|convolution|attention|rnn|transformer")
_ABOUT_DTYPES = re.compile(r"double|float|half|type", re.IGNORECASE)
_ABOUT_MEMORY = re.compile(r"memory|alloc", re.IGNORECASE)


@dataclass(frozen=True)
class OpFacts:
    name: str
    arguments: tuple[str, ...]
    written: frozenset[str]
    """The arguments that it changes in place."""
    is_view: bool
    reshapes: bool
    """It changes a tensor's shape or storage in place."""
    computes: bool
    pointwise: bool
    is_product: bool
    """It is a matmul or a convolution, or has one inside."""
    needs_real_bits: bool
    is_custom: bool


@functools.cache
def facts_of(op: Any) -> OpFacts:
    name, schema = op_name(op), op._schema.arguments
    # Batch norm's schema does not declare that it writes its running statistics.
    hidden = ("running_mean", "running_var") if "backward" not in name else ()
    written = (
        a.name for a in schema if a.name in hidden or (a.alias_info and a.alias_info.is_write)
    )
    return OpFacts(
        name=name,
        arguments=tuple(argument.name for argument in schema),
        written=frozenset(written),
        is_view=op.is_view,
        reshapes=torch.Tag.inplace_view in op.tags,
        computes=computes(op) and not _COMPARES.fullmatch(name),
        pointwise=torch.Tag.pointwise in op.tags or name.startswith("_foreach"),
        is_product=bool(_PRODUCTS.search(name)),
        needs_real_bits=bool(_REAL_BITS.search(name)),
        is_custom=op.namespace not in ("aten", "prims"),
    )


class Call:
    """`given` holds all arguments in one list, and the methods take lists in the same order."""

    def __init__(self, op: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.op, self.facts = op, facts_of(op)
        self.name = self.facts.name
        self.given: list[Any] = [*args, *kwargs.values()]
        self.names = (*self.facts.arguments[: len(args)], *kwargs)
        self._positional = len(args)
        self.dtypes: tuple[torch.dtype, ...] = ()
        """The real dtypes of its floating-point results. The last stands for any further ones."""

    def invoke(self, values: list[Any]) -> Any:
        count = self._positional
        if count == len(values):
            return self.op(*values)
        keywords = dict(zip(self.names[count:], values[count:], strict=True))
        return self.op(*values[:count], **keywords)

    def get(self, name: str, default: Any = None) -> Any:
        return self.given[self.names.index(name)] if name in self.names else default

    def each_dtype(self) -> Iterator[torch.dtype]:
        return itertools.chain(self.dtypes, itertools.repeat(self.dtypes[-1]))

    @functools.cached_property
    def floats(self) -> list[Tensor]:
        """The floating-point and complex operands."""
        return [tensor for tensor in tensors_in(self.given) if is_inexact(tensor.dtype)]

    @functools.cached_property
    def written(self) -> list[int]:
        """The places of the arguments that it changes in place."""
        if not self.facts.written:
            return []
        names = self.facts.written
        if "running_mean" in names and not self.get("training", "no_training" not in self.name):
            names -= {"running_mean", "running_var"}
        return [place for place, name in enumerate(self.names) if name in names]

    def targets(self, values: list[Any]) -> list[Tensor]:
        return tensors_in([values[place] for place in self.written])

    @property
    def source(self) -> int | None:
        """The place of the tensor that it copies, if it is a copy."""
        return {"_to_copy": 0, "copy": 1}.get(self.name)

    @property
    def is_cast(self) -> bool:
        """Whether it converts a dense tensor to another real floating-point dtype."""
        if self.source is None or not isinstance(source := self.given[self.source], Tensor):
            return False
        target = self.given[0].dtype if self.source else self.get("dtype") or source.dtype
        dense = source.layout == torch.strided and not source.is_nested
        return dense and target.is_floating_point and target != source.dtype

    @property
    def selects(self) -> bool:
        """Whether it reduces to an extreme. The gradient finds that by equality, so it is exact."""
        extreme = self.get("reduce") in ("amax", "amin", "max", "min")
        return extreme or (self.name == "linalg_vector_norm" and math.isinf(self.get("ord", 2)))

    @property
    def uses_default(self) -> bool:
        return not self.floats

    def narrowed(self, values: list[Any], copy: bool = False) -> list[Any]:
        """Return the values in the dtypes that the op would really get."""

        def narrow(value: Any, given: Any) -> Any:
            if isinstance(value, Tensor):
                return value.to(given.dtype, copy=copy)
            if isinstance(value, list | tuple):
                return [narrow(*pair) for pair in zip(value, given, strict=True)]
            return given

        return narrow(values, self.given)

    def may_lack_kernel(self, error: Exception) -> bool:
        """Whether wide dtypes may have caused the error."""
        if _ABOUT_MEMORY.search(str(error)) or isinstance(error, MemoryError):
            return False
        return self.facts.is_custom or bool(_ABOUT_DTYPES.search(str(error)))


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def like(dtype: torch.dtype, kind: torch.dtype) -> torch.dtype:
    """Return the dtype of the same precision that is complex if `kind` is."""
    if dtype.is_complex == kind.is_complex:
        return dtype
    return dtype.to_complex() if kind.is_complex else dtype.to_real()


def tensors_in(value: Any) -> list[Tensor]:
    """Ops take and return only tensors and sequences, so this is faster than `trees.flatten`."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def map_nested(change: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, list | tuple):
        items = [map_nested(change, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value
