"""The dashboard's tables, with the digits that the command line prints."""

import math
from typing import Any

import pandas as pd
import streamlit as st

from toolkit.analysis import wording
from toolkit.analysis.answers import Answer
from toolkit.analysis.groups import titles
from toolkit.analysis.wording import Row, visible

_ROW_PX, _HEADER_PX = 30, 37
_CHARACTER_PX, _PADDING_PX, _WIDEST_PX = 7, 20, 480
_FITTED = ["case", "choice", "caveats", "backend", "status", "marks"]
# Styling takes seconds beyond this many rows.
_MOST_STYLED = 5000
_NUMBERS = ("error", "latency (ms)", "speed-up")


def fastest(answers: list[Answer]) -> None:
    records = [
        {
            "case": answer.title,
            "choice": wording.choice_label(row) if (row := answer.row) else "none",
            "speed-up": wording.speedup_text(row) if row else "",
            "95% interval": wording.interval_text(row) if row else "",
            "error": wording.error_text(row["error"]) if row else "",
            "latency (ms)": wording.latency_text(row) if row else "",
            "caveats": "; ".join(answer.caveats),
        }
        for answer in answers
    ]
    _table(records, most_rows=6.5)


def trials(rows: pd.DataFrame) -> None:
    names = titles(rows)
    records = [
        {"case": names[row["group"]], **_measurement(row), "marks": ", ".join(wording.marks(row))}
        | {name: visible(row[name]) for name in ("message", "kernels")}
        for row in rows.sort_values("group", kind="stable").to_dict("records")
    ]
    picked = _table(records, 14.5, selectable=True)
    # The filters may have shortened the table since a row was picked.
    if picked and picked[0] < len(records):
        record = records[picked[0]]
        with st.container(border=True):
            st.text(f"{record['case']}, {record['backend']} {record['precision']}")
            for name in ("message", "kernels"):
                st.caption(name.capitalize())
                st.text(record[name] or "none")
    else:
        st.caption("Tick a row to read its message and kernels in full.")


def shapes(details: pd.DataFrame, rows: pd.DataFrame) -> None:
    names = titles(rows)
    owners = {(row["run_id"], row["trial_key"]): row for row in rows.to_dict("records")}
    records = []
    for detail in details.fillna({"inconclusive": False}).to_dict("records"):
        owner = owners[detail["run_id"], detail["trial_key"]]
        row = owner | detail
        place = {"case": names[row["group"]], "shape": row["shape"], "point": row["point"]}
        notes = wording.marks(row) + [f"trial: {owner['status']}"] * (owner["status"] != "ok")
        records.append(place | _measurement(row) | {"marks": ", ".join(notes)})
    _table(records, most_rows=14.5)


def _measurement(row: Row) -> dict[str, str]:
    return {
        "backend": wording.backend_label(row),
        "precision": row["precision"],
        "status": row["status"],
        "error": wording.error_text(row["error"]),
        "latency (ms)": wording.latency_text(row),
        "speed-up": wording.speedup_text(row),
        "95% interval": wording.interval_text(row),
    }


def _table(records: list[dict[str, str]], most_rows: float, selectable: bool = False) -> list[int]:
    """Show the records, and give the positions of the picked ones.

    A half row at the bottom shows that the table scrolls.
    """
    frame = pd.DataFrame(records)
    # Streamlit sizes a column from a sample of its cells, which would cut the rare long status.
    widths = {
        name: st.column_config.Column(width=_width([name, *frame[name]]))
        for name in frame.columns.intersection(_FITTED)
    }
    options: dict[str, Any] = {
        "hide_index": True,
        "placeholder": "",
        "column_config": widths,
        "row_height": _ROW_PX,
        "height": _HEADER_PX + round(_ROW_PX * min(len(frame), most_rows)),
    }
    if selectable:
        options |= {"on_select": "rerun", "selection_mode": "single-row"}
    event: Any = st.dataframe(_sortable(frame) if len(frame) <= _MOST_STYLED else frame, **options)
    return list(event.selection.rows) if selectable else []


def _width(texts: list[str]) -> int:
    return min(_WIDEST_PX, _PADDING_PX + round(_CHARACTER_PX * max(map(len, texts))))


def _sortable(frame: pd.DataFrame) -> Any:
    """Numbers, so that a click on a header sorts them rightly, shown as the text they came from."""
    formats: Any = {name: {_number(text): text for text in frame[name]}.get for name in _NUMBERS}
    numbers = frame.assign(**{name: frame[name].map(_number) for name in _NUMBERS})
    return numbers.style.format(formats, na_rep="")


def _number(text: str) -> float:
    return float(text.removesuffix("x")) if text else math.nan
