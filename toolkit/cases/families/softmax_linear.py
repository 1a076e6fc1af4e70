"""Five softmaxes and a linear layer; layer 2 takes a list and a flag."""

from typing import Any

from toolkit import ops
from toolkit.base.errors import UsageError, require_count
from toolkit.cases.case import Case
from toolkit.cases.families import Pick, Suites, flag, sample


def build(
    distribution: str = "uniform",
    *,
    hidden: int = 1024,
    batch: int = 4096,
    layer: int = 1,
    bool_value: bool = True,
) -> Case:
    require_count("hidden", hidden)
    require_count("batch", batch)
    flag("bool_value", bool_value)
    x = sample(distribution, (batch, hidden))
    if layer == 1:
        return Case(ops.SoftmaxLinear(hidden), (x,))
    if layer == 2:
        x_list = [x, sample("uniform", (batch, hidden))]
        return Case(ops.SoftmaxLinearList(hidden), (x_list, bool_value))
    raise UsageError(f"layer must be 1 or 2, not {layer!r}.")


def example(pick: Pick) -> dict[str, Any]:
    """Favour narrow layers, since a wide softmax chain erases its input and proves little."""
    layer, bool_value = pick([1, 2]), pick([True, False])
    return {
        "hidden": pick([1, 2, 2, 2, 3, 3, 3, 4, 4, 4, 5, 5, 6, 7, 8, 17, 33]),
        "batch": pick([*range(1, 10), 16, 17, 64, 65]),
        "layer": layer,
        "bool_value": bool_value or layer == 1,
    }


# Five softmaxes over 1024 entries erase the input. Over 4 large logits they do not.
_SHARP = {"hidden": 4, "distribution": "large-magnitude"}
SUITES: Suites = {
    "quick": {"h4": {**_SHARP, "batch": 1024}},
    "core": {
        "h1024": {},
        "h1024-list": {"layer": 2},
        "h4": _SHARP,
        "h4-list-true": {**_SHARP, "layer": 2},
        "h4-list-false": {**_SHARP, "layer": 2, "bool_value": False},
    },
    "large": {"h4096": {"hidden": 4096, "batch": 16384}},
}
