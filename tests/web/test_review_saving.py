"""`mien review` loses no edit after a crash, a concurrent edit or a failed write. Uses Chromium."""

import csv
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pympi
from playwright.sync_api import expect
from support import factories
from support.browser import (
    SPECIAL_LABEL,
    SPECIAL_NAME,
    open_page,
    press_keys,
    read_saved_events,
    seek_to,
    start_server,
    type_label,
    wait_until,
    wait_until_saved,
    write_clip,
)

from mien.storage.corpus_table import write_corpus_table

pytest_plugins = ["support.browser"]


@contextmanager
def run_server_process(directory):
    """Run `mien review`, yield its address, and then kill it."""
    command = [sys.executable, "-m", "mien", "review", directory, "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().split()[-1]
        finally:
            server.kill()


def read_tsv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t"))


def test_keyboard_edits_survive_a_kill_and_update_every_file(page, directory):
    study = directory.parent
    other_clip = write_clip(study.parent / f"{SPECIAL_NAME}.mp4", start=1)
    factories.make_analysis(other_clip, seconds=6).save(study / SPECIAL_NAME)
    write_corpus_table(study)
    with run_server_process(study) as address:
        page.goto(address)
        expect(page.locator(".entry h2")).to_have_text([SPECIAL_NAME, "talk"])
        page.locator(".entry").last.press("Enter")
        wait_until(page, "viewer.player.hasVideo")
        press_keys(page, "j", "a", "r", "Shift+ArrowRight", "j", "3", "z")
        wait_until_saved(page)
        type_label(page, "l", SPECIAL_LABEL)
        wait_until_saved(page)
    seek_to(page, 2)
    press_keys(page, "Shift+Digit2", *["ArrowRight"] * 15, "o")
    expect(page.locator("#status")).to_have_text("2 edits not saved")
    expect(page.locator("#notices")).to_contain_text("Your edits are kept")
    page.goto("about:blank")

    with start_server(study) as review:
        page.goto(review.address)
        expect(page.locator(".entry").last).to_contain_text("5 of 5 reviewed")
        page.locator(".entry").last.click()
        wait_until(page, "viewer.player.hasVideo")
        wait_until_saved(page)
        press_keys(page, "z", "z", "z")
        assert read_saved_events(page, directory)[-1] == (3.0, 0.75, "shake", 1, None)
        page.reload()
        wait_until(page, "true")
        press_keys(page, "y", "y", "y")
        assert read_saved_events(page, directory) == [
            (0.5333, 0.25, "blink", 0, "edited"),
            (1.0, 1.2, "nod", 0, "accepted"),
            (2.0, 0.5, "eyes_closed", 1, "added"),
            (2.5, 0.2, "blink", 1, "rejected"),
            (3.0, 0.75, SPECIAL_LABEL, 1, "edited"),
        ]
    labels = [row["trial_type"] for row in read_tsv(directory / "events.tsv")]
    assert labels == ["blink", "nod", "eyes_closed", "rejected_blink", f"'{SPECIAL_LABEL}"]
    elan = pympi.Eaf(str(directory / "talk.eaf"))
    tiers = map(elan.get_annotation_data_for_tier, elan.tiers)
    intervals = [annotation[:2] for annotations in tiers for annotation in annotations]
    assert sorted(intervals) == [(533, 783), (1000, 2200), (2000, 2500), (3000, 3750)]
    rows = [row for row in read_tsv(study / "corpus.tsv") if row["folder"] == "talk"]
    counts = [(row["blink_count"], row["eyes_closed_count"], row["shake_count"]) for row in rows]
    assert counts == [("1", "0", "0"), ("0", "1", "0")]
    open_page(page, (directory / "report.html").as_uri())
    expect(page.locator("#tally")).to_have_text("5 of 5 reviewed")


def test_two_tabs_and_elan_never_overwrite_each_other(review_page, directory):
    page, second_page = review_page, review_page.context.new_page()
    open_page(second_page, page.url)
    second_page.route("**/state?*", lambda route: route.fulfill(json={}))  # it receives no updates
    elan = pympi.Eaf(str(directory / "talk.eaf"))  # opened before the edits, and saved after them
    press_keys(page, "j", "r")
    wait_until_saved(page)
    press_keys(second_page, "j", "a")
    expect(second_page.locator("#notices")).to_contain_text("changed meanwhile")
    press_keys(second_page, "a")
    wait_until_saved(second_page)
    [tier] = [name for name in elan.tiers if name.endswith("0_tilt")]
    elan.add_annotation(tier, 3000, 3500, "tilt")
    elan.to_file(str(directory.parent / "new.eaf"))
    (directory.parent / "new.eaf").replace(directory / "talk.eaf")
    expect(page.locator("#tally")).to_have_text("3 of 5 reviewed")
    reviews = [row[4] for row in read_saved_events(page, directory)]
    assert reviews == [None, "rejected", "accepted", "added", None]


def test_open_tab_reconnects_to_a_restarted_server(page, directory):
    with start_server(directory) as review:
        open_page(page, review.address)
    expect(page.locator("#status")).to_contain_text("not connected")
    press_keys(page, "j", "r", "a")
    expect(page.locator("#status")).to_have_text("2 edits not saved")
    press_keys(page, "z")
    expect(page.locator("#tally")).to_have_text("1 of 4 reviewed")
    with start_server(directory) as review:
        open_page(page.context.new_page(), review.address)
        page.wait_for_url(f"{review.address}**")
        assert [row[4] for row in read_saved_events(page, directory)] == [
            None,
            "rejected",
            None,
            None,
        ]


def test_queued_edits_follow_a_moved_study_and_skip_another_video(page, directory):
    with start_server(directory) as review:
        open_page(page, review.address, "true")
    press_keys(page, "j", "r", "a", "a", "z", "z")
    expect(page.locator("#tally")).to_have_text("1 of 4 reviewed")
    page.goto("about:blank")
    moved_directory = shutil.move(directory, directory.with_name("moved"))
    (other_video := directory.with_name("other.mp4")).write_bytes(b"another video")
    factories.make_analysis(other_video).save(directory)
    with start_server(directory) as review:
        open_page(page, review.address, "true")
        expect(page.locator("#notices")).to_contain_text("unsaved edits of another recording")
        assert not any(row[4] for row in read_saved_events(page, directory))
    with start_server(moved_directory) as review:
        open_page(page, review.address, "true")
        reviews = [row[4] for row in read_saved_events(page, moved_directory)]
        assert reviews == [None, "rejected", None, None]


def test_undo_never_takes_another_tabs_edit(review_page, directory):
    page, second_page = review_page, review_page.context.new_page()
    press_keys(page, "j", "r")
    wait_until_saved(page)
    open_page(second_page, page.url, "true")
    press_keys(second_page, "z")
    expect(second_page.locator("#notices")).to_contain_text("nothing to undo")
    press_keys(second_page, "j", "a")
    wait_until_saved(second_page)
    press_keys(page, "z", "z")
    expect(page.locator("#notices")).to_contain_text("nothing to undo")
    assert [row[4] for row in read_saved_events(page, directory)] == [None, None, "accepted", None]


def test_edit_is_retried_after_a_failed_write(review_page, directory, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", raise_disk_full)
        press_keys(review_page, "j", "r")
        expect(review_page.locator("#status")).to_have_text("1 edit not saved")
        expect(review_page.locator("#notices")).to_contain_text("No space left")
        expect(review_page.locator(".item").first).to_contain_text("rejected")
    assert read_saved_events(review_page, directory)[1][4] == "rejected"
    expect(review_page.locator("#notices")).not_to_contain_text("Not saved")
