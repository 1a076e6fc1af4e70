"""What a function's code does and reads, described alike on every version of Python.

This file imports only the standard library, so any Python can run it.
"""

import __future__

import ast
import dis
import functools
import hashlib
import itertools
import linecache
import warnings
from collections import defaultdict
from collections.abc import Iterator
from inspect import CO_VARARGS, CO_VARKEYWORDS
from types import CodeType
from typing import Any

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

# Only some versions keep the text of `python -c` and of the REPL, so none of them may use it.
_TEXT_NOT_ALWAYS_KEPT = ("<string>", "<stdin>", "<python-input")
_FIELDS_WITHOUT_EFFECT = {"annotation", "returns", "type_comment", "kind", "ctx"}

# Instructions that only serve one version's interpreter, and other versions' names for the rest.
_BOOKKEEPING = frozenset(
    """
    COPY_FREE_VARS EXTENDED_ARG MAKE_CELL NOP NOT_TAKEN PRECALL PUSH_NULL RESUME TO_BOOL
    """.split()  # noqa: SIM905
)
_RETURN = "RETURN_VALUE", None
_SYNONYMS = {
    "LOAD_METHOD": "LOAD_ATTR",
    "LOAD_SMALL_INT": "LOAD_CONST",
    "LOAD_FAST_CHECK": "LOAD_FAST",
    "LOAD_CLOSURE": "LOAD_FAST",
}


def code_digest(code: CodeType) -> str:
    """A hash of the code that ignores its file, lines, comments, docstrings and annotations.

    It is taken from the syntax tree. Without source it is taken from the instructions. Versions of
    Python agree on those for calls and arithmetic, but not for loops, `with` or every branch.
    """
    return _digest(code, code.co_filename)


@functools.lru_cache(maxsize=8192)
def globals_read(code: CodeType) -> tuple[str, ...]:
    """Unlike `co_names`, this leaves out attributes, which often match an unrelated global."""
    steps = (step for part in _with_inner(code) for step in dis.get_instructions(part))
    return tuple(sorted({step.argval for step in steps if step.opname == "LOAD_GLOBAL"}))


def names_used(code: CodeType) -> list[str]:
    """Every global and attribute that the code names."""
    return sorted({name for part in _with_inner(code) for name in part.co_names})


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


@functools.lru_cache(maxsize=8192)
def _digest(code: CodeType, file: str) -> str:
    """`file` is in the cache's key because code objects from different files can be equal."""
    node = _definition(code, file)
    form = _syntax([node.args, node.body]) if node else _instructions(code)
    return hashlib.sha256(ascii(form).encode()).hexdigest()


def _definition(code: CodeType, file: str) -> _Definition | None:
    """Find the source that compiles to this very code. Its file may have been edited since."""
    if file.startswith(_TEXT_NOT_ALWAYS_KEPT):
        return None
    linecache.checkcache(file)
    flags = code.co_flags & __future__.annotations.compiler_flag
    candidates = _definitions("".join(linecache.getlines(file)), flags).get(code.co_qualname, [])
    same = (node for other, node in candidates if _same_code(code, other))
    return next(same, None)


def _same_code(code: CodeType, other: CodeType) -> bool:
    # A notebook compiles each statement of a cell alone, which changes how methods are loaded.
    return code == other or _instructions(code) == _instructions(other)


@functools.lru_cache(maxsize=128)
def _definitions(text: str, flags: int) -> dict[str, list[tuple[CodeType, _Definition]]]:
    """Pair each function of a file with its syntax tree, under its qualified name."""
    nodes: dict[tuple[str, int], _Definition] = {}
    spare_lines = itertools.count(len(text) + 1)
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
            for node in ast.walk(tree):
                if isinstance(node, ast.Lambda):  # Lambdas can share a line, so each gets its own.
                    node.lineno = node.end_lineno = next(spare_lines)
                    node.col_offset = node.end_col_offset = 0
                    nodes["<lambda>", node.lineno] = node
                elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                    line = min([node.lineno, *(d.lineno for d in node.decorator_list)])
                    nodes[node.name, line] = node
            flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
            module = compile(tree, "", "exec", flags, dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError):
        return {}
    found = defaultdict(list)
    for code in _with_inner(module):
        if definition := nodes.get((code.co_name, code.co_firstlineno)):
            found[code.co_qualname].append((code, definition))
    return found


