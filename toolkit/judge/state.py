"""What a call leaves behind in the model: buffers, caches and counters."""

from dataclasses import dataclass

from torch import Tensor, nn

from toolkit.model.places import Items
from toolkit.model.state import CapturedState

BUFFER = "buffer "


@dataclass(frozen=True)
class State:
    """What the reference found a case's calls to change."""

    tensors: tuple[str, ...] = ()
    """The paths of the tensors that are judged after the calls."""
    affects_outputs: bool = False
    """A second call on the same inputs gives another result."""
    writes_parameters: bool = False

    @property
    def names(self) -> list[str]:
        """The names under which `tensors` are judged."""
        return [BUFFER + path for path in self.tensors]

    @property
    def is_kept(self) -> bool:
        return bool(self.tensors) or self.affects_outputs


STATELESS = State()


class Attributes:
    """Remembers every attribute, item and variable of a model, to put them back later."""

    def __init__(self, model: nn.Module) -> None:
        state = CapturedState(model)
        self._slots = state.slots
        self._contents = [(Items(held), Items(held).copy()) for held, _ in state.containers]

    def restore(self) -> None:
        for items, before in self._contents:
            if before.keys() ^ items.keys():
                items.restore(before)
        for container, key, value, _ in self._slots:
            if container[key] is not value:
                container[key] = value


def held_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return every tensor that the model holds, by its path."""
    state = CapturedState(model)
    return {state.path_of(tensor): tensor for tensor in state.tensors}
