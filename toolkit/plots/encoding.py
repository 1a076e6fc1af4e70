"""Defines the look of all figures: a colour for each backend, a shape for each precision."""

import html
import math
import textwrap
import zlib
from collections.abc import Callable, Iterable
from typing import Any

from toolkit.analysis import score_wording, wording
from toolkit.analysis.wording import Row
from toolkit.base.precisions import PRECISIONS
from toolkit.base.rows import FAILURES
from toolkit.base.texts import visible
from toolkit.plots.scales import Scale

Trace = dict[str, Any]

# Okabe and Ito's palette, which stays distinct under colour blindness. The spare colours are
# neither so dark nor so pale as to vanish in one of the themes.
_BACKEND_COLOURS = {
    "eager": "#0072B2",
    "inductor": "#E69F00",
    "onnxruntime": "#009E73",
    "tensorrt": "#CC79A7",
    "fused": "#56B4E9",
    "openvino": "#785EF0",  # From IBM's palette, which has the same aim.
    "inductor:freezing=true": "#DC267F",  # So is this. It is the one variant that most sweeps have.
}
_SPARE = ("#AA4499", "#999933", "#8C6D62", "#6699CC", "#CC6677", "#A6761D")
FAILED = "#D55E00"
NEUTRAL = "#7F8691"  # Legible on white and on black.
GOOD, DOUBTFUL, SLOWER = "#2B8FCB", "#F0E442", "#E69F00"

CROSS = {"symbol": "x-thin", "size": 9, "color": FAILED, "line": {"color": FAILED, "width": 2}}
_SYMBOLS = {
    "fp64": "cross",
    "fp32": "circle",
    "tf32": "star",
    "fp16": "square",
    "bf16": "diamond",
    "amp-fp16": "triangle-up",
    "amp-bf16": "triangle-down",
    "o2-fp16": "triangle-left",
    "o2-bf16": "triangle-right",
    "int8": "hexagram",
    "int8:calibrator=percentile": "star-square",
    "int8:calibrator=mse": "star-diamond",
    "int8-dynamic": "bowtie",
    "fp8": "pentagon",
    "fp8:calibrator=percentile": "diamond-wide",
    "fp8:calibrator=mse": "diamond-tall",
}
_SMALL_LOOKING = ("triangle", "hexagram", "bowtie", "pentagon", "star-", "diamond-")


def symbol(precision: str) -> str:
    return _SYMBOLS.get(precision, "hourglass")


def size(precision: str) -> int:
    """Plotly's pointed shapes look smaller than its others."""
    return 12 if symbol(precision).startswith(_SMALL_LOOKING) else 9


def precision_order(name: str) -> tuple[int, str]:
    bare = name.partition(":")[0]
    return [*PRECISIONS, bare].index(bare), name


def colours(rows: Iterable[Row]) -> dict[str, str]:
    """Map labels to colours. Each keeps its colour in every figure, unless another has taken it."""
    found: dict[str, str] = {}
    for label in sorted({row["label"] for row in rows}):
        first = zlib.crc32(label.encode()) % len(_SPARE)
        spare = _SPARE[first:] + _SPARE[:first]
        free = (colour for colour in spare if colour not in found.values())
        found[label] = _BACKEND_COLOURS.get(label) or next(free, spare[0])
    return found


def status_colour(status: str) -> str:
    if status in FAILURES:
        return FAILED
    return {"ok": GOOD, "ill_conditioned": DOUBTFUL}.get(status, NEUTRAL)


def tint(colour: str, opacity: float) -> str:
    """Return a translucent colour, on which the text of a light or a dark theme stays legible."""
    red, green, blue = bytes.fromhex(colour[1:])
    return f"rgba({red},{green},{blue},{opacity:.3g})"


def markers(rows: list[Row], colour: str) -> Trace:
    """Return the markers for the rows: solid if trusted, hollow if doubtful, a cross if not ok."""
    shapes = [symbol(row["precision"]) + ("" if row["trusted"] else "-open") for row in rows]
    marker = {
        "symbol": [
            s if r["status"] == "ok" else "x-thin" for s, r in zip(shapes, rows, strict=True)
        ],
        "size": [size(row["precision"]) for row in rows],
        "color": colour,
        "opacity": 0.9,
        "line": {"color": [colour if r["status"] == "ok" else FAILED for r in rows], "width": 1.5},
    }
    return {"mode": "markers", "marker": marker, "legendgroup": rows[0]["label"]} | hideable(rows)


