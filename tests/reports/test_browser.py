"""The HTML report in Chromium."""

import json
import re
import shutil
from dataclasses import replace

import pytest

from mobilefit import api
from mobilefit.reports.privacy import ReportOptions
from mobilefit.reports.writer import write_report
from tests.reports import synthetic_results

INJECTION_NAME = "<img src=x onerror=alert(1)>"
NUMBER = re.compile(r"(?<![\w.#])(\d[\d,]*(?:\.\d+)?)(?:\s(MB|kB|M)\b)?")
SCALES = {"MB": 1e6, "M": 1e6, "kB": 1e3, "": 1}


@pytest.fixture(scope="module")
def browser():
    sync_api = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed")
    executable = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not executable:
        pytest.skip("Chromium is not on PATH")
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture
def page_opener(browser):
    """Opens a page, and asserts at teardown that it made no request and raised no error or dialog."""
    page, unexpected_events = browser.new_page(), []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda event_data: unexpected_events.append(str(event_data)))
    page.on("request", lambda request: request.is_navigation_request() or unexpected_events.append(request.url))

    def open_page(path, width=1400, scheme="light"):
        page.set_viewport_size({"width": width, "height": 900})
        page.emulate_media(color_scheme=scheme)
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert unexpected_events == []


@pytest.fixture
def run_report(tmp_path):
    targets = (
        synthetic_results.create_target(),
        synthetic_results.create_target(
            INJECTION_NAME, latencies_ms=(100.0, 31.0, 17.0), source="published", top1=81.3
        ),
    )
    return write_report(synthetic_results.create_result(*targets), tmp_path / "run", ReportOptions(images=True))


@pytest.fixture
def comparison_report(tmp_path):
    for number in range(7):
        target = synthetic_results.create_target(latencies_ms=(20.0, 19.0, 4.1 + number), top1=80.3 + number * 1.7)
        write_report(
            replace(synthetic_results.create_result(target), model=f"net_{'abcdefg'[number]}"),
            tmp_path / f"run_{number}",
        )
    api.report(sorted(tmp_path.glob("run_*")), out=tmp_path / "all.html", budget=7.5)
    return tmp_path / "all.html"


@pytest.mark.parametrize(("width", "scheme"), [(390, "dark"), (1400, "light")])
def test_charts_and_images_render_inside_viewport(page_opener, run_report, width, scheme):
    page = page_opener(run_report, width, scheme)
    assert page.evaluate("document.documentElement.scrollWidth") == width
    background = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert (int(re.search(r"\d+", background)[0]) < 128) == (scheme == "dark")
    assert page.locator("img").evaluate_all("all => all.map(image => image.naturalWidth)") == [128, 128]
    assert page.locator(".card h2").all_text_contents() == ["board", INJECTION_NAME]
    for section in ("trade-offs", "search", "netadapt", "predictions"):
        plot = page.locator(f"#{section} .plot").first
        frame, point = plot.bounding_box(), plot.locator("circle").last.bounding_box()
        assert point["width"] > 4
        assert 0 < point["x"] - frame["x"] < frame["width"]
        assert 0 < point["y"] - frame["y"] < frame["height"]


def test_plot_point_position_matches_axes(page_opener, run_report):
    plot = page_opener(run_report).locator("#trade-offs .plot").first

    def get_center(locator):
        box = locator.bounding_box()
        return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2

    x, y = get_center(plot.locator(".ring"))
    left, right, low, high = (get_center(plot.get_by_text(tick, exact=True)) for tick in ("0", "20", "84", "92"))
    assert 20 * (x - left[0]) / (right[0] - left[0]) == pytest.approx(5.5, abs=0.1)
    assert 84 + 8 * (y - low[1]) / (high[1] - low[1]) == pytest.approx(87.92, abs=0.1)


def test_table_sorts_by_value_with_missing_values_last(page_opener, run_report):
    page = page_opener(run_report)

    def sort_by_column(title):
        page.get_by_role("button", name=title).click()
        return "".join(page.locator(".models tbody td:first-child").all_text_contents())

    assert sort_by_column("Latency") == "326154"
    assert sort_by_column("Latency") == "451623"
    assert sort_by_column("Top-1") == "631425"
    assert sort_by_column("Top-1") == "143625"
    assert sort_by_column("Size") == "362514"
    assert sort_by_column("Model") == "361425"
    assert page.locator("[aria-sort]").all_text_contents() == ["Model"]


def test_table_filter_matches_all_words(page_opener, comparison_report):
    page = page_opener(comparison_report)
    page.get_by_label("Filter the models").fill("NET_C int8")
    assert page.locator(".models tbody tr:visible td:first-child").all_text_contents() == ["8", "9"]


def test_print_expands_all_details(page_opener, run_report):
    page = page_opener(run_report)
    page.evaluate(
        "addEventListener('beforeprint', "
        "() => window.closedCount = document.querySelectorAll('details:not([open])').length)"
    )
    assert page.pdf().startswith(b"%PDF")
    assert page.evaluate("window.closedCount") == 0
    assert page.locator("details:not([open])").count() == 4


def extract_numbers(value):
    if isinstance(value, dict):
        return extract_numbers([item for key, item in value.items() if key != "thumbnail"])
    if isinstance(value, list):
        return [number for item in value for number in extract_numbers(item)]
    if isinstance(value, str):
        return [float(digits.replace(",", "")) for digits, _ in NUMBER.findall(value)]
    return [] if value is None else [value]


@pytest.mark.parametrize("fixture_name", ["run_report", "comparison_report"])
def test_displayed_numbers_match_rounded_json_values(page_opener, fixture_name, request):
    path = request.getfixturevalue(fixture_name)
    page = page_opener(path)
    # Derived in the report: the stage sums, the prediction error, and probabilities as percentages.
    expected_numbers = [
        *extract_numbers(json.loads(path.with_suffix(".json").read_text())),
        1.25 + 0.37,
        33.3e6,
        2.0,
        83,
        57,
    ]
    page.locator(".tick, .ordinal, .lead, h1, .models td:first-child").evaluate_all(
        "all => all.forEach(e => e.remove())"
    )
    text = page.evaluate("""() => {
        const walker = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT), parts = [];
        while (walker.nextNode()) parts.push(walker.currentNode.data);
        return parts.join(" ");
    }""")
    displayed_numbers = NUMBER.findall(
        re.sub(r"95% interval|Top-1|\d+\N{MULTIPLICATION SIGN}\d+\N{MULTIPLICATION SIGN}\d+", "", text)
    )
    assert len(displayed_numbers) > 200
    for digits, unit in set(displayed_numbers):
        half_step = 0.5001 * 10 ** -len(digits.partition(".")[2])
        value = float(digits.replace(",", ""))
        assert any(abs(number / SCALES[unit] - value) <= half_step for number in expected_numbers), f"{digits} {unit}"
