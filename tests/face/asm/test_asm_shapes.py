import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mien import models
from mien.core.pose import convert_pose_to_rotation, convert_rotation_to_pose
from mien.geometry.shape_models import fit_nmf_space, fit_pca_space, fit_shape_3d
from mien.geometry.transforms import (
    align_shapes,
    as_pairs,
    compute_mean_shape,
    fit_similarity,
    sample_farthest_points,
)

RING = np.exp(2j * np.pi * np.arange(24) / 24) * (0.3 + 0.05 * (np.arange(24) % 3))
GROUPS = np.arange(24).reshape(4, 6)
COMPLEX_SCALES = st.complex_numbers(min_magnitude=0.01, max_magnitude=1000)
TRANSLATIONS = st.complex_numbers(max_magnitude=1e4)


def make_deformed_rings(count, seed):
    """Return rings in which each of 4 groups of points is displaced independently."""
    shapes = np.tile(np.c_[RING.real, RING.imag], (count, 1, 1))
    all_displacements = np.random.default_rng(seed).uniform(0, 0.08, (4, count))
    for group, displacements in zip(GROUPS, all_displacements, strict=True):
        shapes[:, group, 1] += displacements[:, None] * np.hanning(8)[1:-1]
    return shapes


@given(TRANSLATIONS, COMPLEX_SCALES)
def test_procrustes_recovers_known_similarity(translation, scale):
    assert fit_similarity(RING, translation + scale * RING) == pytest.approx(
        (translation, scale), abs=1e-6
    )
    assert align_shapes(RING, translation + scale * RING) == pytest.approx(RING, abs=1e-6)


def test_mean_shape_has_mean_rotation():
    rotations = np.exp(1j * np.array([0.1, 0.3, 0.5]))[:, None]
    mean = compute_mean_shape(np.array([[1], [50], [7]]) * rotations * RING + 9)
    assert mean == pytest.approx(np.exp(0.3j) * RING / np.linalg.norm(RING))


@given(st.integers(1, 40))
def test_farthest_point_indices_are_unique_with_duplicate_points(count):
    assert len(set(sample_farthest_points(np.repeat(RING[:6], 4), count))) == min(count, 24)


def test_nmf_bases_are_more_local_than_pca_modes():
    def measure_locality(space):
        energy = (space.bases[:, GROUPS] ** 2).sum((2, 3))
        return (energy.max(1) / energy.sum(1)).mean()

    shapes = make_deformed_rings(300, 0)
    assert measure_locality(fit_nmf_space(shapes, 4)) > 0.95
    assert measure_locality(fit_pca_space(shapes)) < 0.8
    assert len(fit_pca_space(shapes).bases) == 4


@pytest.mark.parametrize("fit_space", [lambda shapes: fit_nmf_space(shapes, 6), fit_pca_space])
def test_constraint_preserves_valid_shapes_and_removes_outlier(fit_space):
    space, valid = fit_space(make_deformed_rings(200, 0)), make_deformed_rings(1, 1)[0]
    with_outlier = valid.copy()
    with_outlier[3, 0] += 0.1
    assert space.constrain(space.mean) == pytest.approx(space.mean)
    assert space.constrain(valid) == pytest.approx(valid, abs=0.003)
    assert space.constrain(with_outlier) == pytest.approx(valid, abs=0.015)
    exaggerated = space.mean + 30 * (valid - space.mean)
    assert space.clamp(valid) == pytest.approx(valid)
    before, after = np.abs([exaggerated - space.mean, space.clamp(exaggerated) - space.mean]).max(
        (1, 2)
    )
    assert after < 0.2 * before


def test_constrain_along_weights_normals_by_inverse_variance():
    space, valid = fit_pca_space(make_deformed_rings(200, 0)), make_deformed_rings(1, 1)[0]
    normals = RING / np.abs(RING)
    displaced = valid + as_pairs(1j * normals * np.resize([0.05, 0.05, -0.02], 24))
    displaced[3] += 0.1
    variances = np.full(24, 1e-6)
    variances[3] = 1
    assert space.constrain_along(displaced, normals, variances, 1) == pytest.approx(
        valid, abs=0.003
    )
    assert np.abs(space.constrain(displaced) - valid).max() > 0.02


@given(st.floats(-25, 25), st.floats(-45, 45), st.floats(-15, 15))
def test_shape_fit_3d_recovers_known_rotation(pitch, yaw, roll):
    shape = models.load_arrays("shape")
    rotated = shape["mean"] @ convert_pose_to_rotation(np.array([pitch, yaw, roll])).T
    fit = fit_shape_3d(rotated[:, :2], shape["mean"], shape["modes"])
    assert convert_rotation_to_pose(fit.rotation) == pytest.approx([pitch, yaw, roll], abs=1)
    assert fit.depth == pytest.approx(rotated[:, 2] - rotated[:, 2].mean(), abs=0.01)
