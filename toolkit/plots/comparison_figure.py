"""Draws what changed between two sets of results, with a line for each trial."""

import math

import pandas as pd
import plotly.graph_objects as go

from toolkit.analysis import comparison_wording as wording
from toolkit.analysis.comparison import COMPARISON, EDIT_COLUMNS, SCORE_COLUMNS, compared
from toolkit.analysis.ranking import DROP_COLUMNS, is_baseline
from toolkit.analysis.score_wording import metric_name
from toolkit.analysis.wording import Row, choice_label, counted, error_text
from toolkit.base.errors import UsageError
from toolkit.plots import encoding, panels
from toolkit.plots.encoding import FAILED, GOOD, NEUTRAL, SLOWER, Trace, plain
from toolkit.plots.scales import Scale, drop_scale, error_scale, speedup_scale

MOST_LINES = 60
_LINE_PX, _TICKS_ACROSS = 24, 16
# A comparison that an earlier release saved lacks the other columns.
_NEEDED = COMPARISON.keys() - {
    "versions_old",
    "versions_new",
    "by_description",
    *SCORE_COLUMNS,
    *EDIT_COLUMNS,
}
_LOOKS = {
    "worse or slower": {"symbol": "diamond", "size": 11, "color": FAILED},
    "better or faster": {"symbol": "square", "size": 9, "color": GOOD},
    "same": {"symbol": "circle", "size": 8, "color": NEUTRAL},
    "undecided": {"symbol": "circle-open", "size": 9, "color": NEUTRAL},
}
_LOOK_OF_VERDICT = {
    **dict.fromkeys(("worse", "slower"), "worse or slower"),
    **dict.fromkeys(("better", "faster"), "better or faster"),
}
_BASELINE = {"symbol": "line-ns-open", "size": 13, "color": SLOWER, "line": {"width": 2}}


def comparison(df: pd.DataFrame) -> go.Figure:
    """Draw the change in speed with its interval, and both errors. Regressions come first.

        comparison(compare("before.db", "after.db"))

    Scored trials also show both drops, with the new one's interval. A status that changed is in
    the line's label. Trials that were not compared are counted below.
    """
    if not isinstance(df, pd.DataFrame) or not set(df) >= _NEEDED:
        raise UsageError("comparison needs what compare returns: pass compare(old, new).")
    shared = df[compared(df)].assign(**{} if "score_change" in df else {"score_change": ""})
    rows: list[Row] = list(shared.to_dict("records"))
    rows = sorted(rows, key=_sort_key)[:MOST_LINES]
    hidden = {"not compared": len(df) - len(shared), "that changed least": len(shared) - len(rows)}
    reasons = ", ".join(f"{count} {reason}" for reason, count in hidden.items() if count)
    note = reasons and f"{len(df) - len(rows)} of {counted(len(df), 'trial')} not drawn: {reasons}."
    if not rows:
        return panels.empty(note)
    rows = [{**row, "line": line} for line, row in enumerate(rows)]
    errors = error_scale((row[name] for row in rows for name in ("error_old", "error_new")), "inf")
    ends = [row[f"speed_ratio{end}"] for row in rows for end in ("", "_low", "_high")]
    speeds = speedup_scale(ends + [1 / r["baseline_ratio"] for r in rows if r["baseline_moved"]])
    lines, margin = panels.listed(
        [f"{wording.title_text(row)}, {choice_label(row)}" for row in rows]
    )
    lines["ticktext"] = list(map(_label, lines["ticktext"], rows))
    layout = {
        "yaxis": panels.FRAME | lines | {"automargin": True},
        "xaxis": _axis(speeds, "speed-up, new over old", 0, 0.55),
        "xaxis2": _axis(errors, "error, old to new", 0.6, 1),
        "shapes": [panels.slower(speeds), panels.rule(1)],
    }
    traces = [*_legend(rows), *_speed_traces(rows), *_change_traces(rows, "error", errors)]
    if scored := [row for row in rows if _has_drops(row)]:
        drops = drop_scale(n for r in scored for n in (r["score_drop_old"], *_new_drop(r).values()))
        layout |= {
            "xaxis": _axis(speeds, "speed-up, new over old", 0, 0.36),
            "xaxis2": _axis(errors, "error, old to new", 0.4, 0.66),
            "xaxis3": _axis(drops, "score drop, old to new", 0.7, 1),
            "shapes": [panels.slower(speeds), panels.rule(1), panels.rule(0) | {"xref": "x3"}],
        }
        traces += _change_traces(scored, "score_drop", drops)
    return panels.framed(traces, layout, _LINE_PX * len(rows), 8, note, margin)


def _sort_key(row: Row) -> tuple[bool, bool]:
    verdicts = {row["status_change"], row["accuracy"], row["score_change"], row["speed"]}
    return not row["regression"], verdicts <= {"", "same", "undecided"}