def hideable(rows: list[Row]) -> Trace:
    """Return what `LEGEND_SCRIPT` needs to hide the marks of one precision."""
    return {"meta": {"precisions": [plain(row["precision"]) for row in rows]}}


def hovers(rows: list[Row], *more: Callable[[Row], str]) -> Trace:
    """Return each row's hover text, and the `customdata` that lets a click open its trial."""
    return {
        "hovertext": [_hover(row, [line(row) for line in more]) for row in rows],
        "hoverinfo": "text",
        "customdata": [[row["run_id"], row["trial_key"]] for row in rows],
    }


def _hover(row: Row, more: list[str]) -> str:
    speedup, interval = wording.speedup_text(row), wording.interval_text(row)
    latency, error = wording.latency_text(row), wording.error_text(row["error"])
    lines = [
        row["title"],
        *more,
        ", ".join([row["status"], *wording.marks(row)]),
        speedup and f"speed-up {speedup}" + (interval and f" ({interval})"),
        latency and f"latency {latency} ms",
        error and f"error {error}",
        score_wording.score_phrase(row),
        score_wording.drop_phrase(row),
        row["message"],
    ]
    body = "<br>".join(plain(line, 60, lines=6) for line in lines if line)
    return f"<b>{plain(wording.choice_label(row), 60, lines=2)}</b><br>{body}"


def intervals(rows: list[Row], colour: str, name: str = "speedup") -> Trace:
    """Return error bars from the columns `name_low` and `name_high`."""

    def reach(end: str) -> list[float | None]:
        distances = (abs(row[f"{name}_{end}"] - row[name]) for row in rows)
        return [distance if math.isfinite(distance) else None for distance in distances]

    ends = {"array": reach("high"), "arrayminus": reach("low")}
    return ends | {"color": colour, "thickness": 1, "width": 0}


def drop_intervals(rows: list[Row], colour: str, scale: Scale, name: str = "score_drop") -> Trace:
    """Return error bars about the column `name`. An unbounded one runs to the edge of the axis."""
    columns = {"at": name, "at_low": "score_drop_low", "at_high": "score_drop_high"}
    placed: list[Row] = [{n: scale.place(row[own]) for n, own in columns.items()} for row in rows]
    return intervals(placed, colour, "at")


def legend(rows: list[Row]) -> list[Trace]:
    """Return an entry for each backend and each precision, instead of one for every pair."""
    used = {row["precision"] for row in rows}
    precisions = sorted(used, key=precision_order)
    return [
        *(
            key(label, mode="lines", line={"color": colour, "width": 8}, legendgroup=label)
            for label, colour in colours(rows).items()
        ),
        *(
            key(name, marker={"symbol": symbol(name), "color": NEUTRAL, "size": size(name)})
            | {"meta": {"precision": plain(name)}}
            for name in precisions
        ),
    ]


def doubts(rows: list[Row]) -> list[Trace]:
    """Return legend entries for the hollow marks and the crosses, if there are any."""
    keys = []
    if any(row["status"] == "ok" and not row["trusted"] for row in rows):
        hollow = {"symbol": "circle-open", "size": 9, "color": NEUTRAL}
        keys.append(key("hollow: emulated, weak or inconclusive", marker=hollow))
    if any(row["status"] != "ok" for row in rows):
        keys.append(key("not ok", marker=CROSS, legendgroup="not ok"))
    return keys


def key(name: str, mode: str = "markers", **style: Any) -> Trace:
    """Return a legend entry that draws nothing."""
    return {"x": [None], "y": [None], "name": plain(name, 40, lines=2), "mode": mode, **style}


def plain(text: str, width: int | None = None, lines: int | None = None) -> str:
    """Escape and wrap text, so that Plotly reads no HTML or TeX in it."""
    text = visible(text)
    parts = textwrap.wrap(text, width) if width and len(text) > width else [text]
    if width and lines and len(parts) > lines:
        # Generated names differ at the end, so the middle goes.
        start = text[: width // 2] if lines == 1 else ""
        parts = [*parts[: lines - 1], f"{start}...{text[3 + len(start) - width :]}"]
    return "<br>".join(html.escape(part, quote=False).replace("$", "&#36;") for part in parts)
