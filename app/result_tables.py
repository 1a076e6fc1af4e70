"""Shows the tables of the dashboard and their downloads, with the command line's digits."""

import functools
import html
import math
from collections.abc import Callable, Sequence
from typing import Any

import address
import browser
import pandas as pd
import streamlit as st
from source import Source

from toolkit.analysis import score_wording, wording
from toolkit.analysis.commands import deploy_line
from toolkit.analysis.comparison_wording import (
    accuracy_text,
    score_text,
    speed_text,
    status_text,
    title_text,
)
from toolkit.analysis.groups import TITLE, complete
from toolkit.analysis.recommendations import Recommendation, recommend
from toolkit.analysis.selection import KEY, Selection
from toolkit.analysis.wording import Row, counted, records
from toolkit.base.rows import STATUSES
from toolkit.base.texts import visible
from toolkit.store import exchange

MOST_ROWS, MOST_RECOMMENDATIONS = 1000, 100
_ROW_PX, _HEADER_PX = 30, 37
_CHARACTER_PX, _PADDING_PX, _WIDEST_PX, _BUTTON_PX = 7, 20, 400, 68
_UNBROKEN_CHARACTERS = 24
_FORMATS = {"latency (ms)": "%g", "speed-up": "%gx", "error": "%.1e", "score": "%g", "drop": "%g"}
Cells = dict[str, Any]


def fastest(
    source: Source, selection: Selection, budget: float | None, metric: str, first: int
) -> None:
    """Show the fastest choices from the case `first` on. The download has those of all cases."""

    def of_all_cases() -> pd.DataFrame:
        rows = pd.DataFrame(map(_recommendation_record, recommend(selection.rows, budget, metric)))
        return rows.merge(source.read(), how="left", on=KEY)

    start = first - first % MOST_RECOMMENDATIONS
    listed = selection.of(selection.groups[start : start + MOST_RECOMMENDATIONS])
    found = recommend(listed, budget, metric)
    scores = any(score_wording.is_scored(pick.row) for pick in found if pick.row)
    cells = [
        {"case": pick.title}
        | (
            {"choice": wording.choice_label(row), **_numbers(row, scores)}
            if row
            else {"choice": "none"}
        )
        | {"caveats": pick.caveats_text, "deploy": deploy_line(row, "; ") if row else ""}
        for pick in found
        for row in [pick.row]
    ]
    table(cells, [pick.row for pick in found], "fastest")
    part = f"Cases {start + 1} to {start + len(found)} of {len(selection.cases)}."
    downloads("fastest", of_all_cases, part if len(found) < len(selection.cases) else "")


def trials(source: Source, selection: Selection, rows: pd.DataFrame, name: str) -> None:
    shown = records(complete(selection.titled(rows.head(MOST_ROWS), sort=False)))
    scores = any(map(score_wording.is_scored, shown))
    cells = [
        {"case": row[TITLE], "choice": wording.choice_label(row), "status": row["status"]}
        | _numbers(row, scores)
        | {"marks": ", ".join(wording.marks(row)), "message": row["message"]}
        for row in shown
    ]
    table(cells, shown, name)
    part = f"The first {len(shown)} of {counted(len(rows), 'trial')}."
    downloads(name, functools.partial(source.in_full, rows), part * (len(shown) < len(rows)))


def shapes(details: pd.DataFrame) -> None:
    """Show the records of a dynamic range."""
    rows = records(complete(details).join(details[["shape", "point"]].reset_index(drop=True)))
    cells = [{n: row[n] for n in ("shape", "point", "status")} | _numbers(row) for row in rows]
    table(cells, [], "shapes")


def changes(comparison: pd.DataFrame) -> None:
    pairs, scores = records(comparison), (comparison["score_change"] != "").any()
    cells = [
        {
            "case": title_text(pair),
            "choice": wording.choice_label(pair),
            "status": status_text(pair),
        }
        | {"accuracy": accuracy_text(pair)}
        | ({"score change": score_text(pair)} if scores else {})
        | {"speed": speed_text(pair), "note": pair["note"]}
        for pair in pairs
    ]
    newest = [{**pair, "run_id": pair["run_id_new"] or pair["run_id_old"]} for pair in pairs]
    table(cells, newest, "comparison")


def glossary() -> None:
    with st.expander("What the statuses and marks mean"):
        terms = STATUSES | wording.MARKS
        st.markdown("\n".join(f"- `{term}`: {meaning}" for term, meaning in terms.items()))


