"""Decides whether two failed trials show the same fault."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from toolkit.backends.registry import cache_environment
from toolkit.base.rows import FAILURES, Cause, Outcome
from toolkit.model.sources import BUILT_IN_MODELS

NEEDS_A_SWEEP = "Run with python, the file calls the backend once, so only a sweep shows this."

_FEWEST_WORDS, _LONGEST_DESCRIPTION = 12, 160
# Paths, addresses, hashes and numbers differ between examples. An error code names the fault.
_VARYING = re.compile(
    r"(?P<code>\b(?:code|errno)[ :=]+-?\d+\b)|\S*[/\\]\S+|0x[0-9a-f]+"
    r"|\b(?=[a-z]*\d)[0-9a-z]{16,}\b|-?\d[\d.]*(?:e[-+]?\d+)?",
    re.IGNORECASE,
)
_SHAPE = re.compile(r"[(\[{]?s?#(?:[\s,x*]+s?#)*,?[)\]}]?|\(\)|\[\]|\{\}")


@dataclass(frozen=True)
class Signature:
    """Failures with equal signatures count as one. It holds nothing that depends on sizes."""

    status: str
    stage: str
    cause: Cause | None

    @classmethod
    def of(cls, outcome: Outcome) -> "Signature | None":
        """Return None if the trial did not fail."""
        status, cause = outcome.row["status"], outcome.cause
        if status not in FAILURES:
            return None
        return cls(status, outcome.row.get("stage") or "", cause and _generalise(cause))

    @property
    def needs_a_sweep(self) -> bool:
        return self.cause is not None and self.cause.kind == "stale"

    def without_place(self) -> "Signature":
        return replace(self, cause=self.cause and replace(self.cause, file="", line=0))

    @property
    def description(self) -> str:
        match self.cause:
            case Cause("exception", name, "", file, line) if file:
                return f"{name} at {Path(file).name}:{line}"
            case Cause("exception", name, text):
                cut = " [...]" * (len(text) > _LONGEST_DESCRIPTION)
                return f"{name}: {text[:_LONGEST_DESCRIPTION]}{cut}" if text else name
            case Cause("exit", how):
                return f"the worker ended with {how}"
            case Cause("fallback", ops):
                return f"{ops} ran eagerly"
            case Cause("stale"):
                return "a result that depends on earlier calls"
            case Cause("mismatch"):
                return "the result's shape or dtype"
            case Cause("values", "buffer"):
                return "a buffer"
            case Cause("values", tensor):
                return "an output" if tensor == "output" else "a gradient or an update"
        return f"in the {self.stage} stage"


def _generalise(cause: Cause) -> Cause:
    """Remove what belongs to one example and not to the fault."""
    # The lines of generated code change with the sizes, and a model may reach one faulty kernel
    # from several of its lines.
    if cause.file.startswith(("<eval_with_key>", *cache_environment().values(), *BUILT_IN_MODELS)):
        cause = replace(cause, file="", line=0)
    text = _VARYING.sub(lambda found: found["code"] or "#", cause.text.strip().split("\n\n")[0])
    text = _SHAPE.sub("#", text)
    # A runtime may name the fault at the end of a long first line. Later lines tend to dump graphs.
    count = max(len(text.partition("\n")[0].split()), _FEWEST_WORDS)
    return replace(cause, text=" ".join(text.split()[:count]).rstrip("."))
