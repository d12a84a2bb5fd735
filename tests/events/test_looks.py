"""Looks and frowns in synthetic curves, offline and live."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from synthetic_tracks import make_tracks

from mien.core.face import IBUG_PARTS, Face
from mien.core.pose import convert_pose_to_rotation
from mien.core.settings import Settings
from mien.core.tracks import pack_faces
from mien.events import FrownDetector, LookAtDetector, LookAwayDetector, find_events
from mien.events.detection import assign_detectors
from mien.events.gaze import estimate_directions, has_known_direction
from mien.pipeline.online_detection import OnlineDetector
from mien.statistics.summaries import summarize_faces

TIME = np.arange(0, 12, 1 / 30)
ZERO = np.zeros(len(TIME))


def select_rows(start, end):
    return (start <= TIME) & (end > TIME)


def make_face(gaze_pitch=ZERO, gaze_yaw=ZERO, pitch=ZERO, yaw=ZERO, openness=1 + ZERO, **curves):
    curves |= {"gaze_pitch": gaze_pitch + ZERO, "gaze_yaw": gaze_yaw + ZERO}
    pose, eyes = np.c_[pitch + ZERO, yaw + ZERO, ZERO], np.c_[openness, openness]
    return make_tracks(TIME, pose=pose, openness=eyes, curves=curves)


def list_spans(tracks, event_type):
    events = find_events(tracks).of_kind(event_type)
    return [pytest.approx((event.onset, event.end), abs=0.2) for event in events]


@given(st.floats(-50, 50), st.floats(0, 2 * np.pi))
def test_look_away_is_relative_to_the_modal_direction(mode, bearing):
    shift = 35 * select_rows(4, 6)
    face = make_face(shift * np.sin(bearing), mode + shift * np.cos(bearing))
    assert list_spans(face, "look_away") == [(4, 6)]


def test_head_turn_with_the_eyes_on_target_is_no_look_away():
    face = make_face(yaw=30 * select_rows(4, 6))
    assert (list_spans(face, "look_away"), list_spans(face, "look_at_camera")) == ([], [(0, 12)])


def test_head_decides_at_a_lower_score_where_the_gaze_is_unknown():
    yaw = 70 * select_rows(4, 7)
    (by_eyes,) = find_events(make_face(gaze_yaw=yaw, yaw=yaw)).of_kind("look_away")
    profile = make_face(gaze_yaw=np.where(yaw, np.nan, 0), yaw=yaw)
    (by_head,) = find_events(profile).of_kind("look_away")
    assert (by_head.onset, by_head.end) == pytest.approx((4, 7), abs=0.3)
    assert 0.5 < by_head.score < 0.75 < by_eyes.score


def test_head_that_leaves_the_camera_does_not_look_at_it():
    face = make_face(gaze_yaw=np.nan, yaw=20 * select_rows(4, 7))
    assert list_spans(face, "look_away") == [(4, 7)]
    assert list_spans(face, "look_at_camera") == [(0, 4), (7, 12)]


def test_bare_pose_gives_no_look_at_the_camera_and_no_rate():
    tracks = make_tracks(TIME)
    (face,) = summarize_faces(tracks, events := find_events(tracks))
    assert events == ()
    assert {face.per_minute[name] for name in ("look_at_camera", "look_at_person")} == {None}
    assert face.per_minute["frown"] is None
    assert face.per_minute["look_away"] == 0


@pytest.mark.parametrize("blink_seconds", [0.15, 0.4, 0.9])
def test_blink_neither_splits_nor_starts_a_look(blink_seconds):
    is_closed = select_rows(1, 1 + blink_seconds) | select_rows(5, 5 + blink_seconds)
    gaze_yaw = np.where(is_closed, np.nan, 30 * select_rows(4, 7))
    face = make_face(gaze_yaw=gaze_yaw, openness=1.0 - is_closed)
    assert list_spans(face, "look_away") == [(4, 7)]
    assert list_spans(face, "look_at_camera") == [(0, 4), (7, 12)]


def test_long_closure_and_occlusion_are_unknown_time():
    is_closed = select_rows(2, 5)
    face = make_face(gaze_yaw=np.where(is_closed, np.nan, 0), openness=1.0 - is_closed)
    face = replace(face, confidence=np.where(select_rows(8, 10), 0.1, 1))
    assert list_spans(face, "look_at_camera") == [(0, 2), (5, 8), (10, 12)]
    (summary,) = summarize_faces(face, find_events(face))
    assert summary.observed_seconds["gaze"] == pytest.approx(7, abs=0.1)


@given(st.integers(0, 2**32 - 1))
def test_observed_time_is_where_the_direction_is_known(seed):
    rng = np.random.default_rng(seed)

    def sample_blocks(*values):
        return np.repeat(rng.choice(values, 18), 20)

    face = make_face(
        gaze_yaw=sample_blocks(np.nan, 0, 30),
        yaw=sample_blocks(np.nan, 0, 0, 60),
        openness=sample_blocks(np.nan, 0, 0.3, 1),
        eye_closure=sample_blocks(np.nan, 0, 1),
    )
    is_known = ~np.isnan(estimate_directions(face).combined)
    np.testing.assert_array_equal(has_known_direction(face), is_known)


@pytest.mark.parametrize(("closure", "expected"), [(0.1, "look_away"), (0.9, "eyes_closed")])
def test_eye_closure_separates_looking_down_from_closed_eyes(closure, expected):
    is_low = select_rows(4, 7)
    gaze_yaw = np.where(is_low, np.nan, 0)
    face = make_face(gaze_yaw=gaze_yaw, openness=1 - 0.9 * is_low, eye_closure=closure * is_low)
    events = find_events(face)
    (event,) = events.of_kind("look_away", "eyes_closed", "blink")
    assert (event.trial_type, event.duration) == (expected, pytest.approx(3, abs=0.15))
    expected_perclos = 0.25 if expected == "eyes_closed" else 0
    assert summarize_faces(face, events)[0].perclos == pytest.approx(expected_perclos, abs=0.01)


def test_baselines_span_the_tracklets_of_a_person():
    is_last = select_rows(9, 12)
    face = make_face(gaze_yaw=30 * is_last, frown=0.1 + 0.6 * is_last)
    face = replace(face, stretch=is_last.astype(int))
    assert list_spans(face, "look_away") == [(9, 12)] == list_spans(face, "frown")


def test_another_camera_has_its_own_modal_direction():
    is_last = select_rows(9, 12)
    place = np.where(is_last[:, None], (300, 100, 180), (100, 100, 80))
    face = replace(make_face(gaze_yaw=40 * is_last), stretch=is_last.astype(int), place=place)
    assert list_spans(face, "look_away") == []


@pytest.mark.parametrize(
    ("baseline", "rise", "pitch", "expected"),
    [(0.05, 0.5, 0, [(4, 6)]), (0.6, 0.35, 0, [(4, 6)]), (0.6, 0, 0, []), (0.1, 0.3, 35, [])],
    ids=["frown", "frown from low brows", "low brows", "lowered head"],
)
def test_frown_is_a_rise_above_the_baseline(baseline, rise, pitch, expected):
    is_active = select_rows(4, 6)
    face = make_face(pitch=pitch * is_active, frown=baseline + rise * is_active)
    assert list_spans(face, "frown") == expected


def test_live_looks_and_frowns_outlast_a_blink_and_a_lost_target():
    detectors = [FrownDetector(), LookAwayDetector(), LookAtDetector()]
    assignments = assign_detectors(Settings(detectors=detectors))[:3]
    is_closed, online, events = select_rows(6, 6.4), {}, []
    gaze_yaw = np.where(is_closed, np.nan, -60 * select_rows(5, 8))
    frown, square = 0.7 * select_rows(2, 3), np.resize([(0, 0), (80, 80.0)], (68, 2))
    for row, now in enumerate(TIME.tolist()):
        signals = {"gaze_pitch": 0, "gaze_yaw": gaze_yaw[row], "frown": frown[row]}
        openness = (1.0 - is_closed[row],) * 2
        face = Face(square, ZERO[:68], convert_pose_to_rotation(ZERO[:3]), 1, openness)
        faces = {0: replace(face, signals=signals)}
        if now < 7:
            faces[5] = replace(face, points=square + np.array([300, 0]))
        for key, item in faces.items():
            tracks = pack_faces([(row, now, key, item)], IBUG_PARTS)
            online[key] = online.get(key) or OnlineDetector(assignments, None, tracks)
            online[key].buffer.append_row(tracks)
        buffers = {key: online[key].buffer for key in faces if key}
        for event in online[0].update_events(buffers).finished:
            events.append(event)
            assert now - event.end < 0.7
            if event.trial_type == "look_at_person":
                assert online[0].find_target_tracklet(event) == 5
    events += online[0].flush_events()
    assert sorted((event.trial_type, round(event.onset), round(event.end)) for event in events) == [
        ("frown", 2, 3),
        ("look_at_camera", 0, 5),
        ("look_at_camera", 8, 12),
        ("look_at_person", 5, 8),
        ("look_away", 5, 8),
    ]
