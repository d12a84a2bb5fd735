"""The controls and layout of `mien review`, in Chromium."""

from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import expect
from support import factories
from support.browser import (
    SPECIAL_LABEL,
    SPECIAL_NAME,
    drag_mouse,
    get_timeline_position,
    open_page,
    press_keys,
    read_gray_level,
    read_saved_events,
    seek_to,
    start_server,
    type_label,
    wait_until,
    wait_until_saved,
    write_clip,
)

import mien
from mien.core.events import EVENT_TYPES, Event, Events
from mien.core.face import Face
from mien.media.frame import Frame
from mien.pipeline.live import FrameFaces
from mien.web.preview import Preview

pytest_plugins = ["support.browser"]
DETECTED_EVENTS = [
    (0.5, 0.25, "blink", 0, None),
    (1.0, 1.2, "nod", 0, None),
    (2.5, 0.2, "blink", 1, None),
    (3.0, 0.75, "shake", 1, None),
]
LIST_ROWS_SCRIPT = "viewer.timeline.arrange(), viewer.timeline.lanes[0].rows"
LIST_OBSCURED_SCRIPT = """[...document.querySelectorAll("dd, #cast button, #add, #replay")]
  .filter((item) => {
    const { right, bottom } = item.getBoundingClientRect();
    return !item.contains(document.elementFromPoint(right - 3, bottom - 3));
  })
  .map((item) => item.textContent)"""
RECORD_TEXT_SCRIPT = """window.drawnTexts = [];
CanvasRenderingContext2D.prototype.fillText = (text) => drawnTexts.push(text);"""


def click_face(page, face_id):
    wait_until(page, f"viewer.stage.boxes.has({face_id})")
    box = page.evaluate(f"viewer.stage.boxes.get({face_id})")
    page.click("#overlay", position={"x": box["x"], "y": box["y"]})


def test_events_and_checked_intervals_are_edited_by_mouse(review_page, directory):
    page = review_page
    page.locator(".item").first.click()
    page.dblclick("#reject")
    assert [row[4] for row in read_saved_events(page, directory)] == [None, "rejected", None, None]

    page.locator(".item").first.click()
    x, y = get_timeline_position(page, 1.5, "nod")
    drag_mouse(page, (x, y), (x + 30, y))
    page.click("#later")
    assert read_saved_events(page, directory)[1] == (1.0333, 1.2, "nod", 0, "rejected")
    page.click("#accept")
    assert read_saved_events(page, directory)[1] == (1.0333, 1.2, "nod", 0, "edited")

    page.locator(".item", has_text="shake").click()
    x, y = get_timeline_position(page, 3.3, "shake", 1)
    drag_mouse(page, (x, y), (x + 5, y))
    page.click("#relabel")
    page.click("#labels button[value=nod]")
    page.click("#accept")
    assert read_saved_events(page, directory)[3] == (3.0, 0.75, "nod", 1, "edited")

    page.click("#range-view")
    page.click("#range-view")
    drag_mouse(page, get_timeline_position(page, 1), get_timeline_position(page, 3))
    page.click("#check")
    drag_mouse(page, get_timeline_position(page, 2), get_timeline_position(page, 2.5))
    page.click("#adders button[value=tilt]")
    assert read_saved_events(page, directory)[2][2:] == ("tilt", 0, "added")
    assert read_saved_events(page, directory)[2][:2] == pytest.approx((2, 0.5), abs=0.02)
    assert mien.load(directory).checked[0][:2] == pytest.approx((1, 3), abs=0.02)
    page.click("#undo")
    page.click("#undo")
    assert len(read_saved_events(page, directory)) == 4 and not mien.load(directory).checked


def test_narrow_blink_has_two_handles_and_keeps_its_depth(page, tmp_path):
    events = Events([Event(20, 0.15, "blink", 0, 0.9, closing_time=0.05, depth=0.8)])
    factories.make_analysis(tmp_path / "missing.mp4", events, seconds=50, face_count=1).save(
        tmp_path / "out"
    )
    with start_server(tmp_path / "out") as review:
        open_page(page, review.address, "true")
        expect(page.locator("#unplayable")).to_contain_text("has moved or changed")
        press_keys(page, "j")
        x, y = get_timeline_position(page, 20.15, "blink")
        drag_mouse(page, (x + 4, y), (get_timeline_position(page, 21.15, "blink")[0] + 4, y))
        x, y = get_timeline_position(page, 20, "blink")
        drag_mouse(page, (x - 4, y), (get_timeline_position(page, 19, "blink")[0] - 4, y))
        assert read_saved_events(page, tmp_path / "out")[0][:2] == pytest.approx(
            (19, 2.15), abs=0.1
        )
    [blink] = mien.load(tmp_path / "out").events
    assert blink.depth == 0.8 and np.isnan(blink.closing_time)


