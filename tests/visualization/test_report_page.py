"""The report, opened from disk in a real Chromium."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs
from playwright.sync_api import expect
from support import factories
from support.browser import (
    SPECIAL_NAME,
    get_timeline_position,
    open_page,
    press_keys,
    read_gray_level,
    seek_to,
    wait_until,
    write_clip,
)

from mien.core.events import Event, Events
from mien.visualization.report import encode_tracks, read_encoded_tracks

pytest_plugins = ["support.browser"]


def get_report_url(directory):
    return (directory / "report.html").as_uri()


def test_report_plays_events_escapes_text_and_is_read_only(page, tmp_path):
    label = '</script><b>"кивок"'
    events = Events([*factories.EVENTS, Event(3.2, 0.3, label, 0, 0.8)])
    factories.make_analysis(write_clip(tmp_path / f"{SPECIAL_NAME}.mp4"), events).save(
        tmp_path / SPECIAL_NAME
    )
    open_page(page, get_report_url(tmp_path / SPECIAL_NAME))
    assert page.inner_text("h1") == f"{SPECIAL_NAME}.mp4"
    press_keys(page, "ArrowDown", "r")
    expect(page.locator("#kind")).to_have_text("nod")  # the lowest score
    wait_until(page, "viewer.player.video.paused && viewer.player.video.currentTime >= 2.2")
    page.mouse.click(*get_timeline_position(page, 3.3, label))
    expect(page.locator("#kind")).to_have_text(label)
    expect(page.locator("#tally")).to_have_text("0 of 5 reviewed")
    assert page.locator("#accept").count() == 0
    press_keys(page, "+", "+")
    assert page.evaluate("viewer.timeline.axis.span") == pytest.approx(1.25, abs=0.01)


@pytest.mark.parametrize(("name", "start"), [("v.mp4", 0), ("late.mp4", 60), ("late.mkv", 60)])
def test_video_and_landmarks_are_synchronized(page, tmp_path, name, start):
    factories.make_analysis(write_clip(tmp_path / name, start=start)).save(tmp_path / "out")
    open_page(page, get_report_url(tmp_path / "out"))
    assert read_gray_level(page, 3) == pytest.approx(90, abs=2)
    wait_until(page, "viewer.track(1).pointsAt(3)")
    assert page.evaluate("viewer.track(1).pointsAt(3)[0]") == pytest.approx(183, abs=0.1)
    intervals = np.ravel(page.evaluate("viewer.track(0).seen"))
    assert intervals == pytest.approx([0, 4, 4.5, 5], abs=0.002)


def test_report_has_no_absolute_path_and_finds_an_adjacent_video(page, tmp_path):
    home = tmp_path / "jane-doe"
    home.mkdir()
    result = factories.make_analysis(write_clip(home / "talk.mp4"))
    settings = result.summary["settings"] | {"model": str(home / "model.npz")}
    replace(result, summary=result.summary | {"settings": settings}).save(home / "out")
    assert "jane-doe" not in (home / "out/report.html").read_text("utf-8")
    (attachment_directory := tmp_path / "mail/attachments").mkdir(parents=True)
    shutil.copy(home / "out/report.html", attachment_directory)
    open_page(page, get_report_url(attachment_directory), "true")
    expect(page.locator("#unplayable")).to_contain_text("The video is not here")
    page.set_input_files("#unplayable input", write_clip(tmp_path / "talk.mp4", start=1))
    expect(page.locator("#notices")).to_contain_text("is not the video that was analysed")
    page.set_input_files("#unplayable input", home / "talk.mp4")
    expect(page.locator("#unplayable")).to_be_hidden()
    shutil.copy(home / "talk.mp4", attachment_directory)
    open_page(page, get_report_url(attachment_directory))


def test_retimed_report_accepts_only_the_converted_copy(page, tmp_path):
    result = factories.make_analysis(write_clip(tmp_path / "v.mp4"))
    summary = result.summary | {"player_scale": 2.0}
    summary["settings"] = summary["settings"] | {"fps": 60}
    replace(result, summary=summary).save(tmp_path / "out", exports=["playable"])
    copy_path = (tmp_path / "out/playable.mp4").rename(tmp_path / "copy.mp4")
    open_page(page, get_report_url(tmp_path / "out"), "true")
    page.set_input_files("#unplayable input", tmp_path / "v.mp4")
    expect(page.locator("#notices")).to_contain_text("another frame rate")
    page.set_input_files("#unplayable input", copy_path)
    wait_until(page, "viewer.player.hasVideo")
    assert read_gray_level(page, 1) == pytest.approx(60, abs=3)


def test_report_names_no_directory_and_plays_the_video_in_place(page, tmp_path):
    (video_directory := tmp_path / "jane-doe").mkdir()
    factories.make_analysis(write_clip(video_directory / "talk.mp4")).save(tmp_path / "out")
    assert "jane-doe" not in (tmp_path / "out/report.html").read_text("utf-8")
    open_page(page, get_report_url(tmp_path / "out"))
    assert read_gray_level(page, 3) == pytest.approx(90, abs=2)


def test_long_report_decodes_only_visible_blocks(page, tmp_path):
    events = Events(Event(time, 0.2, "blink", 0, 0.5 + time / 4000) for time in range(0, 600, 2))
    factories.make_analysis(tmp_path / "long.mp4", events, seconds=600, face_count=1).save(
        tmp_path / "out"
    )
    open_page(page, get_report_url(tmp_path / "out"), "true")
    seek_to(page, 510)
    wait_until(page, "viewer.track(0).pointsAt(510)?.[0].toFixed() === '100'")
    assert page.evaluate("viewer.track(0).blocks.size") <= 3
    assert page.locator(".item").count() < 30


def test_encoded_tracks_are_reused_only_if_unchanged(tmp_path):
    result = factories.make_analysis(tmp_path / "v.mp4")
    result.save(directory := tmp_path / "out")
    summary, page_path = result.summary_record, directory / "report.html"
    assert read_encoded_tracks(page_path, summary) == list(encode_tracks(result.tracks, summary))
    assert read_encoded_tracks(page_path, structs.replace(summary, faces=summary.faces[:1])) is None
