"""Take the manual's screenshot of `mien review`, on the demo clip.

    python benchmarks/review_screenshot.py docs/images/report.png

Needs `chromium` on PATH.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import Page, expect, sync_playwright

import mien
from mien.demo import write_demo_clip


def perform_edits(page: Page) -> None:
    """Name the person, accept three events, check an interval, and stop in a shake."""
    page.click("#edit-people")
    page.keyboard.type("Grace")
    page.get_by_role("button", name="Close").last.click()
    page.select_option("#order", "time")
    for key in "jaaa":
        page.keyboard.press(key)
    page.evaluate("viewer.setRange(0, 4.4)")
    page.click("#check")
    page.locator(".item", has_text="shake").click()
    page.evaluate("viewer.player.show(viewer.selected.onset + 0.2)")
    expect(page.locator("#status")).to_have_text("All edits saved", timeout=60_000)
    page.mouse.move(0, 0)
    page.wait_for_timeout(2000)  # for the frame and the thumbnail


def main() -> None:
    """Analyse the demo clip, and save a screenshot of its review."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output_path", type=Path)
    parser.add_argument("--size", type=int, nargs=2, default=(1366, 768))
    arguments = parser.parse_args()
    width, height = arguments.size
    with tempfile.TemporaryDirectory() as root, sync_playwright() as playwright:
        write_demo_clip(clip := Path(root, "demo.mp4"))
        mien.analyze(clip).save(directory := Path(root, "demo"))
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": width, "height": height})
        with mien.review(directory, open_browser=False, wait=False) as review:
            page.goto(review.address)
            perform_edits(page)
            page.screenshot(path=arguments.output_path)


if __name__ == "__main__":
    main()
