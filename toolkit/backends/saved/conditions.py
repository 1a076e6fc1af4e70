"""What a graph assumes about its inputs' sizes, as JSON that can be checked without torch.

A condition is a number, `["size", input, axis]`, or an operation's name and then its operands.
"""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

_SIZE = "size"
# The names are those of SymPy's and torch's classes. Saved bundles use them, so never remove one.
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "And": lambda *parts: all(parts),
    "Or": lambda *parts: any(parts),
    "Not": operator.not_,
    "Max": max,
    "Min": min,
    "Abs": abs,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    "ToFloat": float,
    "TruncToInt": math.trunc,
    "RoundToInt": round,
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), math.pow),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    **dict.fromkeys(("floor", "FloorToInt"), math.floor),
    **dict.fromkeys(("ceiling", "CeilToInt"), math.ceil),
}


def size(place: int, axis: int) -> list[Any]:
    return [_SIZE, place, axis]


def equal(left: Any, right: Any) -> list[Any]:
    return ["Equality", left, right]


def at_least(left: Any, right: Any) -> list[Any]:
    return ["GreaterThan", left, right]


def encode(expression: Any, sizes: Mapping[Any, Any]) -> Any:
    """Convert a SymPy expression, given the size that each symbol stands for.

    It raises `KeyError` for one that `hold` could not check.
    """
    if expression.is_Symbol:
        return sizes[expression]
    if expression.is_Number:
        return int(expression) if expression.is_Integer else float(expression)
    if expression.is_Boolean and not expression.args:
        return bool(expression)
    if (name := type(expression).__name__) not in _OPERATIONS:
        raise KeyError(name)
    return [name, *(encode(operand, sizes) for operand in expression.args)]


def hold(conditions: Iterable[Any], shapes: Sequence[Sequence[int]]) -> bool:
    def value(term: Any) -> Any:
        if not isinstance(term, list):
            return term
        name, *operands = term
        if name == _SIZE:
            return shapes[operands[0]][operands[1]]
        return _OPERATIONS[name](*map(value, operands))

    try:
        return all(map(value, conditions))
    except (ArithmeticError, ValueError):
        return False
