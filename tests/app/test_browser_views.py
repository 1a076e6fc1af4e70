"""The viewing pages in a real browser. Most tests share one server and its made-up rows."""

import itertools
import re
from urllib.parse import parse_qs, urlencode, urlsplit

import pytest

import toolkit as tk
from tests.analysis.rows import refused, row, scored, write_store
from tests.app.browser import chromium
from tests.jobs.waiting import PATIENCE_S, until

expect = pytest.importorskip("playwright.sync_api", reason="needs playwright").expect

from benchmarks.dashboard_browser import MARKS, served, settle  # noqa: E402

pytestmark = pytest.mark.slow

LONG_NAME = "resnet-" + "with-a-very-long-name-" * 8 + "END"
LONG_MESSAGE = "It went wrong <b>here</b>. " * 30 + "Try the remedy."
STEEP = """
import torch


class Steep(torch.nn.Module):
    def forward(self, x):
        return (x.abs() * 1e-3 + 1e-3).reciprocal()


class Model(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Linear(8, 8), Steep(), torch.nn.Linear(8, 2))


def get_inputs():
    return [torch.randn(8, 8)]
"""


def blamed(*causes, **first):
    records = [{"module": name, "type": "Linear", "cause": cause} for name, cause in causes]
    return {"blame": [records[0] | {"responsible": True} | first, *records[1:]]}


def trained(precision, error):
    errors = dict.fromkeys(["loss_error", "grad_error", "update_error"], error)
    steps = [{"step": 1, **errors}, {"step": 2, **errors}, {"step": 3, "loss_error": error}]
    return row(precision=precision, case="net", mode="train", minute=3, details={"steps": steps})


def explained(trial, minute, details):
    again = row(speedup=None, minute=minute, tool="explain", details=details)
    names = ("run_id", "created_at", "tool", "details", "speedup", "latency_ms")
    return trial | {name: again[name] for name in names}


PARTS = [{"segment": 1, "ops": "conv3d x2", "module": "down", "share": 1.0}]
INT8 = scored("openvino", "int8", 4, 0.005, 0.002, case="unet", details={"parts": PARTS})
HEALTHY = row(precision="fp16", case="drifted", error=1e-3)
BROKEN = row(precision="fp16", case="drifted", minute=2, status="inaccurate", error=0.5)
ROWS = [
    scored(case="unet"),
    scored("onnxruntime", "bf16", 2, 0.001, 0.002, case="unet", error=3e-3),
    scored("inductor", "int8", 8, 0.05, 0.002, case="unet", options={"freezing": True}),
    INT8,
    explained(INT8, 1, blamed(("down.1", 2e-2), ("up.0", 1e-3))),
    refused("tensorrt", status="built", case="unet"),
    refused("onnxruntime", "fp16", case="unet"),
    refused("mine", status="error", case=LONG_NAME, message=LONG_MESSAGE),
    row(case=LONG_NAME),
    HEALTHY,
    explained(HEALTHY, 1, blamed(("innocent", 1e-3))),
    BROKEN,
    *(trained(name, 10.0**-n) for name, n in (("fp32", 7), ("amp-bf16", 2), ("amp-fp16", 4))),
]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return write_store(tmp_path_factory.mktemp("views") / "runs.db", *ROWS)


@pytest.fixture(scope="module")
def address(store):
    with served(store) as url:
        yield url


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE_S * 1000)
    with chromium() as opened:
        yield opened.context


@pytest.fixture
def page(browser):
    with browser.new_page() as opened:
        opened.set_viewport_size({"width": 1280, "height": 800})
        problems = []
        opened.on("pageerror", problems.append)
        yield opened
        assert not opened.get_by_test_id("stException").all_inner_texts()
        assert not problems


def query(page):
    found = parse_qs(urlsplit(page.evaluate("location.href")).query)
    return {name: value for name, (value, *_) in found.items()}


def trial_path(trial):
    return "/trial?" + urlencode({"trial": trial["trial_key"], "of": trial["run_id"]})


def part(page, key):
    return page.locator(f".st-key-{key}")


def click_mark(page, mark):
    """Plotly takes a click on what it hovers over, and may draw again meanwhile."""

    def hovers():
        settle(page)
        mark.scroll_into_view_if_needed()
        if box := mark.bounding_box():
            page.mouse.move(0, 0)
            page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2, steps=3)
        return page.locator(".hovertext").count()

    until(hovers)
    page.mouse.down()
    page.mouse.up()


