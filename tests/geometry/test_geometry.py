import cmath

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from mien.core import ibug
from mien.core import points as point_rows
from mien.core.points import PointRows
from mien.core.pose import convert_pose_to_rotation, convert_rotation_to_pose, fit_rotation
from mien.geometry.transforms import Window

POSES = st.tuples(st.floats(-80, 80), st.floats(-80, 80), st.floats(-170, 170)).map(np.array)


@given(POSES)
def test_pose_is_intrinsic_xyz_and_is_recovered_from_points(pose):
    rotation = convert_pose_to_rotation(pose)
    assert rotation == pytest.approx(Rotation.from_euler("XYZ", pose, degrees=True).as_matrix())
    points = np.random.default_rng(0).normal(size=(10, 3))
    assert convert_rotation_to_pose(
        fit_rotation(points, 2 * points @ rotation.T + 5)
    ) == pytest.approx(pose, abs=1e-6)


def test_mirror_permutation_is_its_own_inverse():
    assert ibug.MIRROR[ibug.MIRROR].tolist() == list(range(ibug.POINT_COUNT))


@given(st.floats(40, 600), st.floats(-3, 3), st.floats(-0.2, 0.2), st.floats(-0.2, 0.2))
def test_window_crop_agrees_with_local_coordinates(width, radians, x, y):
    window = Window(400.3 + 350.6j, cmath.rect(width, radians))
    blob_center = window.to_image(np.array([[x, y]]))
    x_profile, y_profile = np.exp(-0.5 * ((np.arange(800) - blob_center.T) / (width / 25)) ** 2)
    moments = cv2.moments(window.crop(np.float32(np.outer(y_profile, x_profile)), 48))
    assert np.array([moments["m10"], moments["m01"]]) / moments["m00"] == pytest.approx(
        (48 * x + 23.5, 48 * y + 23.5), abs=0.05
    )
    assert window.to_local(blob_center)[0] == pytest.approx((x, y), abs=1e-9)


def test_disk_backed_points_load_in_any_order(monkeypatch):
    monkeypatch.setattr(point_rows, "IN_MEMORY_BYTES", 100)
    rng = np.random.default_rng(0)
    points, order = rng.random((5000, 3, 2), np.float32), rng.permutation(5000)
    assert np.array_equal(PointRows.from_array(points)[order].load_points(), points[order])
