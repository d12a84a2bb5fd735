"""Head gestures in synthetic pose curves."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.factories import exclude_looks
from synthetic_tracks import make_tracks, rotate_camera

from mien.core.pose import convert_pose_to_rotation, convert_rotation_to_pose
from mien.core.tracks import Tracks
from mien.demo.scripts import ScriptedEvent, synthesize_motion
from mien.events import HeadDetector, find_events
from mien.events.curves import find_peak_intervals
from mien.events.gesture_refinement import find_stroke_candidates
from mien.events.head_motion import extract_motions

TIME = np.arange(0, 14, 1 / 30)
PITCH, YAW, ROLL = range(3)


def detect_gestures(pose, time=TIME, seed=0, **columns):
    noise = np.random.default_rng(seed).normal(0, 0.08, pose.shape)
    return exclude_looks(find_events(make_tracks(time, pose=pose + noise + (10, -5, 3), **columns)))


def list_event_types(events):
    return [event.trial_type for event in exclude_looks(events)]


def synthesize_pose(*script, time=TIME):
    return synthesize_motion(script, time)[0]


def interpolate_keyframes(axis, *keyframes):
    """Ease one angle through (seconds, degrees) keyframes."""
    times, degrees = np.array(keyframes, float).T
    position = np.interp(TIME, times, np.arange(len(times)))
    eased = np.floor(position) + (1 - np.cos(np.pi * (position % 1))) / 2
    return np.outer(np.interp(eased, np.arange(len(times)), degrees), np.eye(3)[axis])


ALL_GESTURES_POSE = (
    synthesize_pose(
        ScriptedEvent("nod", 1, 1, 8, 2),
        ScriptedEvent("shake", 3.5, 1.2, 12, 2),
        ScriptedEvent("tilt", 8.5, 2, 14),
    )
    + interpolate_keyframes(PITCH, (6.5, 0), (6.75, -9), (7.05, 0))
    + interpolate_keyframes(YAW, (12, 0), (12.4, 25))
)


@given(
    st.sampled_from(["nod", "shake"]),
    st.floats(0.5, 6),
    st.integers(1, 4),
    st.sampled_from([25, 30, 60]),
    st.integers(0, 99),
)
def test_oscillation_gives_one_event_at_any_frequency(event_type, hertz, cycles, rate, seed):
    degrees = (4 + 4 / hertz) * (1.5 if event_type == "shake" else 1)
    time = np.arange(0, 14, 1 / rate)
    scripted = ScriptedEvent(event_type, 3, cycles / hertz, degrees, cycles)
    (event,) = detect_gestures(synthesize_pose(scripted, time=time), time, seed)
    assert event.trial_type == event_type
    assert event.onset == pytest.approx(scripted.onset, abs=0.12 + 0.15 / hertz)
    assert event.end == pytest.approx(scripted.end, abs=0.12 + 0.15 / hertz)
    assert event.amplitude == pytest.approx(degrees, rel=0.25)
    assert event.cycles == pytest.approx(cycles, abs=0.5)


def test_each_gesture_type_is_detected_once_and_measured():
    nod, shake, up_nod, tilt, turn = events = detect_gestures(ALL_GESTURES_POSE)
    assert list_event_types(events) == ["nod", "shake", "up_nod", "tilt", "turn"]
    assert [event.direction for event in events] == ["down", "right", "up", "left", "right"]
    assert [event.amplitude for event in events] == pytest.approx([8, 12, 9, 14, 25], abs=1)
    assert [event.cycles for event in (nod, shake, up_nod, tilt)] == [2, 2, 1, 1]
    assert nod.frequency == pytest.approx(2, rel=0.1)
    assert nod.peak_speed == pytest.approx(np.pi * 2 * 8, rel=0.1)
    assert np.isnan(turn.cycles)


@pytest.mark.parametrize(
    "camera", [(0, 60, 0), (0, 90, 0), (0, -90, 0), (0, 0, 90), (0, 0, 180), (-40, 70, 175)]
)
def test_events_are_invariant_to_camera_pose(camera):
    frontal, turned = (
        exclude_looks(find_events(make_tracks(TIME, pose=pose)))
        for pose in (ALL_GESTURES_POSE, rotate_camera(ALL_GESTURES_POSE, camera))
    )
    assert list_event_types(turned) == list_event_types(frontal)
    for measure in ("onset", "duration", "score", "amplitude"):
        expected = [getattr(event, measure) for event in frontal]
        assert [getattr(event, measure) for event in turned] == pytest.approx(expected, abs=0.05)


def test_camera_roll_gives_no_tilt():
    camera = interpolate_keyframes(ROLL, (3, 0), (3.5, 15), (5, 15), (5.5, 0))
    tracks = make_tracks(TIME, pose=camera)
    assert list_event_types(find_events(tracks)) == ["tilt"]
    assert find_events(tracks.with_curves({"camera_roll": camera[:, ROLL]})) == ()


def test_circular_movement_gives_no_tilt():
    phase = 2 * np.pi * (TIME - 3).clip(0, 6) / 3
    circles = 15 * np.column_stack([1 - np.cos(phase), np.sin(phase), 0 * phase])
    assert "tilt" not in list_event_types(detect_gestures(circles))


def test_small_fast_nod_is_detected():
    assert list_event_types(
        detect_gestures(synthesize_pose(ScriptedEvent("nod", 3, 0.5, 2, 3)))
    ) == ["nod"]


@pytest.mark.parametrize(("cycles", "count"), [(1, 0), (3, 1)])
def test_small_oscillation_requires_repetition(cycles, count):
    assert (
        len(detect_gestures(synthesize_pose(ScriptedEvent("nod", 3, cycles / 3, 1.25, cycles))))
        == count
    )


@pytest.mark.parametrize(
    ("pose", "expected"),
    [
        pytest.param(
            interpolate_keyframes(PITCH, (3, 0), (3.4, -15), (3.8, 0)), ["up_nod"], id="up and back"
        ),
        pytest.param(interpolate_keyframes(PITCH, (3, 0), (3.4, -15)), [], id="look up and stay"),
        pytest.param(
            interpolate_keyframes(PITCH, (3, 0), (3.4, 15), (4.1, 15), (4.5, 0)), [], id="held down"
        ),
        pytest.param(interpolate_keyframes(PITCH, (3, 0), (3.6, 15)), [], id="lean"),
        pytest.param(
            interpolate_keyframes(YAW, (3, 0), (3.4, 25), (3.8, 0)), ["turn"], id="glance"
        ),
        pytest.param(
            interpolate_keyframes(YAW, (3, 0), (3.4, 25), (3.8, -2), (4, 0)),
            ["turn"],
            id="overshoot",
        ),
        pytest.param(
            interpolate_keyframes(YAW, (3, 0), (3.4, 25), (4.2, 25), (4.7, 0)), ["turn"], id="held"
        ),
        pytest.param(
            interpolate_keyframes(
                YAW, (3, 0), (3.4, 25), (4.2, 25), (4.8, -25), (5.6, -25), (6, 0)
            ),
            ["turn", "turn"],
            id="a look to each side",
        ),
        pytest.param(interpolate_keyframes(YAW, (3, 0), (9, 25)), [], id="drift"),
        pytest.param(
            interpolate_keyframes(YAW, (3, 0), (3.5, 40))[:, [0, 1, 1]] * (1, 1, 0.25), ["turn"]
        ),
        pytest.param(
            interpolate_keyframes(ROLL, (3, 0), (3.5, 15)), [], id="permanent camera roll"
        ),
        pytest.param(interpolate_keyframes(ROLL, (3, 0), (3.5, 4), (4, 0)), [], id="slight roll"),
    ],
)
def test_other_movements_give_no_nod_shake_or_tilt(pose, expected):
    assert list_event_types(detect_gestures(pose)) == expected


def test_sustained_and_oscillating_tilts_are_measured():
    sustained = interpolate_keyframes(ROLL, (1, 0), (1.5, 12), (4, 12), (4.5, 0))
    oscillating = interpolate_keyframes(ROLL, (8, 0), (8.4, -12), (9.2, 12), (9.6, 0))
    first, second = events = detect_gestures(sustained + oscillating)
    assert list_event_types(events) == ["tilt", "tilt"]
    assert (first.direction, second.direction) == ("left", "right")
    times = first.onset, first.end, second.onset, second.end
    assert times == pytest.approx((1, 4.5, 8, 9.6), abs=0.2)
    assert (first.amplitude, second.amplitude) == pytest.approx((12, 24), abs=1.5)


def test_tilt_is_detected_before_an_incomplete_lean():
    (tilt,) = detect_gestures(
        interpolate_keyframes(ROLL, (10, 0), (10.5, -25), (12.5, -25), (13.2, 20))
    )
    assert (tilt.onset, tilt.end) == pytest.approx((10, 12.9), abs=0.2)


def test_tilt_excludes_a_preceding_small_lean():
    turned = interpolate_keyframes(YAW, (4, 0), (5, 10), (8, 10), (8.5, 0))
    rolled = interpolate_keyframes(ROLL, (4, 0), (5, -5.5), (8, -5.5), (8.5, 12), (9, 0))
    (tilt,) = detect_gestures(turned + rolled).of_kind("tilt")
    assert tilt.onset == pytest.approx(8.2, abs=0.2)


def test_tilt_size_includes_the_countermovement():
    rolled = interpolate_keyframes(
        ROLL, (6, 0), (7, -4), (8, -4), (8.3, 7), (8.6, -4), (10, -4), (11, 0)
    )
    (tilt,) = detect_gestures(rolled).of_kind("tilt")
    assert tilt.onset == pytest.approx(8.1, abs=0.15)


def test_shake_is_detected_from_its_first_cycle():
    pose = synthesize_pose(ScriptedEvent("shake", 1, 3, 20, 3))
    assert list_event_types(detect_gestures(pose[TIME < 2.05], TIME[TIME < 2.05])) == ["shake"]


def test_no_gesture_spans_a_shot_boundary_or_occlusion():
    pose, later = interpolate_keyframes(PITCH, (3, 0), (3.3, 10), (3.6, 0)), TIME > 3.3
    assert len(detect_gestures(pose)) == 1
    assert detect_gestures(pose, stretch=later.astype(int)) == ()
    assert detect_gestures(pose, confidence=np.where(later & (TIME < 3.4), 0.1, 1)) == ()


def test_pose_jump_gives_no_turn():
    assert detect_gestures(np.outer(TIME > 7, (5, 30, 0))) == ()


def test_background_movement_lowers_the_score():
    nod = synthesize_pose(ScriptedEvent("nod", 6.8, 0.5, 3, 1))
    steps = np.random.default_rng(0).normal(0, 0.25, nod.shape)
    scores = []
    for pose in (nod, nod + np.cumsum(steps, axis=0)):
        nods = find_events(make_tracks(TIME, pose=pose), min_score=0).of_kind("nod")
        scores.append(max([event.score for event in nods if event.onset < 7 < event.end] or [0]))
    assert scores[0] > scores[1] + 0.1


def test_score_increases_with_amplitude():
    script = [
        ScriptedEvent("nod", 1 + 4 * index, 0.5, size) for index, size in enumerate((1.6, 3, 8))
    ]
    events = find_events(make_tracks(TIME, pose=synthesize_pose(*script)), min_score=0)
    small, medium, large = (event.score for event in events)
    assert 0 < small < medium < large <= 1


@pytest.mark.parametrize(("degrees", "loss"), [(2, pytest.approx(0.65, abs=0.15)), (6, 0)])
def test_blink_lowers_the_score_of_small_nods_only(degrees, loss):
    pose, openness = synthesize_motion(
        [ScriptedEvent("nod", 3, 0.5, degrees), ScriptedEvent("blink", 3, 0.5)], TIME
    )
    open_eyed = make_tracks(TIME, pose=pose)
    blinking = make_tracks(TIME, pose=pose, openness=np.c_[openness, openness])
    (nod,), (nod_with_blink,) = (
        find_events(tracks, 0.05).of_kind("nod") for tracks in (open_eyed, blinking)
    )
    assert nod.score - nod_with_blink.score == loss


def test_minimum_amplitude_is_configurable():
    tracks = make_tracks(
        TIME,
        pose=synthesize_pose(ScriptedEvent("nod", 2, 1, 4, 2), ScriptedEvent("nod", 6, 1, 10, 2)),
    )
    (nod,) = find_events(tracks, detectors=[HeadDetector(nod_degrees=6)])
    assert nod.onset == pytest.approx(6, abs=0.1)


@given(st.integers(0, 10_000), st.integers(1, 300))
def test_random_movement_gives_valid_non_overlapping_events(seed, frame_count):
    rng = np.random.default_rng(seed)
    time = 5 + np.cumsum(rng.uniform(0.01, 0.08, frame_count))
    pose = np.cumsum(rng.normal(0, rng.uniform(0.1, 5), (frame_count, 3)), axis=0)
    events = find_events(make_tracks(time, pose=pose), min_score=0).of_kind(*HeadDetector.kinds)
    edges = [time[0], *(edge for event in events for edge in (event.onset, event.end)), time[-1]]
    assert (np.diff(edges) > -1e-9).all()
    assert all(0 <= event.score <= 1 and event.duration > 0 for event in events)


def test_peak_intervals_split_only_at_deep_minima():
    curve = np.array([0, 0.5, 1, 0.7, 0.9, 0.3, 0.1, 0.05, 0.2, 0.3, 0.1, 0, 0.04, 0])
    assert find_peak_intervals(curve, min_peak=0.1, edge_fraction=0.4) == [(1, 5), (8, 10)]


@pytest.mark.parametrize(("next_degrees", "is_over"), [(0, True), (15, False)])
def test_live_up_nod_is_not_final_while_movement_continues(next_degrees, is_over):
    lift = interpolate_keyframes(PITCH, (3, 0), (3.4, -15), (3.8, 0))
    (up_nod,) = detect_gestures(lift)
    pose = lift + interpolate_keyframes(PITCH, (3.8, 0), (4.3, next_degrees))
    recent = make_tracks(TIME, pose=pose)[np.flatnonzero((TIME > 2.3) & (TIME < 4.3))]
    assert HeadDetector().is_over(up_nod, recent) is is_over


@pytest.mark.parametrize(
    ("pixels", "yaw", "expected"), [(40, 60, []), (40, 0, ["nod"]), (90, 60, ["nod"])]
)
def test_small_turned_face_gives_no_gesture(pixels, yaw, expected):
    pose = synthesize_motion([ScriptedEvent("nod", 5, 1, 10, 2)], TIME)[0]
    rotation = convert_pose_to_rotation(np.array([0, yaw, 0])) @ convert_pose_to_rotation(pose)
    points = np.tile(np.linspace(0, pixels, 68)[:, None], (len(TIME), 1, 2))
    tracks = Tracks.from_arrays(TIME, pose=convert_rotation_to_pose(rotation), points=points)
    assert [event.trial_type for event in HeadDetector().find(tracks)] == expected


@pytest.mark.parametrize(("turn_degrees", "expected_count"), [(0, 1), (16, 0)])
def test_stroke_during_a_much_larger_turn_is_no_candidate(turn_degrees, expected_count):
    pose = np.zeros((len(TIME), 3))
    pose[:, PITCH] = np.interp(TIME, (5, 5.2, 5.4), (0, 4, 0))
    pose[:, YAW] = np.interp(TIME, (5, 5.4), (0, turn_degrees))
    (motion,) = extract_motions(make_tracks(TIME, pose=pose))
    assert len(list(find_stroke_candidates(motion))) == expected_count