def _syntax(node: Any) -> Any:
    """Unlike `ast.dump`, this omits empty fields, which each version of Python adds to."""
    if isinstance(node, list):
        return [_syntax(item) for item in node if not _has_no_effect(item)]
    if isinstance(node, ast.JoinedStr):  # Some versions pad an f-string with empty strings.
        return "f", [_syntax(part) for part in node.values if getattr(part, "value", None) != ""]
    if not isinstance(node, ast.AST):
        return node
    fields = (item for item in ast.iter_fields(node) if item[0] not in _FIELDS_WITHOUT_EFFECT)
    filled = [(name, _syntax(value)) for name, value in fields if value not in (None, [])]
    return type(node).__name__, filled


def _has_no_effect(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _instructions(code: CodeType) -> list[Any]:
    """The parameters, instructions and exception handlers, with jumps counted in instructions."""
    steps: list[tuple[str, Any]] = []
    places, jumps = {}, []
    bytecode = dis.Bytecode(code)
    for step in bytecode:
        places[step.offset] = len(steps)
        if step.opcode in dis.hasjrel:
            jumps.append(len(steps))
        steps += _plain_steps(step, code)
    for index in jumps:
        name, target = steps[index][0], places[steps[index][1]]
        returns = name == "JUMP_FORWARD" and steps[target] == _RETURN
        steps[index] = _RETURN if returns else (name, target)  # Some versions copy the return.
    handlers = bytecode.exception_entries  # type: ignore[attr-defined]
    guarded = [[places.get(at) for at in (h.start, h.end, h.target)] for h in handlers]
    starred = code.co_flags & (CO_VARARGS | CO_VARKEYWORDS)
    count = code.co_argcount + code.co_kwonlyargcount + starred.bit_count()
    return [code.co_varnames[:count], code.co_argcount, starred, steps, guarded]


def _plain_steps(step: dis.Instruction, code: CodeType) -> list[tuple[str, Any]]:
    """Split a fused instruction, and name each part and its argument as every version would."""
    name, value = step.opname.replace("_BORROW", "").replace("_FORWARD_IF", "_IF"), step.argval
    if name in _BOOKKEEPING:
        return []
    if step.opcode in dis.hasconst:
        value = code.co_consts[step.arg or 0]
    match _SYNONYMS.get(name, name):
        case "LOAD_CONST":
            return [("LOAD_CONST", _constant(value))]
        case "RETURN_CONST":
            return [("LOAD_CONST", _constant(value)), _RETURN]
        case "LOAD_FAST_LOAD_FAST" | "STORE_FAST_LOAD_FAST" | "STORE_FAST_STORE_FAST":
            first, _, second = name.partition("_FAST_")
            return [(f"{first}_FAST", value[0]), (second, value[1])]
        case "BINARY_SLICE" | "STORE_SLICE":
            return [("BUILD_SLICE", 2), (name.replace("SLICE", "SUBSCR"), None)]
        case "BINARY_OP":
            return [(name, step.argrepr)]
        case "KW_NAMES":
            return [("LOAD_CONST", _constant(value)), ("KEYWORDS", None)]
        case "CALL_KW":
            return [("KEYWORDS", None), ("CALL", value)]
        case other:
            return [(other, value)]


def _constant(value: Any) -> Any:
    if isinstance(value, CodeType):
        return _instructions(value)
    return sorted(map(ascii, value)) if isinstance(value, frozenset) else ascii(value)