def table(
    cells: list[Cells], rows: Sequence[Row | None], key: str, most_rows: float = 14.5
) -> None:
    """Show a line for each of `cells`, with a button that opens its trial in `rows`."""
    frame = pd.DataFrame(
        {name: visible(value) if type(value) is str else value for name, value in line.items()}
        for line in cells
    )
    urls = [address.trial_url(row["run_id"], row["trial_key"]) if row else "" for row in rows]
    # Streamlit sizes a column from a sample of its cells, which would cut a rare long one.
    widths = {
        name: _PADDING_PX + _CHARACTER_PX * max(len(str(t)) for t in [name, *frame[name].dropna()])
        for name in frame.columns
        if name not in _FORMATS
    }
    place = st.container(key=f"table_{key}")
    widest = min(_WIDEST_PX, (browser.narrow_width() or math.inf) * 2 / 3)
    is_cut = any(width > widest for width in widths.values())
    if is_cut and st.toggle("Show long texts in full", key=f"in_full_{key}"):
        place.html(_wrapping_table(frame, urls))
        return
    columns: dict[str, Any] = {
        name: st.column_config.Column(width=int(min(widest, widths[name])))
        if name in widths
        else st.column_config.NumberColumn(format=_FORMATS[name])
        for name in frame.columns
    }
    if urls:
        frame.insert(0, "trial", ["Open" if url else None for url in urls])
        clicked, opened = f"clicked_{key}", f"opened_{key}"

        def remember() -> None:  # New rows may have moved the others by the next drawing.
            st.session_state[opened] = urls[st.session_state[clicked]["row"]]

        columns["trial"] = st.column_config.ButtonColumn(
            width=_BUTTON_PX, pinned=True, on_click=remember, key=clicked
        )
        if url := st.session_state.pop(opened, ""):
            browser.go(url)
    place.dataframe(
        frame,
        hide_index=True,
        placeholder="",
        column_config=columns,
        row_height=_ROW_PX,
        # A half row at the bottom shows that the table scrolls.
        height=_HEADER_PX + round(_ROW_PX * min(len(frame), most_rows)),
    )


def _wrapping_table(frame: pd.DataFrame, urls: list[str]) -> str:
    """Return the table as HTML, since Streamlit's own cuts each cell at its edge."""

    def cell(name: str, value: Any) -> str:
        text = "" if pd.isna(value) else _FORMATS.get(name, "%s") % value
        style = ' class="long"' * (len(text) > _UNBROKEN_CHARACTERS)
        return f"<td{style}>{html.escape(text)}</td>"

    links = [f"<td>{browser.anchor(url, 'Open') if url else ''}</td>" for url in urls]
    head = "".join(f"<th>{name}</th>" for name in ["trial"] * bool(urls) + list(frame.columns))
    lines = (
        f"<tr>{link}{''.join(cell(str(name), value) for name, value in line.items())}</tr>"
        for link, line in zip(links or [""] * len(frame), records(frame), strict=True)
    )
    return f'<div class="in-full"><table><tr>{head}</tr>{"".join(lines)}</table></div>'


def report(source: Source, rows: pd.DataFrame, label: str = "Report") -> None:
    """Show the button that downloads the HTML report of these trials."""
    st.download_button(
        label,
        functools.partial(source.report, rows),
        "opgauge-report.html",
        "text/html",
        on_click="ignore",
        icon=":material/download:",
        help="One HTML file with the choices, the charts, the failures and their diagnoses.",
    )


def heading(title: str, name: str, rows: Callable[[], pd.DataFrame]) -> None:
    """Show a section's title, with its downloads at the other end of the line."""
    with st.container(horizontal=True, vertical_alignment="center"):
        st.markdown(f"##### {title}", width="stretch")
        with st.container(width="content"):
            downloads(name, rows)


def downloads(name: str, rows: Callable[[], pd.DataFrame], note: str = "") -> None:
    """Show the download buttons. A file is made only when its button is pressed."""
    formats = {
        "CSV": (exchange.csv_bytes, "text/csv"),
        "Parquet": (exchange.parquet_bytes, "application/vnd.apache.parquet"),
    }
    with st.container(horizontal=True, vertical_alignment="center"):
        for label, (write, mime) in formats.items():
            st.download_button(
                label,
                functools.partial(_written, write, rows),
                f"opgauge-{name}.{label.lower()}",
                mime,
                key=f"download_{name}_{label}",
                on_click="ignore",
                type="tertiary",
                icon=":material/download:",
            )
        if note:
            st.caption(f"{note} The files hold all of them.")


def _written(write: Callable[[pd.DataFrame], bytes], rows: Callable[[], pd.DataFrame]) -> bytes:
    return write(rows())


def _recommendation_record(pick: Recommendation) -> Cells:
    row = pick.row
    return {
        "title": pick.title,
        "choice": wording.choice_label(row) if row else "",
        "caveats": pick.caveats_text,
        "deploy": deploy_line(row) if row else "",
        **{name: row[name] if row else "" for name in KEY},
    }


def _numbers(row: Row, scores: bool = False) -> Cells:
    """Round the numbers to their justified digits. They stay numbers, so that they sort."""
    return {
        "speed-up": wording.rounded_speedup(row),
        "95% interval": wording.interval_text(row),
        **(_scores(row) if scores else {}),
        "error": row["error"],
        "latency (ms)": float(wording.latency_text(row) or math.nan),
    }


def _scores(row: Row) -> Cells:
    return {
        "metric": row["metric"],
        "score": float(score_wording.score_text(row["score"]) or math.nan),
        "drop": float(score_wording.drop_text(row) or math.nan),
        "drop's interval": score_wording.drop_interval_text(row),
    }