def test_new_event_needs_a_selected_visible_face(review_page, directory):
    page = review_page
    seek_to(page, 2)
    press_keys(page, "Shift+Digit1")
    expect(page.locator("#notices")).to_contain_text("Click whose it is")
    click_face(page, 1)
    type_label(page, "n", "Blink")
    seek_to(page, 4.2)
    press_keys(page, "Shift+Digit1")
    expect(page.locator("#notices")).to_contain_text("Nobody is seen")
    assert set(read_saved_events(page, directory)) - set(DETECTED_EVENTS) == {
        (2.0, 0.25, "blink", 1, "added")
    }

    page.locator(".item").nth(1).click()
    seek_to(page, 3.5)
    type_label(page, "n", "shrug")
    press_keys(page, "j")
    expect(page.locator("#when")).to_contain_text("0:00.50")  # the third in the list
    press_keys(page, "n")
    page.select_option("#labels select[name=shrug]", "1")
    press_keys(page, "Escape")
    expect(page.locator("#labels")).to_have_count(0)
    press_keys(page, "1")
    assert read_saved_events(page, directory)[0] == (0.5, 0.25, "shrug", 0, "edited")

    type_label(page, "l", "nodd")
    mistyped = page.locator(".item", has_text="nodd")
    expect(mistyped).to_have_count(1)
    press_keys(page, "z")
    expect(mistyped).to_have_count(0)
    wait_until_saved(page)
    press_keys(page, "l")
    page.get_by_label("Forget nodd").click()
    expect(page.locator("#adders button")).to_have_count(len(EVENT_TYPES) + 1)


def test_people_are_named_split_merged_discarded_and_restored(review_page, directory):
    page = review_page
    wait_until(page, "document.querySelector('#people img').naturalWidth")
    press_keys(page, "d")
    page.keyboard.type(SPECIAL_NAME)
    press_keys(page, "Escape")
    expect(page.locator("#people")).to_contain_text(SPECIAL_NAME)
    seek_to(page, 2.8)
    page.click("#edit-people")
    page.get_by_text("Split at 0:02.80").last.click()
    wait_until(page, "viewer.people.length === 3 && viewer.player.time === 2.8")
    assert [row[3] for row in read_saved_events(page, directory)] == [0, 0, 1, 2]
    page.locator("#people button").last.click()
    expect(page.locator(".item")).to_have_text(["shake0:03.000.99"])
    press_keys(page, "d")
    page.get_by_label("Is the same as").last.select_option("1")
    page.get_by_text("Merge").last.click()
    press_keys(page, "d")  # before the merge is stored, and while the tracks are replaced
    page.get_by_role("button", name="Discard").last.click()
    wait_until(page, "viewer.people.length === 1")
    assert read_saved_events(page, directory) == DETECTED_EVENTS[:2]
    press_keys(page, "z")
    wait_until(page, "viewer.track(1).seen.length === 2")
    assert read_saved_events(page, directory) == DETECTED_EVENTS
    assert [event.person for event in mien.load(directory).events] == [
        SPECIAL_NAME,
        SPECIAL_NAME,
        "face1",
        "face1",
    ]


def test_second_coder_is_blind_and_is_compared_with_the_first(review_page, directory, run_cli):
    page = review_page
    press_keys(page, "j", "r", "v", "c")
    wait_until_saved(page)
    press_keys(page, "u")
    page.get_by_text("Second coder…").click()
    page.keyboard.type("José\n")
    expect(page.locator(".coder")).to_have_text("José")
    expect(page.locator(".entry")).to_contain_text("0 of 4 reviewed")
    page.click(".entry")
    wait_until(page, "viewer.player.hasVideo")
    expect(page.locator("#tally")).to_have_text("0 of 4 reviewed")
    expect(page.locator("#undo")).to_be_disabled()
    press_keys(page, "j", "a", "r", "v", "c")
    assert [row[4] for row in read_saved_events(page, directory, "José")] == [
        None,
        "accepted",
        "rejected",
        None,
    ]
    assert [row[4] for row in read_saved_events(page, directory)] == [None, "rejected", None, None]
    process = run_cli("compare", directory, "--coders")
    assert process.returncode == 0 and "blink" in process.stdout, process.stderr


@pytest.mark.parametrize(("codec", "fps"), [("mpeg2video", None), ("libx264", 60)])
@pytest.mark.filterwarnings("ignore::mien.MienWarning")
def test_unplayable_or_retimed_video_is_converted(page, tmp_path, codec, fps):
    mien.analyze(write_clip(tmp_path / "v.mkv", codec), fps=fps).save(tmp_path / "out")
    with start_server(tmp_path / "out") as review:
        open_page(page, review.address)
        assert read_gray_level(page, 2) == pytest.approx(2 * (fps or 30), abs=3)
    assert not list(tmp_path.glob("out/**/*.mp4"))


