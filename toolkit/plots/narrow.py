"""Lays a figure out again for a narrow screen: one panel under another, with wrapped text."""

import copy
import re
from typing import Any

from toolkit.plots.encoding import Trace
from toolkit.plots.panels import Spec

# These are pixels.
_CHARACTER, _LINE, _TICK_LINE, _LEGEND_LINE, _LEGEND_MARK = 6.2, 16, 13, 20, 48
_AXIS, _GAP, _USUAL_LEFT, _LEAST_PANEL, _MOST_PANEL = 48, 14, 56, 200, 300
_NAME_CHARACTERS, _SLANT = 19, 50
# A tag takes no room, and an entity is one character.
_PIECE = re.compile(r"<[^>]*>|&#?\w+;|.")


def stacked(spec: Spec, width: int) -> Spec:
    """Return the figure for a place `width` pixels wide."""
    spec = copy.deepcopy(spec)
    layout, characters = spec["layout"], int((width - 12) / _CHARACTER)
    labels = layout["annotations"] = list(layout.get("annotations", ()))
    loose = [label for label in labels if label.get("xref") == "paper"]
    if not (margin := layout.get("margin")):  # There is nothing to draw but a note.
        for label in loose:
            label["text"] = _wrapped(label["text"], characters)
        return spec
    old_height = layout["height"] - margin["t"] - margin["b"]
    numbers = sorted((n[5:] for n in layout if n.startswith("xaxis")), key=lambda n: int(n or 1))
    for n in numbers:
        _give_own_vertical_axis(spec, n)
    is_list = margin["l"] != _USUAL_LEFT
    left = min(margin["l"], round(_NAME_CHARACTERS * _CHARACTER) + 6) if is_list else _USUAL_LEFT
    spans, bottom = [], 0.0
    for n in numbers:
        across, up = layout[f"xaxis{n}"], layout[f"yaxis{n}"]
        headings = [label for label in loose if _is_above(label, across, up)]
        loose = [label for label in loose if all(label is not own for own in headings)]
        above = max((_attach(h, n, across, left, characters) for h in headings), default=0)
        title = across.get("title", {})
        title["text"] = _wrapped(title.get("text", ""), int((width - left) / _CHARACTER))
        if is_slanted := bool(across.get("tickangle")):
            across["tickangle"] = _SLANT
        axis = _AXIS + _LINE * (_lines(title["text"]) - 1 + 3 * is_slanted)
        above, below = (max(above, axis), 0) if across.get("side") == "top" else (above, axis)
        height = old_height * (up["domain"][1] - up["domain"][0])
        height = (
            _list_height(up, height) if is_list else min(_MOST_PANEL, max(_LEAST_PANEL, height))
        )
        top = bottom + above + _GAP
        spans.append((top, top + height))
        bottom = top + height + below
    first, last = spans[0][0], spans[-1][1]
    for n, span in zip(numbers, spans, strict=True):
        layout[f"xaxis{n}"]["domain"] = [0, 1]
        layout[f"yaxis{n}"]["domain"] = [(last - end) / (last - first) for end in span[::-1]]
    for note in loose:
        text = _wrapped(note["text"].replace("<br>", " "), characters)
        note |= {"text": text, "xshift": -left, "yshift": last - bottom - 6}
        bottom += _LINE * _lines(text) + 12
    legend = _legend_height(spec["data"], width)
    place = {"x": -left / (width - left - margin["r"]), "y": 1 + first / (last - first)}
    layout["legend"] |= place | {"xanchor": "left", "traceorder": "grouped", "maxheight": 1000}
    layout["margin"] |= {"l": left, "t": round(legend + first), "b": round(bottom - last) + 4}
    layout["height"] = round(legend + bottom) + 4
    return spec


def _give_own_vertical_axis(spec: Spec, n: str) -> None:
    """Side by side, panels share an axis or its labels."""
    layout = spec["layout"]
    across = layout[f"xaxis{n}"]
    if f"yaxis{n}" not in layout:
        layout[f"yaxis{n}"] = copy.deepcopy(layout["yaxis"])
        for trace in spec["data"]:
            if trace.get("xaxis") == f"x{n}":
                trace["yaxis"] = f"y{n}"
        for shape in layout.get("shapes", ()):
            if shape["xref"] == f"x{n}":
                shape["yref"] = f"y{n}{shape['yref'][1:]}"
    up = layout[f"yaxis{n}"]
    if leader := up.pop("matches", None):
        up |= {"showticklabels": True, "title": layout[f"yaxis{leader[1:]}"].get("title")}
    across |= {"anchor": f"y{n}", "domain": across.get("domain", [0, 1])}
    up |= {"anchor": f"x{n}", "domain": up.get("domain", [0, 1])}


def _is_above(label: Trace, across: dict[str, Any], up: dict[str, Any]) -> bool:
    start, end = across["domain"]
    return bool(abs(label["y"] - up["domain"][1]) < 1e-9 and start - 1e-9 <= label["x"] < end)


def _attach(heading: Trace, n: str, across: dict[str, Any], left: int, characters: int) -> int:
    """Tie a heading to its panel, and return the pixels that it needs above it."""
    start, end = across["domain"]
    heading |= {"x": (heading["x"] - start) / (end - start), "y": 1}
    heading |= {"xref": f"x{n} domain", "yref": f"y{n} domain"}
    if heading["xanchor"] == "left":
        heading |= {"text": _wrapped(heading["text"], characters), "xshift": -left}
    return _LINE * _lines(heading["text"]) + int(heading.get("yshift", 0))


def _list_height(up: dict[str, Any], height: float) -> float:
    """Wrap the names on a vertical axis, and return the height that they then need."""
    names = up["ticktext"] = [_wrapped(name, _NAME_CHARACTERS) for name in up["ticktext"]]
    up["automargin"] = False
    return max(height, len(names) * (_TICK_LINE * max(map(_lines, names)) + 6))


def _legend_height(traces: list[Trace], width: int) -> int:
    lines, room = 0, 0.0
    for number, trace in enumerate(traces):
        if trace.get("showlegend", True):
            # Entries outside groups would all be as wide as the widest.
            trace.setdefault("legendgroup", f"entry {number}")
            name = trace.get("name", "")
            needed = _LEGEND_MARK + 0.85 * _CHARACTER * max(map(len, name.split("<br>")))
            if needed > room:
                lines, room = lines + 1, width - 16
            lines, room = lines + _lines(name) - 1, room - needed
    return lines and _LEGEND_LINE * lines + 12


def _lines(text: str) -> int:
    return text.count("<br>") + 1


def _wrapped(text: str, characters: int) -> str:
    """Break Plotly's markup at spaces or punctuation, and never inside a tag or an entity."""
    lines = []
    for given in text.split("<br>"):
        line: list[str] = []
        for piece in _PIECE.findall(given):
            line.append(piece)
            if sum(not own.startswith("<") for own in line) > characters:
                ends = [place + 1 for place, own in enumerate(line) if own in " ,.:/-"]
                end = ends[-1] if ends and ends[-1] > len(line) / 2 else len(line) - 1
                lines.append("".join(line[:end]).rstrip())
                line = line[end:]
        lines.append("".join(line))
    return "<br>".join(lines)
