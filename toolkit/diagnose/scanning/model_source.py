"""Turns a family's case into plain torch source, with the calls that it makes and its exact data.

The source comes from watching one call, so a new family needs no second definition. That call runs
on fake tensors, since the real kernels may be the very ones that crash.
"""

import ast
import base64
import inspect
import itertools
import textwrap
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode, resolve_name

from toolkit.cases.case import Case, input_names, input_tensors
from toolkit.model import trees
from toolkit.precision.cast import is_norm

# Nobody reads more entries than this, so a larger tensor is written as bytes.
_MOST_LITERALS = 200
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}


class ModelSource:
    def __init__(self, case: Case, with_grad: bool) -> None:
        assert isinstance(case.model, nn.Module)
        self._case, self._model = case, case.model
        self._arguments = list(inspect.signature(case.model.forward).parameters)[: len(case.args)]
        self.data = dict(zip(input_names(case), input_tensors(case), strict=True))
        """Inputs and weights, by the expression that reaches each inside `forward`."""
        self.data |= {f"self.{name}": value for name, value in case.model.named_parameters()}
        with (
            FakeTensorMode(allow_non_fake_inputs=True),
            torch.set_grad_enabled(with_grad),
            _Recorder(self.data) as self._recorder,
        ):
            self.result = case.model(*case.args)

    def model(self) -> str:
        """Return the source of `Model`. It keeps the submodules, by which O2 finds norm weights."""
        holders = [m for m in self._model.modules() if m is not self._model]
        classes = [_class_source(_class_name(self._model, m), self._model, m) for m in holders]
        name = type(self._model).__name__ if is_norm(self._model) else "Model"
        lines = [*self._recorder.lines, f"return {self._recorder.source(self.result)}"]
        forward = f"\n\n    def forward(self, {', '.join(self._arguments)}):\n"
        body = textwrap.indent("\n".join(lines), " " * 8)
        classes.append(_class_source(name, self._model, self._model) + forward + body)
        return "\n\n\n".join(classes + [f"Model = {name}"] * (name != "Model"))

    def inputs(self) -> str:
        names = {id(tensor): f'data("{name}")' for name, tensor in self.data.items()}
        arguments = _source(list(self._case.args), lambda value: names.get(id(value)))
        return f"def get_inputs():\n    return {arguments}"


def data_source(tensors: dict[str, Tensor]) -> str:
    """Write `DATA` as exact values, since a seed's draws differ between processors and versions."""
    entries = []
    for name, tensor in tensors.items():
        values = tensor.detach().contiguous().numpy().astype("<f4", casting="equiv").ravel()
        if len(values) <= _MOST_LITERALS:
            text, ends = ", ".join(map(str, values)), "[]"
            lines = textwrap.wrap(text, 88, break_on_hyphens=False)
        else:
            text, ends = base64.b64encode(values.tobytes()).decode(), "()"
            lines = [f'"{text[start : start + 88]}"' for start in range(0, len(text), 88)]
        body = textwrap.indent("\n".join(lines), " " * 8)
        entries.append(f'    "{name}": ({list(tensor.shape)}, {ends[0]}\n{body}\n    {ends[1]}),')
    return "\n".join(["DATA = {", *entries, "}"])


class _Recorder(TorchFunctionMode):
    """Records a line of source for each torch call that makes a tensor."""

    def __init__(self, known: dict[str, Tensor]) -> None:
        super().__init__()
        self.lines: list[str] = []
        # Holding each tensor keeps its id from being reused.
        self._names = {id(tensor): (name, tensor) for name, tensor in known.items()}
        self._fresh = (f"t{number}" for number in itertools.count(1))
        self._dtype_owner = ""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.dtype):
            self._dtype_owner = self.source(args[0])
        elif tensors := trees.flatten(result)[0]:
            call, names = self._call(func, args, kwargs or {}), []
            for tensor in tensors:
                names.append(next(self._fresh))
                self._names[id(tensor)] = names[-1], tensor
            self.lines.append(f"{', '.join(names)} = {call}")
        return result

    def source(self, value: Any) -> str:
        return _source(value, self._name)

    def _name(self, value: Any) -> str | None:
        # A cast to another tensor's dtype must follow that tensor into each precision.
        if isinstance(value, torch.dtype) and self._dtype_owner:
            return f"{self._dtype_owner}.dtype"
        return self._names[id(value)][0] if isinstance(value, Tensor) else None

    def _call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        parts = [*map(self.source, args), *(f"{k}={self.source(v)}" for k, v in kwargs.items())]
        name = resolve_name(func) or f"torch.{func.__name__}"
        if (method := name.removeprefix("torch.Tensor.")) == name:
            return f"{name.replace('torch.nn.functional.', 'F.')}({', '.join(parts)})"
        if method in _OPERATORS and len(parts) == 2:
            return f" {_OPERATORS[method]} ".join(parts)
        return f"{parts[0]}.{method}({', '.join(parts[1:])})"


def _source(value: Any, name_of: Callable[[Any], str | None]) -> str:
    if name := name_of(value):
        return name
    if isinstance(value, dict):
        return "{" + ", ".join(f'"{k}": {_source(v, name_of)}' for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        items = ", ".join(_source(item, name_of) for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    return repr(value)


def _is_literal(value: Any) -> bool:
    try:
        return bool(ast.literal_eval(repr(value)) == value)
    except (ValueError, SyntaxError):
        return False


def _path(root: nn.Module, module: nn.Module) -> str:
    return next(name for name, other in root.named_modules() if other is module)


def _class_name(root: nn.Module, module: nn.Module) -> str:
    words = "".join(word.title() for word in _path(root, module).replace("_", ".").split("."))
    return words.replace("Norm", "") + ("NormWeights" if is_norm(module) else "Weights")


def _class_source(name: str, root: nn.Module, module: nn.Module) -> str:
    prefix = ".".join(filter(None, ["self", _path(root, module)]))
    lines = ["super().__init__()"]
    lines += [
        f'self.{own} = nn.Parameter(data("{prefix}.{own}"))'
        for own, _ in module.named_parameters(recurse=False)
    ]
    lines += [
        f"self.{own} = {_class_name(root, child)}()" for own, child in module.named_children()
    ]
    if module is root:  # The calls do not show settings such as SAME padding.
        settings = {k: v for k, v in vars(root).items() if k not in vars(nn.Module())}
        lines += [f"self.{k} = {v!r}" for k, v in settings.items() if _is_literal(v)]
    body = textwrap.indent("\n".join(lines), " " * 8)
    return f"class {name}(nn.Module):\n    def __init__(self):\n{body}"
