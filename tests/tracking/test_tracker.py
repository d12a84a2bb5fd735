"""Face detection and tracking in synthetic scenes."""

from operator import length_hint
from unittest.mock import Mock

import cv2
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support.factories import exclude_looks
from support.scenes import FRAME_RATE, compose_scene, crop_heads, track_images

import mien
from mien.demo.scripts import ScriptedEvent, render_script, synthesize_motion
from mien.events import find_events
from mien.face.network.backend import NetworkBackend
from mien.identity.people import Choice


@pytest.fixture(scope="module")
def heads(puppet):
    return crop_heads(puppet)


def find_transformed_faces(puppet, degrees, scale):
    transform = cv2.getRotationMatrix2D((130, 110), -degrees, scale)
    transform[:, 2] += (190, 130)
    return mien.find_faces(cv2.warpAffine(puppet.portrait, transform, (640, 480))), transform


@pytest.mark.xfail(strict=True, reason="find_faces misses this face at about one roll in six")
def test_face_is_detected_at_every_roll(puppet):
    for degrees in range(-179, 180, 6):
        assert len(find_transformed_faces(puppet, degrees, 1)[0]) == 1, degrees


@settings(max_examples=12)
@given(st.floats(-180, 180), st.floats(0.5, 2.5))
def test_detected_face_is_accurate_at_any_roll_and_scale(puppet, degrees, scale):
    faces, transform = find_transformed_faces(puppet, degrees, scale)
    assume(faces)  # `test_face_is_detected_at_every_roll` covers the misses
    (face,) = faces
    expected = cv2.transform(puppet.points[None], transform)[0]
    assert np.abs(face.points - expected)[17:].mean() < 1.5 * scale
    rotation = face.rotation @ mien.find_faces(puppet.portrait)[0].rotation.T
    roll = np.degrees(np.arctan2(rotation[1, 0], rotation[0, 0]))
    assert (roll - degrees + 180) % 360 == pytest.approx(180, abs=3)


def test_pose_signs_and_eye_sides_follow_the_convention(puppet):
    baseline = mien.find_faces(puppet.portrait)[0]
    face = mien.find_faces(puppet.render(np.array([10, 10, 10]), openness=(0, 1)))[0]
    assert face.pose - baseline.pose == pytest.approx((10, 10, 10), abs=4)
    assert face.points[45, 0] > face.points[36, 0]
    assert face.openness[0] < 0.4 < face.openness[1]


@pytest.mark.parametrize(("large_size", "small_faces"), [(0, False), (150, False), (400, True)])
def test_small_face_is_detected_at_any_neighbor_size(heads, large_size, small_faces):
    layers = [(cv2.resize(heads[1], (60, 60), interpolation=cv2.INTER_AREA), 540, 60)]
    layers += [(cv2.resize(heads[0], (large_size, large_size)), 30, 40)] if large_size else []
    faces = mien.find_faces(compose_scene(*layers, size=(640, 480)), small_faces=small_faces)
    assert sorted(face.points[30, 0] > 540 for face in faces) == [False] * bool(large_size) + [True]


@pytest.mark.parametrize("shape", [(1, 1, 3), (30, 900, 3), (480, 640)])
def test_noise_has_no_face(shape):
    assert mien.find_faces(np.random.default_rng(0).integers(0, 256, shape, np.uint8)) == []


@pytest.mark.parametrize(("shape", "dtype"), [((9, 9, 3), "f8"), ((3, 9, 9), "u1"), ((0, 9), "u1")])
def test_invalid_image_is_rejected(shape, dtype):
    with pytest.raises(mien.MienError, match="uint8 image of shape"):
        mien.find_faces(np.zeros(shape, dtype))


