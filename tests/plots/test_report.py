import json
from html.parser import HTMLParser

import pandas as pd
import pytest

from tests.analysis.rows import SHOWN_TRACEBACK, TRACEBACK, frame, refused, row
from tests.app.browser import chromium
from toolkit.plots import report
from toolkit.plots.report import html_report

HOSTILE = '</script><img src=x onerror="document.title=1"><!-- & $x$'


class Page(HTMLParser):
    """The tags, and for each section its heading, table rows and figures."""

    def __init__(self, markup):
        super().__init__()
        self.tags, self.sections, self.text, self._open = [], [], "", (None, {})
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self._open = (tag, dict(attributes))
        self.tags.append(self._open)
        if tag == "section":
            self.sections.append({"rows": [], "figures": []})
        elif tag == "tr":
            self.sections[-1]["rows"].append([])

    def handle_endtag(self, tag):
        self._open = (None, {})

    def handle_data(self, data):
        tag, attributes = self._open
        if tag == "h2":
            self.sections[-1]["heading"] = data
        elif tag == "td":
            self.sections[-1]["rows"][-1].append(data)
        elif attributes.get("type") == "application/json":
            self.sections[-1]["figures"].append(json.loads(data))
        if tag not in ("script", "style"):
            self.text += data + "\n"


def starting(section, *cells):
    return [line for line in section["rows"] if line[: len(cells)] == list(cells)]


def plotted(section):
    traces = section["figures"][0]["data"]
    return sorted(x for trace in traces if "error_x" in trace for x in trace["x"])


def test_each_machine_has_its_own_answers_and_chart():
    rows = [
        row(),
        row("inductor", speedup=2),
        row(machine="B"),
        row("fused", "fp32", 5, machine="B"),
    ]
    first, second = Page(html_report(frame(*rows))).sections
    assert (first["heading"], second["heading"]) == ("Test CPU, cpu, 1 thread", "B, cpu, 1 thread")
    assert starting(first, "conv", "any", "inductor fp32", "2.00x")
    assert starting(second, "conv", "any", "fused fp32")
    assert (plotted(first), plotted(second)) == ([1, 2], [1, 5])


def test_a_tighter_budget_is_listed_where_it_changes_the_answer():
    rows = [row(error=1e-4), row("inductor", "bf16", 3, 5e-3)]
    (section,) = Page(html_report(frame(*rows))).sections
    assert [line[:3] for line in section["rows"][1:4]] == [
        ["conv", "any", "inductor bf16"],
        ["1e-03", "eager fp32", "1.00x"],
        ["1e-05", "none", "2 over the error budget"],
    ]


def test_failures_are_listed_and_never_recommended():
    rows = [
        row(),
        row("inductor", speedup=7),
        row("inductor", speedup=9, minute=1, status="inaccurate", message="Too far off."),
        refused("fused", status="crash", message="It died."),
        refused("onnxruntime", message="No such op."),
    ]
    page = Page(html_report(frame(*rows)))
    (section,) = page.sections
    assert starting(section, "conv", "any", "eager fp32")
    assert starting(section, "conv", "inductor fp32", "inaccurate", "1.0e-07", "Too far off.")
    assert starting(section, "conv", "fused fp32", "crash", "It died.")
    assert starting(section, "conv", "onnxruntime fp32", "unsupported", "No such op.")
    assert "leaves out 1 row" in page.text


def hostile():
    names = dict.fromkeys(("case", "machine", "message", "distribution"), HOSTILE)
    names |= {"versions": json.dumps({HOSTILE: HOSTILE}), "compile_s": 1.0, "baseline_ms": 1.0}
    return frame(row(HOSTILE, speedup=2, **names), refused("a", HOSTILE, "error", **names), row())


def test_a_traceback_is_shown_once_and_as_text():
    rows = [refused(name, status="error", traceback=TRACEBACK) for name in "ab"]
    page = Page(html_report(frame(*rows)))
    assert page.text.count(f"conv, a fp32; conv, b fp32\n{SHOWN_TRACEBACK}") == 1
    assert "img" not in dict(page.tags)


def test_names_stay_text_and_nothing_is_linked():
    page = Page(html_report(hostile()))
    assert starting(page.sections[0], HOSTILE, f"a {HOSTILE}", "error", HOSTILE)
    for tag, attributes in page.tags:
        assert tag != "img" and "src" not in attributes
        assert attributes.get("href", "#").startswith(("#", "data:"))


@pytest.mark.parametrize(
    ("df", "words"),
    [
        (pd.DataFrame(), "no trials"),
        (frame(refused("tensorrt", status="built")), "1 built"),
        (pd.DataFrame({"status": ["ok"], "speedup": [2.0], "error": [0.0]}), "unnamed machine"),
    ],
)
def test_a_sparse_frame_still_makes_a_page(df, words):
    assert words in Page(html_report(df)).text


def test_a_shortened_table_says_so(monkeypatch):
    monkeypatch.setattr(report, "MOST_ROWS", 2)
    rows = [refused(name, status="error") for name in "abc"]
    assert "the last 2 of 3 rows" in Page(html_report(frame(*rows))).text


@pytest.mark.slow
def test_a_browser_draws_it_offline(tmp_path):
    file = tmp_path / "report.html"
    file.write_text(html_report(hostile()), encoding="utf-8")
    with chromium() as page:
        requests, errors = [], []
        page.context.set_offline(True)
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", errors.append)
        page.on("console", lambda line: line.type == "error" and errors.append(line.text))
        page.goto(file.as_uri())
        page.locator(".chart").last.locator(".main-svg").first.wait_for()
        assert page.locator(".chart.js-plotly-plot").count() == page.locator(".chart").count() >= 4
        assert "</script><img" in page.locator(".chart").first.text_content()
        assert (page.title(), errors) == ("opgauge report", [])
        assert [url for url in requests if not url.startswith("data:")] == [file.as_uri()]
