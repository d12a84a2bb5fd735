"""The calibration of the networks' angles, with known and with the bundled coefficients."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mien import models
from mien.face.network.calibration import calibrate_gaze, calibrate_rotation

ANGLES = st.floats(-2, 2)


@pytest.fixture
def known_coefficients(monkeypatch):
    arrays = {"pose_gains": np.array([1.2, 0.8]), "gaze_coefficients": np.array([1.1, 0.2, 0.05])}
    monkeypatch.setattr(models, "load_arrays", lambda _: arrays)


@pytest.mark.parametrize(
    ("yaw", "pitch_gain", "yaw_gain"),
    [(1e-4, 1.2, 0.8), (-math.pi / 4, 1.15, 0.85), (math.pi / 2, 1, 1), (2, 1, 1)],
)
def test_gains_fade_towards_the_profile(known_coefficients, yaw, pitch_gain, yaw_gain):
    expected = [0.3 * pitch_gain, yaw * yaw_gain, 0.1]
    assert calibrate_rotation(np.array([0.3, yaw, 0.1])) == pytest.approx(expected)


@given(ANGLES, ANGLES, ANGLES)
def test_rotation_is_symmetric_and_monotonic_in_yaw(pitch, yaw, roll):
    vector, mirror = np.array([pitch, yaw, roll]), np.array([1, -1, -1])
    calibrated = calibrate_rotation(vector)
    assert calibrate_rotation(mirror * vector) == pytest.approx(mirror * calibrated)
    assert calibrate_rotation(vector + np.array([0, 0.01, 0]))[1] > calibrated[1]


@pytest.mark.parametrize(
    ("facing", "yaw_term"), [(0.5j, 0), (0.6 + 0j, 0.48), (-0.6 + 0j, -0.48), (1.001 + 0j, 0)]
)
def test_gaze_is_corrected_by_the_yaw_of_the_head(known_coefficients, facing, yaw_term):
    expected = complex(0.11 + 0.2 * yaw_term, -0.22 + 0.05)
    assert calibrate_gaze(0.1 - 0.2j, facing) == pytest.approx(expected)


@given(ANGLES, ANGLES, st.floats(-1, 1))
def test_gaze_is_mirror_symmetric(x, y, facing):
    mirrored = calibrate_gaze(complex(-x, y), complex(-facing))
    assert -mirrored.conjugate() == pytest.approx(calibrate_gaze(complex(x, y), complex(facing)))
