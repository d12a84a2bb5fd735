"""Nods and shakes as they occur in real video, reproduced in synthetic curves."""

import numpy as np
import pytest
from synthetic_tracks import make_tracks, rotate_camera
from test_head_gestures import (
    PITCH,
    TIME,
    YAW,
    detect_gestures,
    interpolate_keyframes,
    list_event_types,
    synthesize_pose,
)

from mien.core.settings import Settings
from mien.demo.scripts import ScriptedEvent
from mien.events import find_events
from mien.events.detection import assign_detectors
from mien.events.head_gestures import NetworkHeadDetector
from mien.pipeline.online_detection import OnlineDetector

SINGLE_NODS = {
    "small rebound": ((5, 0), (5.3, 14), (5.6, 12)),
    "lift, then drop": ((5, 0), (5.2, -2), (5.5, 14)),
    "slow recovery": ((5, 0), (5.2, 12), (5.5, 9), (6.8, 2)),
}


@pytest.mark.parametrize("name", SINGLE_NODS)
def test_single_nod_with_incomplete_recovery_is_detected(name):
    (nod,) = detect_gestures(interpolate_keyframes(PITCH, *SINGLE_NODS[name]))
    assert nod.trial_type == "nod"
    assert nod.onset == pytest.approx(5, abs=0.25)
    assert 5.2 < nod.end < 6
    assert nod.cycles == 1


def test_pitch_stroke_during_a_large_turn_is_not_a_nod():
    stroke = interpolate_keyframes(PITCH, *SINGLE_NODS["small rebound"])
    turn = interpolate_keyframes(YAW, (5, -20), (5.3, 20))
    assert "nod" not in [event.trial_type for event in detect_gestures(stroke + turn)]


@pytest.mark.parametrize(
    "keyframes",
    [
        pytest.param(((5, 0), (5.3, 25)), id="fast, with no rebound"),
        pytest.param(((5, 0), (5.4, 30), (5.6, 29)), id="negligible overshoot"),
        pytest.param(((5, 0), (6.2, 15), (6.8, 14)), id="slow"),
        pytest.param(((4, 0), (4.4, -12), (5.2, -12), (5.6, 1), (5.9, 0)), id="return from above"),
    ],
)
def test_looking_down_is_not_a_nod(keyframes):
    assert detect_gestures(interpolate_keyframes(PITCH, *keyframes)).of_kind("nod") == ()


def test_downward_stroke_next_to_a_shake_is_not_a_nod():
    stroke = interpolate_keyframes(PITCH, *SINGLE_NODS["small rebound"])
    shake = synthesize_pose(ScriptedEvent("shake", 3.6, 1.2, 14, 3))
    assert list_event_types(detect_gestures(stroke + shake)) == ["shake"]


@pytest.mark.parametrize(
    ("view_degrees", "size_change", "expected_count"), [(60, 0, 1), (0, 0.2, 1), (60, 0.2, 0)]
)
def test_weak_shake_is_rejected_if_a_turned_face_changes_size(
    view_degrees, size_change, expected_count
):
    pose = interpolate_keyframes(YAW, (5, 0), (5.15, 3), (5.35, -3), (5.55, 0))
    size = 100 * (1 + size_change * np.exp(-(((TIME - 5.3) / 0.1) ** 2)))
    boxes = np.column_stack([0 * TIME, 0 * TIME, size])
    tracks = make_tracks(TIME, pose=rotate_camera(pose, (0, view_degrees, 0)), place=boxes)
    assert len(find_events(tracks).of_kind("shake")) == expected_count


def test_small_dip_while_the_mouth_opens_is_not_a_nod():
    tracks = make_tracks(TIME, pose=synthesize_pose(ScriptedEvent("nod", 5, 0.5, 2)))
    mouth = 0.3 * np.exp(-(((TIME - 5.25) / 0.1) ** 2))
    assert len(find_events(tracks).of_kind("nod")) == 1
    assert find_events(tracks.with_curves({"mouth_open": mouth})).of_kind("nod") == ()


def test_classifier_features_exclude_the_refinement():
    tracks = make_tracks(TIME, pose=interpolate_keyframes(PITCH, *SINGLE_NODS["lift, then drop"]))
    assert len(find_events(tracks).of_kind("nod")) == 1
    assert find_events(tracks, detectors=[NetworkHeadDetector()]).of_kind("nod") == ()


@pytest.mark.parametrize("name", SINGLE_NODS)
def test_single_nod_is_reported_once_live(name):
    tracks = make_tracks(TIME, pose=interpolate_keyframes(PITCH, *SINGLE_NODS[name]))[90:240]
    detector = OnlineDetector(assign_detectors(Settings()), None, tracks[:1])
    reports = []
    for row, time in enumerate(tracks.time):
        detector.buffer.append_row(tracks[row : row + 1])
        reports += [(event, time) for event in detector.update_events().finished]
    ((nod, report_time),) = reports
    assert nod.trial_type == "nod"
    assert nod.onset == pytest.approx(5, abs=0.3)
    assert report_time < 6.5