def open_first_row(page):
    """The table is a canvas, so its button is found by its place."""
    expect(page.locator(".stDataFrame tbody td").first).to_have_text("Open")
    settle(page)
    page.locator(".stDataFrame").hover(position={"x": 30, "y": 50})
    page.locator(".stDataFrame").click(position={"x": 34, "y": 52}, delay=50)


def test_the_first_screen_gives_a_choice_and_keeps_failures_apart(page, address):
    page.goto(address)
    expect(part(page, "headline")).to_contain_text(
        "unet: the fastest choice within a drop of 0.01 is openvino int8, at 4.0x (3.9-4.1) the "
        "speed of eager fp32, with dice drop 0.0050 (0.0030 to 0.0070)."
    )
    expect(page.locator(MARKS)).to_have_count(4)
    expect(page.locator(".ytitle")).to_have_text("dice drop from eager fp32")
    expect(page.locator(".ytitle")).to_be_in_viewport()
    expect(part(page, "failures")).to_contain_text("Failed: 2 trials")
    expect(page.locator(".failed .entry > b")).to_have_text(["inaccurate", "error"])
    expect(page.locator(".not-run .entry").first).to_be_hidden()
    page.get_by_text("Cannot run here: 2 trials").click()
    expect(page.locator(".not-run .entry > b")).to_have_text(["built", "unsupported"])


def test_the_page_says_which_parts_of_its_url_it_cannot_read(page, address):
    unread = {"budget": "0,0001", "metric": "eror", "table": "x", "page": "two", "bakend": "eager"}
    page.goto(f"{address}/?{urlencode(unread)}")
    for name, value in unread.items():
        expect(part(page, "notices")).to_contain_text(f"{name}={value} is not used")
    expect(part(page, "headline")).to_contain_text("within an error of 0.01")


def test_a_precision_in_the_legend_hides_its_marks_and_brings_them_back(page, address):
    page.goto(address)
    expect(page.locator(MARKS)).to_have_count(4)
    for name, left in (("int8", 2), ("onnxruntime", 1), ("int8", 3)):
        settle(page)
        page.locator(".legend .traces").filter(has_text=name).locator(".legendtoggle").click()
        expect(page.locator(MARKS)).to_have_count(left)


@pytest.mark.parametrize(
    ("path", "target"),
    [
        ("/?cases=9&table=all&case=unet", MARKS),
        ("/matrix?value=speedup&case=unet", ".textpoint"),
        ("/compare?old=run0&new=run2", None),
    ],
)
def test_back_from_a_trial_returns_to_the_same_view(page, address, path, target):
    page.goto(f"{address}/scaling")
    page.goto(address + path)
    if target:
        click_mark(page, page.locator(target).first)
    else:
        open_first_row(page)
    expect(part(page, "verdict")).to_contain_text("eager fp")
    page.go_back()
    expect(page).to_have_url(address + path)
    expect(part(page, "verdict")).to_have_count(0)
    settle(page)
    page.go_back()
    expect(page).to_have_url(f"{address}/scaling")


def test_the_table_is_in_the_url_and_long_texts_can_be_read(page, address):
    page.goto(address)
    entry = page.locator(".entry").filter(has_text=LONG_NAME)
    entry.get_by_text("more", exact=True).click()
    expect(entry.get_by_text("Try the remedy.")).to_have_text(LONG_MESSAGE)
    page.get_by_role("radio", name="Failed").click()
    until(lambda: query(page) == {"table": "failed"})
    page.reload()
    expect(page.get_by_role("radio", name="Failed")).to_be_checked()
    page.get_by_text("Show long texts in full").click()
    line = page.locator(".in-full tr").filter(has_text=LONG_NAME)
    cell = line.get_by_text(LONG_MESSAGE)
    assert cell.evaluate("cell => cell.scrollWidth <= cell.clientWidth")
    line.get_by_role("link", name="Open").click()
    expect(part(page, "verdict")).to_contain_text("mine fp32 raised")


def test_a_trial_shows_its_layers_and_segments_and_the_report_has_them(page, address, tmp_path):
    page.goto(address + trial_path(INT8))
    expect(part(page, "diagnosis")).to_have_text("Quantising costs the most in down.1.")
    expect(part(page, "table_layers").locator("tbody td:first-child")).to_have_text(
        ["down.1", "up.0"]
    )
    expect(part(page, "table_parts")).to_contain_text("conv3d x2")
    settle(page)
    with page.expect_download() as download:
        page.get_by_role("button", name="Report of this case").first.click()
    download.value.save_as(report := tmp_path / "report.html")
    page.goto(report.as_uri())
    expect(page.locator(".headline")).to_have_text("Quantising costs the most in down.1.")
    chart = page.locator(".chart").filter(has_text="dice drop from")
    expect(chart.locator(MARKS)).to_have_count(4)
    chart.locator(".legend .traces").filter(has_text="int8").locator(".legendtoggle").click()
    expect(chart.locator(MARKS)).to_have_count(2)