def _look(verdict: str) -> str:
    return _LOOK_OF_VERDICT.get(verdict, verdict)


def _speed_traces(rows: list[Row]) -> list[Trace]:
    traces = []
    for name, marker in _LOOKS.items():
        drawn = [r for r in rows if r["speed_ratio"] > 0 and _look(r["speed"]) == name]
        interval = encoding.intervals(drawn, str(marker["color"]), "speed_ratio")
        places = [row["speed_ratio"] for row in drawn]
        traces.append(_markers(drawn, places, name, marker) | {"error_x": interval})
    moved = [row for row in rows if row["baseline_moved"]]
    traces.append(_markers(moved, [1 / r["baseline_ratio"] for r in moved], "baseline", _BASELINE))
    return [trace for trace in traces if trace["x"]]


def _has_drops(row: Row) -> bool:
    return bool(row["score_change"]) and pd.notna(row["score_drop_old"] - row["score_drop_new"])


def _new_drop(row: Row) -> Row:
    exact = is_baseline(row) and not row["score_drop_new"]  # A rewrite's eager row can have one.
    return {name: 0.0 if exact else row[f"{name}_new"] for name in DROP_COLUMNS}


def _change_traces(rows: list[Row], column: str, scale: Scale) -> list[Trace]:
    """Draw a line from each old value of the column to a marker at the new one."""
    verdict, axis = ("accuracy", "x2") if column == "error" else ("score_change", "x3")
    place, old, new, traces = scale.place, f"{column}_old", f"{column}_new", []
    for name, marker in _LOOKS.items():
        drawn = [row for row in rows if _look(row[verdict]) == name]
        tails = {
            "x": [x for r in drawn for x in (place(r[old]), place(r[new]), None)],
            "y": [y for row in drawn for y in (row["line"], row["line"], None)],
            "mode": "lines",
            "line": {"color": marker["color"], "width": 1.5},
            "legendgroup": name,
            "showlegend": False,
            "hoverinfo": "skip",
        }
        heads = _markers(drawn, [place(row[new]) for row in drawn], name, marker)
        if column == "score_drop":
            bars = encoding.drop_intervals([*map(_new_drop, drawn)], str(marker["color"]), scale)
            heads["error_x"] = bars | {"width": 3}  # Caps tell the bar from the line.
        traces += [tails, heads]
    return [trace | {"xaxis": axis} for trace in traces if trace["x"]]


def _markers(rows: list[Row], places: list[float], name: str, marker: Trace) -> Trace:
    return {
        "x": places,
        "y": [row["line"] for row in rows],
        "mode": "markers",
        "name": name,
        "legendgroup": name,
        "showlegend": False,
        "marker": marker,
        "hovertext": [_hover(row) for row in rows],
        "customdata": [[row["run_id_new"], row["trial_key"]] for row in rows],
        "hoverinfo": "text",
    }


def _label(text: str, row: Row) -> str:
    if row["status_change"] != "same" or row["status_new"] != "ok":
        text += f": {plain(wording.status_text(row))}"
    return f'<b><span style="color:{FAILED}">{text}</span></b>' if row["regression"] else text


def _hover(row: Row) -> str:
    errors = [error_text(row[name]) for name in ("error_old", "error_new")]
    lines = [
        wording.title_text(row),
        wording.status_text(row),
        row["accuracy"] and f"accuracy {row['accuracy']}: error {' to '.join(errors)}",
        row["score_change"] and f"{metric_name(row)} {wording.score_text(row)}",
        row["score_change"] and wording.drops_text(row),
        row["speed"] and f"speed {wording.speed_text(row)}",
        wording.baseline_text(row),
        row["versions"],
        row["note"],
    ]
    body = "<br>".join(plain(line, 60, lines=6) for line in lines if line)
    return f"<b>{plain(choice_label(row))}</b><br>{body}"


def _axis(scale: Scale, name: str, left: float, right: float) -> Trace:
    place = {"title": panels.axis_name(name), "domain": [left, right], "anchor": "y"}
    axis: Trace = panels.FRAME | scale.axis() | place
    # Beside the names, a panel has room for few labels. The ends may be 0 and `inf`, and stay.
    step = math.ceil(len(axis["tickvals"]) / (_TICKS_ACROSS * (right - left)))
    if step > 1:
        last = len(axis["ticktext"]) - 1
        kept = {last, *range(0, last - step + 1, step)}
        axis["ticktext"] = [text * (n in kept) for n, text in enumerate(axis["ticktext"])]
    return axis


def _legend(rows: list[Row]) -> list[Trace]:
    used = {_look(row[name]) for row in rows for name in ("speed", "accuracy", "score_change")}
    keys = [encoding.key(n, marker=look, legendgroup=n) for n, look in _LOOKS.items() if n in used]
    if any(row["baseline_moved"] for row in rows):
        keys.append(
            encoding.key("the baseline's own speed", marker=_BASELINE, legendgroup="baseline")
        )
    return keys
