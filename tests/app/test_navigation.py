"""What only a browser has: the address bar, its Back button, and clicks on a chart."""

from urllib.parse import parse_qs, urlsplit

import pytest

from tests.analysis.rows import row, write_store

pytestmark = pytest.mark.slow
HOSTILE = "<img src=x onerror=alert(1)> **b** [a](b)"


def test_filters_follow_the_user_and_clicks_open_trials(tmp_path):
    expect = pytest.importorskip("playwright.sync_api", reason="needs playwright").expect
    from benchmarks.dashboard_browser import MARKS, served, settle, tab

    rows = [row(case=HOSTILE), row("inductor", "bf16", 3, 1e-2, case=HOSTILE)]
    rows += [row("mine", speedup=None, error=None, status="crash", case=HOSTILE, message=HOSTILE)]
    expect.set_options(timeout=120_000)
    with served(write_store(tmp_path / "runs.db", *rows)) as address, tab() as page:

        def query():
            return parse_qs(urlsplit(page.url).query)

        def click(mark):
            settle(page)
            box = mark.bounding_box()
            page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2, steps=3)
            expect(page.locator(".hovertext")).to_contain_text("inductor bf16")
            page.mouse.down()
            page.mouse.up()
            expect(page.locator(".st-key-verdict")).to_contain_text("inductor bf16 is correct")

        assert "PlotlyChart" in page.goto(f"{address}/?budget=1e-1").headers["link"]
        expect(page.locator(MARKS)).to_have_count(2)
        expect(page.locator(".entry p")).to_have_text(HOSTILE)
        assert page.locator(".stMain img").count() == 0

        page.get_by_role("combobox", name="Backend").click()
        page.get_by_role("option", name="inductor").click()
        page.keyboard.press("Escape")
        expect(page.locator(MARKS)).to_have_count(1)
        filters = {"budget": ["1e-1"], "backend": ["inductor"]}
        assert query() == filters

        click(page.locator(MARKS))
        assert query() == filters | {"trial": [rows[1]["trial_key"]], "of": ["run0"]}
        page.go_back()
        expect(page.locator(".st-key-failures")).to_be_visible()
        expect(page.locator(MARKS)).to_have_count(1)
        assert query().items() >= filters.items()

        page.get_by_role("link", name="Matrix").click()
        expect(page.locator(".textpoint")).to_have_text(["ok"])
        expect(page.locator(".st-key-backend")).to_contain_text("inductor")
        assert query() == filters
        click(page.locator(".textpoint"))

        page.get_by_role("button", name="Clear the filters").click()
        expect(page.locator(".st-key-backend")).not_to_contain_text("inductor")
        settle(page)
        page.get_by_role("link", name="Trade-offs").click()
        page.get_by_role("link", name="mine fp32").click()
        expect(page.locator(".st-key-verdict")).to_contain_text("mine fp32 crashed")