def test_pose_has_no_lag_and_ignores_blinks(puppet):
    script = [
        ScriptedEvent("blink", 0.4, 0.4),
        ScriptedEvent("nod", 1.2, 1, 8, 2),
        ScriptedEvent("shake", 2.6, 1, 12, 2),
    ]
    time = np.arange(120) / 30
    tracks = track_images((rgb for _, rgb in render_script(puppet, script, time)), 30)
    reference, pose = synthesize_motion(script, time)[0], tracks.pose - tracks.pose[:10].mean(0)
    assert np.abs(pose[:30]).max() < 0.6
    errors = [np.sqrt(np.mean((np.roll(pose, -lag, 0) - reference) ** 2)) for lag in (-1, 0, 1)]
    assert errors[1] == min(errors) < 0.6


def test_subpixel_drift_is_tracked(heads):
    drift = np.arange(150) * 0.02
    tracks = track_images((compose_scene((heads[0], 100 + x, 25)) for x in drift), 30)
    errors = tracks.points[:, 27:36, 0].mean(1) - drift
    assert np.ptp(errors[30:]) < 0.6


def test_new_face_in_static_scene_is_tracked_from_its_first_frame(heads):
    one_face = compose_scene((heads[0], 20, 25))
    two_faces = compose_scene((heads[0], 20, 25), (heads[1], 300, 25))
    tracks = track_images([one_face] * 4 * FRAME_RATE + [two_faces] * FRAME_RATE)
    assert tracks.time[tracks.face_id == 1].min() == 4


def test_empty_scene_is_rarely_scanned_and_new_face_is_detected_promptly(heads, monkeypatch):
    propose_windows = Mock(wraps=NetworkBackend().propose_windows)
    monkeypatch.setattr(NetworkBackend, "propose_windows", propose_windows)
    one_face = compose_scene((heads[0], 20, 25))
    tracks = track_images([compose_scene()] * 10 * FRAME_RATE + [one_face] * FRAME_RATE)
    assert 10 <= tracks.time[tracks.face_id == 0].min() < 10.2
    assert 0 < propose_windows.call_count < 40


def test_late_face_is_tracked_backwards_to_the_shot_boundary(heads, monkeypatch):
    x_positions, propose_windows = np.arange(20, 80, 3), NetworkBackend.propose_windows
    scenes = [compose_scene((heads[0], x, 25)) for x in x_positions]
    images = iter([255 - scenes[0][::-1]] * 4 + scenes)

    def propose_late(*arguments):
        return propose_windows(*arguments) if length_hint(images) < 6 else []

    monkeypatch.setattr(NetworkBackend, "propose_windows", propose_late)
    tracks = track_images(images)
    assert tracks.face_id.tolist() == [-1] * 4 + [0] * len(x_positions)
    assert np.ptp(tracks.points[4:, 30, 0] - x_positions) < 1.5
    assert np.isfinite(tracks.openness[4:]).all()
    assert exclude_looks(find_events(tracks)) == ()


def test_occluded_face_keeps_its_id_and_adds_no_event(heads):
    occluder = np.full((190, 150, 3), 170, np.uint8)
    x_positions = np.r_[-20:160:18, [160] * 8, 160:400:18]
    tracks = track_images(compose_scene((heads[0], 160, 20), (occluder, x, 5)) for x in x_positions)
    assert tracks.face_id[[0, -1]].tolist() == [0, 0]
    assert not tracks.confidence[15] > 0.35
    assert exclude_looks(find_events(tracks)) == ()


def test_choice_selects_a_face_by_size_or_region(heads):
    small = cv2.resize(heads[1], (100, 100))
    two_faces = compose_scene((heads[0], 20, 20), (small, 320, 50))
    one_face = compose_scene((small, 320, 50))
    tracks = track_images([two_faces] * 4 + [one_face] * 2)
    largest = Choice(largest=True).of_tracks(tracks)
    right = Choice(region=(240, 0, 240, 200)).of_tracks(tracks)
    assert largest.frame.tolist() == right.frame.tolist() == list(range(6))
    assert (largest.points[:4, :, 0] < 240).all() and np.isnan(largest.points[4:]).all()
    assert (right.points[..., 0] > 240).all()
