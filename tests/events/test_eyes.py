"""Blinks and closures in synthetic openness curves."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from synthetic_tracks import make_tracks, rotate_camera

from mien.core.face import normalize_openness
from mien.demo.scripts import ScriptedEvent, synthesize_motion
from mien.events import find_events
from mien.events.eyes import combine_openness
from mien.statistics.summaries import summarize_faces

TIME = np.arange(0, 10, 1 / 30)


def make_eye_tracks(left, right=None, time=TIME, seed=0, **columns):
    openness = np.column_stack([left, left if right is None else right])
    noise = np.random.default_rng(seed).normal(0, 0.015, openness.shape)
    return make_tracks(time, openness=openness + noise, **columns)


def detect_eye_event_types(tracks):
    return [event.trial_type for event in find_events(tracks).of_kind("blink", "eyes_closed")]


def interpolate_keyframes(*keyframes):
    return np.interp(TIME, *np.array(keyframes, float).T)


@given(
    st.floats(0.2, 0.9),
    st.sampled_from([8, 15, 30, 60, 120]),
    st.floats(0.5, 1),
    st.floats(2, 3),
    st.integers(0, 99),
)
def test_blink_is_detected_at_any_frame_rate_and_baseline(duration, rate, baseline, onset, seed):
    time = np.arange(0, 6, 1 / rate)
    openness = baseline * synthesize_motion([ScriptedEvent("blink", onset, duration)], time)[1]
    (blink,) = find_events(make_eye_tracks(openness, time=time, seed=seed).with_own_openness())
    assert blink.trial_type == "blink"
    assert blink.onset == pytest.approx(onset, abs=0.04 + 1 / rate)
    assert blink.end == pytest.approx(onset + duration, abs=0.1 + 1 / rate)


@pytest.mark.parametrize(("reopening", "count"), [(0.25, 1), (0.8, 2)])
def test_blink_ends_only_when_eyes_reopen(reopening, count):
    events = find_events(
        make_eye_tracks(
            interpolate_keyframes((2, 1), (2.1, 0), (2.2, reopening), (2.3, 0), (2.5, 1))
        )
    )
    assert [event.trial_type for event in events] == ["blink"] * count


def test_blink_phases_and_depth_are_measured():
    (blink,) = find_events(
        make_eye_tracks(interpolate_keyframes((2, 1), (2.1, 0), (2.3, 0), (2.5, 1)))
    )
    phases = blink.closing_time, blink.shut_time, blink.reopening_time
    assert phases == pytest.approx((0.082, 0.23, 0.16), abs=0.025)
    assert sum(phases) == pytest.approx(blink.duration)
    assert blink.depth == pytest.approx(1, abs=0.03)


def test_each_eye_is_measured_separately():
    (wink,) = find_events(
        make_eye_tracks(
            interpolate_keyframes((2, 1), (2.1, 0), (2.2, 0), (2.3, 1)), np.ones(len(TIME))
        )
    )
    assert (wink.depth_left, wink.depth_right) == pytest.approx((1, 0), abs=0.08)
    assert wink.duration_left == pytest.approx(0.28, abs=0.04)
    assert np.isnan(wink.duration_right)


def test_double_blink_gives_two_events():
    openness = interpolate_keyframes((2, 1), (2.1, 0), (2.25, 0.8), (2.35, 0), (2.55, 1))
    assert detect_eye_event_types(make_eye_tracks(openness)) == ["blink", "blink"]


def test_long_closure_is_eyes_closed_and_counts_in_perclos():
    tracks = make_eye_tracks(interpolate_keyframes((2, 1), (2.1, 0), (4.5, 0), (4.7, 1)))
    (closure,) = events = find_events(tracks)
    assert (closure.trial_type, closure.duration) == ("eyes_closed", pytest.approx(2.67, abs=0.06))
    assert summarize_faces(tracks, events)[0].perclos == pytest.approx(0.246, abs=0.01)


@pytest.mark.parametrize(("blink_bottom", "expected_closures"), [(0.3, ["eyes_closed"]), (0, [])])
def test_closed_threshold_adapts_to_blink_depth(blink_bottom, expected_closures):
    blinks = [(1, 1), (1.1, blink_bottom), (1.3, 1), (3, 1), (3.1, blink_bottom), (3.3, 1)]
    events = find_events(
        make_eye_tracks(interpolate_keyframes(*blinks, (5, 1), (5.1, 0.3), (7, 0.3), (7.2, 1)))
    )
    assert [event.trial_type for event in events] == ["blink", "blink", *expected_closures]


@pytest.mark.parametrize(
    "keyframes",
    [
        pytest.param([(2, 1), (2.1, 0.5), (2.7, 0.5), (2.8, 1)], id="short gaze down"),
        pytest.param([(2, 1), (2.1, 0.35), (5, 0.35), (5.1, 1)], id="long gaze down"),
        pytest.param([(2, 1), (2.5, 0.55), (3, 1)], id="squint"),
    ],
)
def test_narrowed_eyes_give_no_event(keyframes):
    assert find_events(make_eye_tracks(interpolate_keyframes(*keyframes))) == ()


@pytest.mark.parametrize(("half_width", "expected"), [(0.035, []), (0.1, ["blink"])])
def test_shallow_dip_is_a_blink_unless_it_is_a_twitch(half_width, expected):
    openness = np.interp(np.abs(TIME - TIME[len(TIME) // 2]), (0, half_width), (0.5, 1))
    assert detect_eye_event_types(make_eye_tracks(openness)) == expected


def test_blink_followed_by_downward_gaze_is_detected():
    assert detect_eye_event_types(
        make_eye_tracks(interpolate_keyframes((2, 1), (2.1, 0), (2.3, 0.5)))
    ) == ["blink"]


def test_occluded_eyes_give_no_blink_and_no_observed_time():
    openness = interpolate_keyframes(
        (1, 1), (1.1, 0), (1.3, 1), (4.9, 1), (5, 0.3), (9, 0.3), (9.1, 1)
    )
    openness[(TIME >= 5) & (TIME < 9)] = np.nan
    tracks = make_eye_tracks(openness)
    (face,) = summarize_faces(tracks, find_events(tracks))
    assert (face.observed_seconds["face"], face.observed_seconds["eyes"]) == pytest.approx(
        (10, 6), abs=0.05
    )
    assert face.per_minute["blink"] == pytest.approx(10, abs=0.1)


@pytest.mark.parametrize(("roll", "yaw"), [(0, 0), (90, 0), (180, 70)])
@pytest.mark.parametrize(("min_openness", "expected"), [(0.13, []), (0, ["eyes_closed"])])
def test_lowered_head_requires_full_closure(min_openness, expected, roll, yaw):
    pitch = interpolate_keyframes((2, 0), (2.4, 20), (4, 20), (4.4, 0))
    pose = rotate_camera(rotate_camera(np.outer(pitch, (1, 0, 0)), (0, yaw, 0)), (0, 0, roll))
    tracks = make_eye_tracks(
        interpolate_keyframes((2, 1), (2.1, min_openness), (4.2, min_openness), (4.4, 1)), pose=pose
    )
    assert detect_eye_event_types(tracks) == expected
    assert np.isnan(combine_openness(tracks)[90]) == (not expected)


@pytest.mark.parametrize("roll", [0, 90, 180, -120])
def test_near_eye_dominates_at_any_roll(roll):
    pose = rotate_camera(np.tile((0, 60, 0), (len(TIME), 1)), (0, 0, roll))
    tracks = make_eye_tracks(np.ones(len(TIME)), np.zeros(len(TIME)), pose=pose)
    assert combine_openness(tracks) == pytest.approx(0.95, abs=0.06)


def test_short_gap_does_not_split_a_blink():
    openness = interpolate_keyframes((2, 1), (2.1, 0), (2.2, 0), (2.4, 1))
    openness[61:63] = np.nan
    assert detect_eye_event_types(make_eye_tracks(openness)) == ["blink"]


def test_inconsistent_eyes_give_nan_openness():
    left, right = np.random.default_rng(0).normal(0.8, 0.5, (2, len(TIME)))
    assert np.isnan(combine_openness(make_eye_tracks(left, right))).all()


@given(st.floats(0.6, 1.1), st.floats(0.4, 0.75), st.floats(0.05, 0.95))
def test_normalization_preserves_prolonged_drooping(alert, droop, alert_fraction):
    is_alert = np.linspace(0, 1, 3600) < alert_fraction
    noise = np.random.default_rng(0).normal(0, 0.02, (3600, 2))
    normalized = normalize_openness(alert * np.where(is_alert, 1, droop)[:, None] + noise)
    assert normalized[is_alert].mean() == pytest.approx(1, abs=0.04)
    assert normalized[~is_alert].mean() == pytest.approx(droop, abs=0.04)


@pytest.mark.parametrize(("baseline", "wide", "row_count"), [(0.7, 1.2, 20), (1.0, 1.5, 200)])
def test_normalization_ignores_brief_wide_opening(baseline, wide, row_count):
    openness = np.full((3600, 2), baseline) + np.random.default_rng(0).normal(0, 0.02, (3600, 2))
    openness[1000 : 1000 + row_count] = wide
    assert np.median(normalize_openness(openness)) == pytest.approx(1, abs=0.04)


@pytest.mark.parametrize(("size", "speed", "expected"), [(45, 0, 1), (45, 30, 0), (150, 100, 1)])
def test_small_face_gives_blinks_only_while_stationary(size, speed, expected):
    boxes = np.column_stack([speed * TIME, 0 * TIME, np.full(len(TIME), size)])
    assert (
        len(
            detect_eye_event_types(
                make_eye_tracks(interpolate_keyframes((2, 1), (2.1, 0), (2.3, 1)), place=boxes)
            )
        )
        == expected
    )


@pytest.mark.parametrize(
    ("minimum", "confidence", "expected"), [(0.1, 1, ["blink"]), (0.55, 1, []), (0.1, 0.6, [])]
)
def test_single_eye_blink_needs_a_closure_on_an_unoccluded_face(minimum, confidence, expected):
    right = interpolate_keyframes((4, 1), (4.1, minimum), (4.15, minimum), (4.3, 1))
    tracks = make_eye_tracks(np.nan * TIME, right, confidence=np.full(len(TIME), confidence))
    assert detect_eye_event_types(tracks) == expected