def test_a_failure_does_not_get_the_explanation_of_a_healthy_run(page, address):
    page.goto(address + trial_path(HEALTHY))
    expect(part(page, "diagnosis")).to_contain_text("innocent")
    page.goto(address + trial_path(BROKEN))
    expect(page.get_by_text("Environment")).to_be_visible()
    assert "innocent" not in page.locator(".stMain").inner_text()


def test_the_drift_is_a_click_away_and_shows_every_precision(page, address):
    def shows_all_precisions():
        chart = page.locator(".js-plotly-plot").filter(has_text=": loss")
        expect(chart.locator(".legendtext")).to_have_text(["eager", "fp32", "amp-fp16", "amp-bf16"])
        expect(chart.locator(".xtick")).to_have_text(["1", "2", "trained"])
        expect(chart.locator(".x2tick")).to_have_text(["1", "2"])

    page.goto(f"{address}/?run=run3")
    page.get_by_role("link", name="See how training drifts").click()
    shows_all_precisions()
    page.goto(address + trial_path(ROWS[-1]))
    shows_all_precisions()


def overlap(a, b):
    across = min(a["right"], b["right"]) - max(a["left"], b["left"])
    return across > 2 and min(a["bottom"], b["bottom"]) - max(a["top"], b["top"]) > 2


@pytest.mark.parametrize(
    "path", ["/?metric=error&cases=4", "/matrix", "/scaling", "/compare?old=run0&new=run2"]
)
def test_on_a_phone_no_text_of_a_chart_is_cut_off_or_covered(page, address, path):
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(address + path)
    chart = page.locator(".stMain .js-plotly-plot:visible").first
    until(lambda: chart.evaluate("chart => chart.layout?.dragmode === false"))
    settle(page)
    texts = chart.locator(
        ".legendtext, .annotation-text, .textpoint, [class$=tick], text[class$=title]"
    )
    boxes = texts.evaluate_all(
        "all => all.map(e => ({text: e.textContent, ...e.getBoundingClientRect().toJSON()}))"
    )
    boxes = [box for box in boxes if box["text"]]
    assert len(boxes) > 8
    assert not [box["text"] for box in boxes if box["left"] < 14 or box["right"] > 376]
    assert not [
        (a["text"], b["text"]) for a, b in itertools.combinations(boxes, 2) if overlap(a, b)
    ]


def test_a_link_and_a_trial_outlast_new_rows_and_explain_names_the_line(page, tmp_path):
    (case := tmp_path / "steep.py").write_text(STEEP)
    with served(store := tmp_path / "runs.db") as address:
        page.goto(address)
        expect(part(page, "headline")).to_contain_text(re.compile("models/.* within a drop of"))
        sentence, link = part(page, "headline").inner_text(), page.evaluate("location.href")
        options = {"mode": "backward", "device": "cpu", "timing_budget": 0.05}
        tk.sweep(case, "eager", "fp16", store=store, progress=False, **options)
        page.goto(link)
        expect(part(page, "headline")).to_have_text(sentence, use_inner_text=True)
        page.get_by_role("link", name="See your own").click()
        page.get_by_role("link", name="eager fp16").click()

        page.get_by_role("button", name="Explain this trial").first.click()
        expect(page.get_by_role("button", name="Cancel")).to_be_visible()
        # This row adds the threads to every label in the list of trials.
        write_store(store, row(case="steep", threads=2))
        expect(part(page, "diagnosis")).to_contain_text("An overflow starts in 1 (Steep)")
        expect(part(page, "diagnosis")).to_contain_text(f"{case}:7: return (x.abs()")
        expect(part(page, "diagnosis").get_by_text("An overflow")).to_be_in_viewport()
        settle(page)
        page.get_by_role("radio", name="Your store").click()
        page.get_by_role("combobox", name="Precision").click()
        page.get_by_role("option", name="fp16").click()
        until(lambda: query(page).get("precision") == "fp16")
        settle(page)
        expect(part(page, "verdict")).to_contain_text("eager fp16 is wrong")
