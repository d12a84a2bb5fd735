from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mien.core.face import Parts
from mien.core.points import PointRows
from mien.core.tracks import Tracks, compute_positions
from mien.demo.scripts import ScriptedEvent, synthesize_motion
from mien.events import find_events
from mien.face.asm.eyes import EyeAutomaton

TIME = np.arange(180) / 30
FACE = np.array([30 - 20j, -30 - 20j, 5j, 50j])
PARTS = Parts(left_eye=(0,), right_eye=(1,), nose_tip=(2,))


def make_planar_tracks(*script, scale=1.0, gains=(0.3, 0.3, 0.55, 0.3)):
    """Return tracks of 4 points with no pose. A degree of pitch or yaw moves them `gains` px."""
    pose, openness = synthesize_motion(script, TIME)
    pitch, yaw, roll = np.hsplit(pose, 3)
    positions = scale * (FACE * np.exp(1j * np.radians(roll)) + (1j * pitch - yaw) * gains + 200)
    points, rows = np.dstack([positions.real, positions.imag]), np.zeros(len(TIME), int)
    return Tracks(
        np.arange(len(TIME)),
        TIME,
        rows,
        rows,
        rows + 1.0,
        pose * np.nan,
        np.c_[openness, openness],
        compute_positions(points),
        PointRows.from_array(points),
        parts=PARTS,
    )


@given(st.sampled_from(["nod", "shake"]), st.floats(5, 20), st.floats(1.2, 3), st.floats(0.3, 8))
def test_nose_tip_reversals_give_one_gesture_at_any_scale(event_type, degrees, hertz, scale):
    tracks = make_planar_tracks(
        ScriptedEvent(event_type, 2, 2 / hertz, degrees, cycles=2), scale=scale
    )
    (event,) = find_events(tracks, rules="paper")
    assert (event.trial_type, event.direction) == (
        event_type,
        "down" if event_type == "nod" else "right",
    )
    assert (event.onset, event.duration) == pytest.approx((2, 2 / hertz), abs=0.25)


def test_subthreshold_motion_is_ignored():
    tracks = make_planar_tracks(ScriptedEvent("nod", 2, 1, degrees=0.8, cycles=2))
    assert find_events(tracks, rules="paper") == ()


@pytest.mark.parametrize("rules", ["mien", "paper"])
def test_detected_event_types_depend_on_named_parts(rules):
    def detect_event_types(tracks):
        return [event.trial_type for event in find_events(tracks, rules=rules)]

    tracks = make_planar_tracks(
        ScriptedEvent("blink", 0.5, 0.3),
        ScriptedEvent("nod", 1.2, 1, 8, 2),
        ScriptedEvent("tilt", 3, 1.5, 14),
    )
    assert detect_event_types(tracks) == ["blink", "nod", "tilt"]
    assert detect_event_types(replace(tracks, parts=Parts())) == ["blink"]


def test_only_paper_rules_detect_camera_translation_as_nod():
    tracks = make_planar_tracks(ScriptedEvent("nod", 2, 0.6, degrees=10), gains=0.5)
    assert (len(find_events(tracks)), len(find_events(tracks, rules="paper"))) == (0, 1)


def test_long_closure_is_eyes_closed_event():
    (event,) = find_events(make_planar_tracks(ScriptedEvent("eyes_closed", 1, 2)), rules="paper")
    assert (event.trial_type, event.duration) == ("eyes_closed", pytest.approx(1.85, abs=0.1))


def test_eye_automaton_is_robust_to_illumination_change():
    rng = np.random.default_rng(0)
    textures = rng.uniform(40, 200, (2, 24, 32))
    is_closed = np.isin(np.arange(60), [*range(15, 19), *range(40, 43)])
    automaton = EyeAutomaton()
    illumination = np.linspace(1, 0.5, 60)[:, None, None]
    patches = textures[is_closed.astype(int)] * illumination + rng.normal(0, 3, (60, 24, 32))
    assert [automaton.update_state(patch) < 0.5 for patch in patches] == is_closed.tolist()
