"""Take a screenshot of a report with Playwright and the system's Chromium.

python benchmarks/screenshot.py OUT/report.html docs/images/report.png
"""

import argparse
import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--width", type=int, default=1400)
    parser.add_argument("--dark", action="store_true")
    parser.add_argument("--last-element", default="#trade-offs", help="CSS selector of the last element to include")
    arguments = parser.parse_args()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(
            viewport={"width": arguments.width, "height": 900}, color_scheme="dark" if arguments.dark else "light"
        )
        page.goto(arguments.page.resolve().as_uri())
        bottom = page.locator(arguments.last_element).evaluate("element => element.getBoundingClientRect().bottom")
        area = {"x": 0, "y": 0, "width": arguments.width, "height": bottom + 32}
        page.screenshot(path=arguments.output, full_page=True, clip=area)


if __name__ == "__main__":
    main()
