"""Builds the HTML of the report. Text enters only through functions that escape it."""

import base64
import hashlib
import html
from collections.abc import Iterable, Mapping, Sequence

import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from toolkit.base.texts import visible, visible_lines
from toolkit.plots.legend_script import LEGEND_SCRIPT

_NUMBERS: tuple[str, ...] = ("speed-up", "95% interval", "latency (ms)", "error", "error budget")
_NUMBERS += ("drop budget", "score", "drop", "drop's interval")
_UNBROKEN = ("choice", "status", "term")
_STYLE = """
:root {color-scheme: light dark; --rule: #7f869140; --faint: #5b616b}
@media (prefers-color-scheme: dark) {:root {--faint: #a9afb9}}
body {font: 15px/1.5 system-ui, sans-serif; max-width: 1320px; margin: auto; padding: 16px 32px}
h2 {margin: 2em 0 0; padding-top: 1em; border-top: 2px solid var(--rule)}
h3 {margin: 1.8em 0 0.4em}
p {margin: 0.4em 0}
.note {color: var(--faint); font-size: 14px}
.table {overflow-x: auto}
table {border-collapse: collapse; width: 100%; font-size: 13px}
th {white-space: nowrap}
th, td {padding: 3px 10px; text-align: left; vertical-align: top}
td {border-top: 1px solid var(--rule); overflow-wrap: break-word; max-width: 40vw}
td:empty:first-child {border: none}
.number {text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums}
.unbroken {white-space: nowrap; max-width: none}
pre {overflow-x: auto; font-size: 12px}
.headline {font-size: 17px; font-weight: 600}
.modebar-container {top: auto !important; bottom: 28px}
.chart {min-width: 760px}
h4 {margin: 1.2em 0 0.2em}
details {margin: 1.2em 0}
summary {cursor: pointer; font-weight: 600}
"""
_DRAW = (
    LEGEND_SCRIPT
    + """
const dark = matchMedia("(prefers-color-scheme: dark)").matches;
const config = {
  displaylogo: false, responsive: true, showSendToCloud: false,
  modeBarButtonsToRemove: ["select2d", "lasso2d", "sendChartToCloud"],
};
for (const chart of document.querySelectorAll(".chart")) {
  const {data, layout} = JSON.parse(chart.previousElementSibling.textContent);
  layout.paper_bgcolor = layout.plot_bgcolor = "rgba(0,0,0,0)";
  if (dark) layout.font = {...layout.font, color: "#e6e8eb"};
  Plotly.newPlot(chart, data, layout, config).then(followLegend);
}
"""
)


def document(parts: Iterable[str]) -> str:
    body = "\n".join(parts)
    scripts = [get_plotlyjs(), _DRAW] if 'class="chart"' in body else []
    # The browser then runs no other script and fetches nothing, whatever a name holds.
    allowed = " ".join(f"'sha256-{_digest(script)}'" for script in scripts) or "'none'"
    policy = (
        f"default-src 'none'; script-src {allowed}; style-src 'unsafe-inline'; img-src data: blob:"
    )
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>opgauge report</title>
<style>{_STYLE}</style>
</head>
<body>
{body}
{"".join(element("script", script) for script in scripts)}
</body>
</html>
"""


def element(tag: str, *markup: str, **attributes: str) -> str:
    settings = "".join(f' {name}="{html.escape(v)}"' for name, v in attributes.items() if v)
    return f"<{tag}{settings}>{''.join(markup)}</{tag}>"


def text(tag: str, content: str, style: str = "", href: str = "") -> str:
    return element(tag, html.escape(visible(content)), href=href, **{"class": style})


def preformatted(content: str) -> str:
    return element("pre", html.escape(visible_lines(content)))


def folded(summary: str, *markup: str) -> str:
    return element("details", text("summary", summary), *markup)


def table(records: Sequence[Mapping[str, str]]) -> str:
    styles = {n: "number" * (n in _NUMBERS) + "unbroken" * (n in _UNBROKEN) for n in records[0]}
    head = element("tr", *(text("th", name, style) for name, style in styles.items()))
    lines = (
        element("tr", *(text("td", record[name], style) for name, style in styles.items()))
        for record in records
    )
    whole = element("table", element("thead", head), element("tbody", *lines))
    return element("div", whole, **{"class": "table"})


def chart(figure: go.Figure) -> str:
    data = figure.to_json().replace("<", "\\u003c")
    place = element("div", style=f"height: {figure.layout.height}px", **{"class": "chart"})
    script = element("script", data, type="application/json")
    return element("div", script, place, **{"class": "table"})


def _digest(script: str) -> str:
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
