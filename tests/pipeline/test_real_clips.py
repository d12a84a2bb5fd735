"""Analyses of real recordings. These tests are skipped unless `MIEN_DATA` is set."""

from functools import cache

import pytest
from support.factories import exclude_looks

import mien
from mien.core.tracks import MIN_POSE_CONFIDENCE


@pytest.fixture(scope="module")
def analyze_clip(data):
    """A function that analyses a clip of `data`, once per module."""
    return cache(lambda name: mien.analyze(data / name))


@pytest.mark.parametrize(
    ("name", "expected_labels"),
    [
        ("nodding.mp4", ["nod"] * 3),
        ("shaking.mp4", ["shake"] * 3),
        ("signer_yes.mkv", ["nod"]),
        ("signer_no.mkv", ["shake"]),
        ("grid_bbaf2n.mpg", []),
        ("grid_swiz3n.mpg", []),
    ],
)
def test_head_gestures_match_the_labels(analyze_clip, name, expected_labels):
    result = analyze_clip(f"clips/{name}")
    gestures = result.events.of_kind("nod", "shake")
    assert [event.trial_type for event in gestures] == expected_labels
    assert result.tracks.face_ids == [0]


def test_video_without_a_face_warns(data):
    with pytest.warns(mien.MienWarning, match="no face was found"):
        result = mien.analyze(data / "clips/no_face.mp4")
    assert (result.events, result.summary["faces"]) == ((), [])
    assert result.summary["warnings"] == ["no face was found"]
    assert result.tracks.frame.tolist() == list(range(95))


@pytest.mark.parametrize(
    ("name", "first_time", "last_time"),
    [
        ("transport_stream.ts", 1.012, 1.978),
        ("old_webcam.avi", 0, 4.898),
        ("face_then_none.mov", 0, 6.36),
    ],
)
def test_timestamps_match_a_media_player(analyze_clip, name, first_time, last_time):
    result = analyze_clip(f"clips/{name}")
    assert result.tracks.time[[0, -1]] == pytest.approx((first_time, last_time), abs=0.002)
    assert result.summary["warnings"] == []


def test_three_people_get_three_ids_and_small_faces_few_blinks(data):
    result = mien.analyze(data / "clips/three_people.mp4")
    blinks = result.events.of_kind("blink")
    blink_counts = [len(blinks.of_face(face_id)) for face_id in result.tracks.face_ids]
    assert len(blink_counts) == 3
    assert sorted(blink_counts)[1] <= 1


def test_crossing_portraits_produce_no_events(data):
    result = mien.analyze(data / "faults/crossing.mp4")
    assert (result.tracks.face_ids, exclude_looks(result.events)) == ([0, 1], ())


def test_small_blurred_eyes_produce_few_blinks(data):
    result = mien.analyze(data / "eval/tracking/david.mp4")
    assert result.tracks.face_ids == [0]
    assert len(result.events.of_kind("blink")) <= 3


def test_occlusion_by_a_hand_is_not_a_nod(data):
    result = mien.analyze(data / "clips/acting.mp4")
    time = result.tracks.time
    assert result.tracks.confidence[(time > 3.3) & (time < 4.5)].min() < MIN_POSE_CONFIDENCE
    assert not [nod for nod in result.events.of_kind("nod") if nod.onset < 5]


def test_looking_down_is_not_an_eye_closure(analyze_clip):
    assert analyze_clip("clips/nodding.mp4").events.of_kind("eyes_closed") == ()