def test_layout_fits_small_windows_and_each_control_has_a_key(page, tmp_path):
    events = Events(
        Event(0.3 * index, 0.4, label, 0, 0.5 + index / 40)
        for index, label in enumerate(EVENT_TYPES)
    )
    factories.make_analysis(write_clip(tmp_path / "v.mp4"), events).save(tmp_path / "out")
    with start_server(tmp_path / "out") as review:
        open_page(page, review.address)
        for width, height, min_height, min_rows in [(1366, 657, 290, 8), (683, 657, 230, 5)]:
            page.set_viewport_size({"width": width, "height": height})
            press_keys(page, *"jjjj")
            for part in ("#stage", "#timeline", "#accept", ".item[aria-selected=true]"):
                expect(page.locator(part)).to_be_in_viewport(ratio=0.98)
            assert page.locator("#stage").bounding_box()["height"] >= min_height
            assert page.locator("#list").bounding_box()["height"] >= 24 * min_rows
            names = "viewer.timeline.lanes[0].rows.flatMap((row) => row.names)"
            wait_until(page, f"{names}.length === {len(EVENT_TYPES)}")
        expected_height = page.locator("#stage").bounding_box()["height"] + 40
        edge = page.locator("#timeline-edge").bounding_box()
        drag_mouse(page, (300, edge["y"] + 4), (300, edge["y"] + 44))
        height = page.locator("#stage").bounding_box()["height"]
        assert height == pytest.approx(expected_height, abs=2)
        initial_size = page.evaluate("viewer.stage.boxes.get(0).size")
        press_keys(page, "x")
        assert page.evaluate("viewer.stage.boxes.get(0).size") > 1.5 * initial_size
        bound = ", ".join(page.evaluate("viewer.commands.all.map((item) => `#${item.control}`)"))
        unbound = f"button:not(:is({bound}), :is({bound}) *), select:not({bound})"
        assert page.locator(unbound).count() == 0


def test_crowded_page_keeps_every_control_and_row_readable(page, tmp_path):
    labels = dict.fromkeys([*EVENT_TYPES, *(f"own label {index}" for index in range(6))])
    nod = replace(factories.EVENTS[1], score=0.1, peak_speed=80.0, speaking="no")
    events = Events([nod, *(Event(3, 0.4, label, 0, 0.5) for label in labels)])
    factories.make_analysis(tmp_path / "v.mp4", events, face_count=3).save(tmp_path / "out")
    with start_server(tmp_path / "out") as review:
        open_page(page, review.address, "true")
        press_keys(page, "j")
        for width, height in [(683, 768), (1920, 1080), (1366, 768)]:
            page.set_viewport_size({"width": width, "height": height})
            assert page.evaluate(LIST_OBSCURED_SCRIPT) == []
            assert min(row["height"] for row in page.evaluate(LIST_ROWS_SCRIPT)) >= 12
        press_keys(page, "Shift+Q")
        page.get_by_label("blink").uncheck()
        open_page(page, page.url, "true")
        names = {name for row in page.evaluate(LIST_ROWS_SCRIPT) for name in row["names"]}
        assert names == labels.keys() - {"blink"}
        expect(page.locator("#tally")).to_contain_text(f"of {len(events)} reviewed")


def test_live_preview_tags_active_events_and_shows_the_last(page, tmp_path, monkeypatch):
    class FakeWatch:
        def __iter__(self):
            yield from (FrameFaces(time, faces, Frame.from_rgb(red, 0, time)) for time in (60, 61))
            yield Event(60, 0.5, SPECIAL_LABEL, 3, 0.9)  # ends with the source

        def list_active_events(self):
            return [(3, "smile")]

    monkeypatch.chdir(tmp_path)
    faces = {3: Face(factories.make_tracks(1, 1).points[0], np.zeros(68), np.eye(3), 0.9)}
    red = np.full((224, 256, 3), (200, 0, 0), np.uint8)
    monkeypatch.setattr("mien.web.preview.CLOSE_SECONDS", 60)
    with Preview(open_browser=False) as preview:
        page.add_init_script(RECORD_TEXT_SCRIPT)
        page.goto(preview.address)
        items = preview.show_items(FakeWatch())
        for expected_time in ("1:00", "1:01"):
            next(items)
            expect(page.locator("#status")).to_have_text(expected_time)
            assert page.evaluate("drawnTexts.splice(0)") == ["face 3", "smile"]
        assert len(list(items)) == 1
    expect(page.locator("#status")).to_have_text("mien live has stopped")
    expect(page.locator("#events")).to_have_text(f"{SPECIAL_LABEL}face 31:00.00")
    pixel = "(c) => [...c.getContext('2d').getImageData(c.width / 2, 700, 1, 1).data]"
    assert page.locator("#picture").evaluate(pixel) == pytest.approx([200, 0, 0, 255], abs=3)
    assert not list(tmp_path.iterdir())
