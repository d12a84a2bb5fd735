"""Convert the networks' angles to true ones. `training/calibration.py` fits the coefficients."""

import math

import numpy as np

from mien import models


def calibrate_rotation(vector: np.ndarray) -> np.ndarray:
    """Scale the pitch and yaw of a rotation `vector`. In profile, both are seen undistorted."""
    pitch_gain, yaw_gain = models.load_arrays("calibration")["pose_gains"].tolist()
    pitch, yaw, roll = vector.tolist()
    weight = max(1 - (yaw / (math.pi / 2)) ** 2, 0)
    pitch_gain, yaw_gain = 1 + weight * (pitch_gain - 1), 1 + weight * (yaw_gain - 1)
    return np.array([pitch_gain * pitch, yaw_gain * yaw, roll])


def calibrate_gaze(gaze: complex, facing: complex) -> complex:
    """Correct `gaze`, which is encoded as in `EYE_OUTPUTS`, for its bias towards `facing`."""
    gain, head_gain, offset = models.load_arrays("calibration")["gaze_coefficients"].tolist()
    yaw_term = facing.real * math.sqrt(max(1 - facing.real**2, 0))  # sin(yaw) cos(yaw)
    return gain * gaze + complex(head_gain * yaw_term, offset)
