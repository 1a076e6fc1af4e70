"""The look that all figures share: a colour for each backend, a shape for each precision."""

import html
import itertools
import textwrap
from collections.abc import Iterable
from typing import Any

from toolkit.analysis.wording import Row, visible
from toolkit.precisions import PRECISIONS

Trace = dict[str, Any]

# Okabe and Ito's palette, then Paul Tol's muted one: both stay distinct under colour blindness.
# The usual backends keep their colours from figure to figure.
_USUAL = {
    "eager": "#0072B2",
    "inductor": "#E69F00",
    "onnxruntime": "#009E73",
    "tensorrt": "#CC79A7",
    "fused": "#56B4E9",
}
_SPARE = ("#882255", "#999933", "#332288", "#44AA99", "#AA4499", "#DDCC77")
FAILED = "#D55E00"
NEUTRAL = "#7F8691"  # Legible on white and on black.

_SHAPES = ["cross", "circle", "star", "square", "diamond"]
_SHAPES += [f"triangle-{direction}" for direction in ("up", "down", "left", "right")]
_SYMBOLS = dict(zip(PRECISIONS, _SHAPES, strict=True))


def symbol(precision: str) -> str:
    return _SYMBOLS.get(precision, "hourglass")


def size(precision: str) -> int:
    """Plotly's triangles look smaller than its other shapes."""
    return 12 if symbol(precision).startswith("triangle") else 9


def colours(rows: Iterable[Row]) -> dict[str, str]:
    spare = itertools.cycle(_SPARE)
    labels = sorted({row["label"] for row in rows})
    return {label: _USUAL.get(label) or next(spare) for label in labels}


def legend(rows: list[Row]) -> list[Trace]:
    """An entry for each backend and each precision, instead of one for every pair of them."""
    used = {row["precision"] for row in rows}
    precisions = [name for name in PRECISIONS if name in used] + sorted(used - set(PRECISIONS))
    return [
        *(
            key(label, mode="lines", line={"color": colour, "width": 8}, legendgroup=label)
            for label, colour in colours(rows).items()
        ),
        *(
            key(name, marker={"symbol": symbol(name), "color": NEUTRAL, "size": size(name)})
            for name in precisions
        ),
    ]


def key(name: str, mode: str = "markers", **style: Any) -> Trace:
    """A legend entry that draws nothing."""
    return {"x": [None], "y": [None], "name": plain(name), "mode": mode, **style}


def plain(text: str, width: int | None = None, lines: int | None = None) -> str:
    """Text that Plotly shows as it is, instead of reading HTML or TeX in it."""
    text = visible(text)
    parts = textwrap.wrap(text, width) if width else [text]
    if width and lines and len(parts) > lines:
        # Generated names differ at the end, so the middle goes.
        parts = [*parts[: lines - 1], "..." + text[3 - width :]]
    return "<br>".join(html.escape(part, quote=False).replace("$", "&#36;") for part in parts)
