"""Where in a model an op runs: its module and the user's line."""

import sys
import traceback
from dataclasses import dataclass

from torch import nn

from toolkit.model.sources import Source, calling_line


@dataclass(frozen=True)
class Site:
    module: str
    """Empty for the model's own code."""
    source: Source

    def __str__(self) -> str:
        module = f"in {self.module}" if self.module else "in the model"
        file, line = self.source
        return f"{module} ({file}, line {line})" if file else module


class Locator:
    def __init__(self, model: nn.Module) -> None:
        self._names = {id(module): name for name, module in model.named_modules()}

    def here(self) -> Site:
        """Return the site of the op that is running."""
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        callers = (frame for frame in frames if frame.f_code.co_name == "_call_impl")
        names = (self._names.get(id(frame.f_locals.get("self"))) for frame in callers)
        return Site(next((name for name in names if name is not None), ""), calling_line())
