"""`mien review --sample`: drawing, storing and following a sample."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import expect
from support import factories
from support.browser import open_page, press_keys, seek_to, wait_until

import mien
from mien.annotation.anchors import FaceLocator
from mien.annotation.operations import discard_face
from mien.annotation.sampling import rank_intervals
from mien.storage.editor import Editor
from mien.storage.review_plan import read_sampled_intervals

pytest_plugins = ["support.browser"]
LOCATOR = FaceLocator(factories.make_tracks(20, 1))


def write_result(root, name, **options):
    (source := root / f"{name}.mp4").write_text(name)
    factories.make_analysis(source, **options).save(root / "study" / name)
    return root / "study" / name


def start_review(root, coder=None, **options):
    return mien.review(root / "study", coder, open_browser=False, wait=False, **options)


def read_intervals(root):
    return {
        (directory.name, *interval[:3])
        for directory in root.glob("study/*/")
        for interval in read_sampled_intervals(Editor(directory).snapshot)
    }


@given(st.text(max_size=5), st.integers(1, 7), st.floats(0, 1))
def test_intervals_tile_the_track_and_are_selected_in_proportion(seed, seconds, fraction):
    ranked = list(rank_intervals(LOCATOR, 0, 1 / 30, seconds, seed))
    assert sum(interval.duration for _, interval in ranked) == pytest.approx(19.75, abs=0.26)
    assert abs(sum(priority < fraction for priority, _ in ranked) - fraction * len(ranked)) <= 1


def test_each_interval_is_equally_likely():
    counts = Counter(
        interval
        for seed in range(400)
        for priority, interval in rank_intervals(LOCATOR, 0, 1 / 30, 5, str(seed))
        if priority < 0.3
    )
    assert list(counts.values()) == pytest.approx([120] * 4, abs=30)


def test_sample_is_stratified_stored_and_only_extended(tmp_path):
    directory = write_result(tmp_path, "a", seconds=40)
    write_result(tmp_path, "b", seconds=20)
    start_review(tmp_path, sample=25, sample_seconds=5).close()
    intervals = read_intervals(tmp_path)
    counts = Counter((name, face_id) for name, _, _, face_id in intervals)
    assert counts == {("a", 0): 2, ("a", 1): 2, ("b", 0): 1, ("b", 1): 1}
    for path in tmp_path.glob("study/*/sample.json"):
        path.unlink()
    start_review(tmp_path, sample=25, sample_seconds=5).close()
    write_result(tmp_path, "a", seconds=41)  # other tracks of the same recording
    assert read_intervals(tmp_path) == intervals
    for options in ({"sample": 10}, {"sample": 25, "seed": 1}):
        with pytest.raises(mien.MienError, match="drawn with --sample 25 --sample-seconds 5"):
            start_review(tmp_path, sample_seconds=5, **options)
    start_review(tmp_path, sample=50, sample_seconds=5).close()
    assert intervals < (extended := read_intervals(tmp_path)) and len(extended) == 13
    editor = Editor(directory)
    editor.apply_edit(lambda state: discard_face(state, editor.tracks, 0))
    assert read_intervals(tmp_path) == {item for item in extended if item[::3] != ("a", 0)}
    (directory / "sample.json").write_text("{")
    with pytest.raises(mien.MienError, match=r"sample\.json: is damaged"):
        start_review(tmp_path, sample=50)


@pytest.mark.parametrize(
    "options", [{"sample": 0}, {"sample": float("nan")}, {"sample": 5, "sample_seconds": 0}]
)
def test_invalid_design_is_refused(tmp_path, options):
    with pytest.raises(mien.MienError, match="must"):
        start_review(tmp_path, **options)


def test_both_coders_are_led_through_the_same_sample(page, tmp_path):
    for name in "ab":
        write_result(tmp_path, name, seconds=60, face_count=1, events=factories.EVENTS[:2])
    with start_review(tmp_path, sample=100, sample_seconds=30) as review:
        open_page(page, review.address, "viewer.sampleInterval")
        seek_to(page, 1)
        press_keys(page, "c")
        expect(page.locator("#notices")).to_contain_text("to its end first")
        for index, (name, end) in enumerate([("a", 30), ("a", 60), ("b", 30)]):
            wait_until(page, f"viewer.editor.store.name === '{name}'")
            expect(page.locator("#sample-progress")).to_contain_text(f"{index} of 4 checked")
            expect(page.locator(".item")).to_have_count(2 if end == 30 else 0)
            seek_to(page, end)
            press_keys(page, "c")
        expect(page.locator("#sample-progress")).to_have_text("Sample: 3 of 4 checked · 0:30 left")
        assert [item[:3] for item in mien.load(tmp_path / "study/a").checked] == [(0, 60, 0)]

        press_keys(page, "u")
        page.get_by_text("Second coder…").click()
        page.keyboard.type("first\n")
        expect(page.locator("#second-coder .bad")).to_contain_text("cannot be a coder's name")
        page.get_by_placeholder("Name").fill("Ana B.")
        page.get_by_label("Start from no events").check()
        page.get_by_role("button", name="Start").click()
        expect(page.locator("#sample")).to_contain_text("0 of 4 checked · 2:00 left")
        page.get_by_text("Check the next interval").click()
        expect(page.locator("#sample-interval")).to_contain_text("face 0, 0:00 to 0:30")
        expect(page.locator("#tally")).to_have_text("0 of 0 reviewed")
