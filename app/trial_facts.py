"""Draws the parts of the Trial page that are words and numbers."""

import math
from typing import Any

import pandas as pd
import result_tables
import source
import streamlit as st

from toolkit.analysis import score_wording, wording
from toolkit.analysis.commands import deploy_line, repeat_command
from toolkit.analysis.wording import Row, json_value
from toolkit.base.rows import FAILURES, STATUSES
from toolkit.base.texts import visible
from toolkit.store.schema import TRIALS

_COMPILING = (
    *("quantisation", "calibration"),
    *("compiles", "recompiles", "graph_breaks", "fallbacks", "cache_hit", "first_call_ms"),
    *("device_ms", "bound", "roofline_share", "exporter", "opset", "tf32", "artifact"),
)
_PLACE = ("machine", "host", "device", "threads", "mode", "distribution", "seed", "baseline")
_ORIGIN = ("created_at", "tool", "run_id", "trial_key")


def has_result(row: Row) -> bool:
    return not math.isnan(row["error"])


def status(row: Row) -> None:
    name = row["status"] if row["status"] in STATUSES else "unknown"
    colour: Any = "red" if name in FAILURES else "blue" if name == "ok" else "gray"
    with st.container(horizontal=True, vertical_alignment="center"):
        st.badge(name.replace("_", " "), color=colour)
        place = wording.conditions(pd.DataFrame([row]))[0]
        st.text(visible(f"{row['case']}, {row['mode']}, on {place}"), width="stretch")


def numbers(row: Row) -> None:
    latency = wording.latency_text(row)
    values = {
        "speedup": ("Speed-up", wording.speedup_text(row) * (row["status"] == "ok")),
        "latency_ms": ("Latency", latency and f"{latency} ms"),
        "score": ("Score", score_wording.score_text(row["score"])),
        "score_drop": ("Score drop", score_wording.drop_text(row)),
        "error": ("Error", wording.error_text(row["error"])),
        "excess": ("Excess", wording.excess_text(row["excess"])),
        "segments": ("Segments", _text(row["segments"])),
        "offloaded_share": ("Offloaded", _share(row["offloaded_share"])),
        "compile_s": ("Compile time", _text(row["compile_s"], " s")),
        "peak_memory_mb": ("Peak memory", _text(row["peak_memory_mb"], " MiB")),
    }
    with st.container(horizontal=True):
        for column, (label, text) in values.items():
            if text:
                st.metric(label, text, help=TRIALS[column].meaning)


def commands(row: Row) -> None:
    line = deploy_line(row)
    repeat, *deploy = st.columns(2 if line else 1)
    repeat.markdown("##### Repeat it")
    if command := repeat_command(row, source.store_path()):
        repeat.code(visible(command), language="bash", wrap_lines=True)
        if row["family"] == "file":
            repeat.caption(
                "It is the same trial while the file is unchanged."
                + " Run it in the file's folder." * (not row["target"])
            )
    else:
        repeat.info(
            "No command repeats this trial, as its case was a Python object. Pass that to "
            "`tk.sweep` again, or put the model in a case file."
        )
    if line:
        deploy[0].markdown("##### Deploy it")
        deploy[0].code(line, wrap_lines=True)


def segments(records: pd.DataFrame) -> None:
    """List the parts of a split model in the order in which they run."""
    result_tables.heading("Segments, and what PyTorch runs", "parts", records.copy)
    cells = [
        {
            "runs in": "PyTorch" if pd.isna(part["segment"]) else f"segment {part['segment']:.0f}",
            "ops": part["ops"],
            "module": part["module"],
            "share of FLOPs": _share(part["share"]),
            "reason": part["reason"],
        }
        for part in records.to_dict("records")
    ]
    result_tables.table(cells, [], "parts")


def _share(value: float) -> str:
    """Rounding must not turn some into none, or most into all."""
    if math.isnan(value):
        return ""
    return "<0.1%" if 0 < value < 0.001 else ">99.9%" if 0.999 < value < 1 else f"{value:.1%}"


def kernels(row: Row) -> None:
    st.markdown("##### What ran")
    if row["kernels"]:
        st.code(visible(row["kernels"]), language=None, wrap_lines=True)
    else:
        st.caption("No kernel was recorded.")
    _facts({name: row[name] for name in _COMPILING}, "compiling")
    st.markdown("##### The case")
    # Parameters are shown as text, since a rounded one would describe another case.
    params = json_value(row["params"], dict)
    texts = {name: str(value) for name, value in params.items() if value is not None}
    _facts({name: row[name] for name in ("metric", "examples")} | texts, "params")


def environment(row: Row) -> None:
    values = {name: row[name] for name in _PLACE} | json_value(row["versions"], dict)
    _facts(values | {name: row[name] for name in _ORIGIN}, "environment")


def _facts(values: dict[str, Any], key: str) -> None:
    # A flag that a backend never set reads as false, which says nothing.
    texts = {
        name: _text(value)
        for name, value in values.items()
        if name not in TRIALS or value is not False
    }
    if cells := [{"name": name, "value": text} for name, text in texts.items() if text]:
        result_tables.table(cells, [], key, most_rows=len(cells))


def _text(value: Any, unit: str = "") -> str:
    if pd.isna(value) is True:
        return ""
    if isinstance(value, pd.Timestamp):
        return f"{value:%Y-%m-%d %H:%M:%S} UTC"
    return (f"{float(f'{value:.3g}'):g}" if isinstance(value, float) else str(value)) + unit
