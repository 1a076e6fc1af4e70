"""What a `torch.compile`d call ran, from the generated code and from a profile of the call.

Inductor's own kernel counter overcounts, and Dynamo falls back to eager with only a log line.
"""

import contextlib
import logging
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

_GENERATED_CALL = re.compile(
    r"^\s+(?:\w+ = )?((?:cpp|triton|mps)_\w+|extern_kernels\.\w+|(?:torch\.ops|aten)\.[\w.]+?)"
    r"(?:\.run|\.default)?\(",
    re.MULTILINE,
)
_COMPILED_EVENTS = ("## Call CompiledFxGraph", "CompiledFunction")
_SKIPPED = re.compile(r"(?:skipping cudagraphs due to )+(.*?)(?:Found from|$)", re.MULTILINE)
# Dynamo's and AOTAutograd's wrappers run these around a compiled graph. None of them computes.
_HOUSEKEEPING = re.compile(
    r"aten::(_?to(_copy)?|copy_|_foreach_copy_|clone|contiguous|detach|alias|empty.*|item|"
    r"is_nonzero|_local_scalar_dense|as_strided|_?(unsafe_)?view.*|_?reshape.*|t|transpose|permute|"
    r"expand|select|slice|(un)?squeeze|lift_fresh|detach_|resolve_.*|set_|scalar_tensor)"
)


def generated_calls(code: str) -> list[str]:
    launches = re.split(r"^\s*def (?:call|partition_0)\(", code, maxsplit=1, flags=re.MULTILINE)[-1]
    names = (name.removeprefix("torch.ops.") for name in _GENERATED_CALL.findall(launches))
    return [re.sub(r"_\d+$", "", name) for name in names]


def ran_a_graph(events: list[Any]) -> bool:
    return any(e.name.startswith(_COMPILED_EVENTS) or ran_a_graph(e.cpu_children) for e in events)


def ops_outside_graphs(events: list[Any]) -> Counter[str]:
    found: Counter[str] = Counter()
    for event in events:
        if event.name.startswith("aten::"):
            if not _HOUSEKEEPING.fullmatch(event.name):
                found[event.name.removeprefix("aten::")] += 1
        elif not event.name.startswith(_COMPILED_EVENTS):
            found += ops_outside_graphs(event.cpu_children)
    return found


class CudaGraphUse(logging.Handler):
    """Counts CUDA graph replays, because Inductor skips its graphs with at most a log line."""

    def __init__(self) -> None:
        super().__init__()
        self.replays = 0
        """The number of replays in the latest `watched` block."""
        self._reasons: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if found := _SKIPPED.search(record.getMessage()):
            self._reasons.append(found[1].strip(" .:")[:200])

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        replay, logger = torch.cuda.CUDAGraph.replay, logging.getLogger("torch._inductor")

        def counted(graph: torch.cuda.CUDAGraph) -> None:
            self.replays += 1
            replay(graph)

        self.replays = 0
        logger.addHandler(self)
        try:
            with mock.patch.object(torch.cuda.CUDAGraph, "replay", counted):
                yield
        finally:
            logger.removeHandler(self)

    def describe_skips(self) -> str:
        """Say what ran without a CUDA graph, or return an empty string if nothing did."""
        reason = f" ({self._reasons[0]})" if self._reasons else ""
        if not self.replays:
            return f"Inductor used no CUDA graph{reason}."
        return f"Inductor left a part out of its CUDA graphs{reason}." if reason else ""
