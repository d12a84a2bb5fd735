"""Keys and drags in `mien review` save only what was intended. Uses Chromium."""

import pytest
from playwright.sync_api import expect
from support.browser import (
    drag_mouse,
    get_timeline_position,
    open_page,
    press_keys,
    read_saved_events,
    seek_to,
    wait_until_saved,
)

import mien

pytest_plugins = ["support.browser"]
KEYDOWN_SCRIPT = """(options) =>
  document.body.dispatchEvent(new KeyboardEvent("keydown", { ...options, bubbles: true }))"""


def test_keys_work_on_other_layouts_and_after_dialogs(review_page, directory):
    page = review_page
    page.evaluate(KEYDOWN_SCRIPT, {"key": "о", "code": "KeyJ"})  # noqa: RUF001 - Russian
    for key, code, is_shifted, expected_span in [
        ("+", "Digit1", False, 2.5),  # Czech
        ("+", "Digit1", True, 1.25),  # Swiss
        ("-", "Digit6", False, 2.5),  # French
    ]:
        page.evaluate(KEYDOWN_SCRIPT, {"key": key, "code": code, "shiftKey": is_shifted})
        assert page.evaluate("viewer.timeline.axis.span") == pytest.approx(expected_span, abs=0.01)
    page.evaluate(KEYDOWN_SCRIPT, {"key": "к", "code": "KeyR"})
    rows = [row[2::2] for row in read_saved_events(page, directory)]
    assert rows == [("blink", None), ("nod", "rejected"), ("blink", None), ("shake", None)]
    expect(page.locator("#adders button").first).to_have_text("blink⇧1")

    page.click("#relabel")
    page.keyboard.type("tilt\n")
    press_keys(page, "Space", "Enter")
    expect(page.locator("#labels")).to_have_count(0)
    press_keys(page, "d")
    page.keyboard.type("Ana")
    fields = page.get_by_label("Name")
    fields.last.fill("Ben")
    fields.first.fill("Ben")
    fields.last.focus()
    wait_until_saved(page)
    assert [field.input_value() for field in fields.all()] == ["Ben", "Ana"]


def test_interval_captures_no_later_event_and_keeps_its_person(review_page, directory):
    page = review_page
    press_keys(page, "e", "c")
    expect(page.locator("#notices")).to_contain_text("Press B")
    press_keys(page, "h")
    for time, key in [(2.3, "b"), (3, "Shift+Digit1"), (3.8, "e")]:
        seek_to(page, time)
        press_keys(page, key)
    expect(page.locator("#check")).to_contain_text("Mark checked for face 0")
    press_keys(page, "c")
    assert (3, 0.25, "blink", 0, "added") in read_saved_events(page, directory)
    assert [interval[:3] for interval in mien.load(directory).checked] == [(2.3, 3.8, 0)]

    drag_mouse(page, *(get_timeline_position(page, time, "nod") for time in (1.5, 2)))
    assert page.evaluate("viewer.range") is None
    assert read_saved_events(page, directory)[1][:2] == pytest.approx((1.5, 1.2), abs=0.02)
    drag_mouse(page, get_timeline_position(page, 1), get_timeline_position(page, 2))
    seek_to(page, 3.5)
    press_keys(page, "Shift+Digit1")
    assert (3.5, 0.25, "blink", 0, "added") in read_saved_events(page, directory)

    open_page(page, page.url, "true")
    expect(page.locator("#check")).to_contain_text("for face 0")
    page.get_by_role("button", name="All", exact=True).last.click()
    expect(page.locator("#tally")).to_have_text("3 of 6 reviewed · 0:02 checked for some people")


def test_keys_pressed_during_a_merge_are_saved(review_page, directory):
    page, pending_routes = review_page, []
    page.evaluate("viewer.editor.store.edit({ action: 'split', face_id: 1, at: 2.8 })")
    wait_until_saved(page)
    page.route("**/edit?*", lambda route: pending_routes.append(route), times=1)
    page.evaluate("viewer.editor.store.edit({ action: 'merge', face_id: 2, into: 1 })")
    press_keys(page, *"jaaar")
    pending_routes[0].continue_()
    rows = [row[3:] for row in read_saved_events(page, directory)]
    assert rows == [(0, "accepted"), (0, "accepted"), (1, "accepted"), (1, "rejected")]
